"""HSDP's all-reduce between replicas, on the simulated device, where launches are seen as they happen."""

import contextlib
import itertools
import os

import pytest
import torch

from gradkit.grad_buffers import GradBuffers
from testing.buffers import assert_gradients, every_path, give, weights
from testing.checkpoints import rank
from testing.device import simulated_device


def follows_each_bucket():
    for name, syncs in itertools.product(("hsdp-1", "hsdp-2"), (False, True)):
        with simulated_device() as device:
            model = weights(128, 128, 128)
            buffers = GradBuffers(model, bucket_bytes=512, **every_path()[name])
            model[0].register_hook(lambda _, seen=(seen := []): seen.append(len(device.launches)))
            for _ in range(2):
                start = len(device.launches)
                with contextlib.nullcontext() if syncs else buffers.no_sync():
                    give(model, [1.0] * 3)
                give(model, [1.0] * 3)
                buffers.finish()
                buffers.zero()
            buffers.close()
        names = [launch.operation for launch in device.launches[start:]]
        assert names[-6:] == ["reduce_scatter", "all_reduce"] * 3
        assert names.count("all_reduce") == 3
        assert seen[-1] == len(device.launches) - 2  # when the last gradient came, the others had left


def test_it_follows_each_bucket_during_backward_and_once_a_step(ranks):
    ranks(4, follows_each_bucket)


def steps_of_any_length(surround, unevenly):
    for name, average, wire in [
        ("hsdp-1", True, None),
        ("hsdp-2", False, None),
        ("hsdp-2", True, torch.int8),
    ]:
        model = weights(128, 70, 128)
        with surround():
            buffers = GradBuffers(model, bucket_bytes=512, average=average, wire=wire, **every_path()[name])
            for passes, absent, late in [
                (1, 0, 0),
                (2, 0, 0),
                (2, 1, 0),
                (1, 0, 0),
                (2, 0, 1),
                (4, 3, 0),
                (4, 0, 0),
            ]:
                for _ in range(passes - absent * unevenly * (rank() == 1)):
                    give(model, [rank() + 1.0] * 3)
                if late and rank() == 2:
                    buffers.add(model[1], torch.full((70,), 8.0))
                total, ranks = 10.0 * passes - 2 * absent * unevenly, 4 if average else 1
                assert_gradients(buffers, model, [total / ranks, (total + 8 * late) / ranks, total / ranks])
                buffers.zero()
                for _ in range(passes):
                    give(model, [torch.nan] * 3)
                buffers.zero()
            for _ in range(4):
                give(model, [1.0, torch.nan, 1.0])
            buffers.discard(model[1])
            assert_gradients(buffers, model, [16 / ranks, 0.0, 16 / ranks])
            buffers.close()


@pytest.mark.slow
def test_longer_and_shorter_steps_late_gradients_and_discards_are_right(ranks):
    ranks(4, steps_of_any_length, contextlib.nullcontext, unevenly=True)


@pytest.mark.skipif(os.environ.get("GRADKIT_LONG") != "1", reason="set GRADKIT_LONG=1")
def test_they_have_no_race_either(ranks):
    ranks(4, steps_of_any_length, simulated_device, unevenly=False, timeout=600)
