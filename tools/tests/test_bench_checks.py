"""The checks of `gradkit bench kernels` pass what is right, and refuse wrong kernels and idle peers."""

import os
from dataclasses import replace

import pytest
import torch

from gradkit import kernels
from gradkit.tools.bench.harness.timing import check_all
from gradkit.tools.bench.own_backend import beside_built_in, check_kernels
from gradkit.tools.bench.peers import chunked
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.kernels import BENCHMARKS
from gradkit.tools.errors import CommandError
from testing.command import is_timed, slow

LONG = os.environ.get("GRADKIT_LONG") == "1"
REFERENCE = kernels.ReferenceBackend()


def workload_of(name, dtype=torch.bfloat16, compile=False):
    build, _, takes_many, _ = BENCHMARKS[name]
    shapes = [(50, 61), (7,)] if takes_many else [(3050,)]
    return build(Case("toy", shapes, dtype, torch.device("cpu"), compile))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_contender_passes_also_after_runs_and_over_several_chunks(monkeypatch, name, dtype):
    monkeypatch.setattr(chunked, "CHUNK", 1000)
    with kernels.use_backend("reference"):
        workload = workload_of(name, dtype)
        for run in workload.contenders.values():
            run()
        assert [each for each in workload.contenders if not is_timed(workload, each)] == []


if LONG:  # it compiles C++

    @pytest.mark.parametrize("name", [name for name in BENCHMARKS if "int8" not in name])
    def test_compiled_peers_pass(name):
        assert is_timed(workload_of(name, compile=True), "torch.compile")


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_peer_that_only_repeats_the_last_answer_is_not_timed(name):
    workload = workload_of(name)
    check_all(workload)
    answer = workload.contenders["gradkit"]()
    workload.contenders["idle"] = lambda: answer
    assert not is_timed(workload, "idle")


def follows_the_sign(tensors, settings, factor, skip):
    for weight, master, grad in zip(
        tensors.weights, tensors.masters or tensors.weights, tensors.grads, strict=True
    ):
        weight.copy_(master.sub_(settings.lr * grad.sign()))


def forgets_its_moments(tensors, *rest):
    for moment in (*tensors.exp_avgs, *tensors.exp_avg_sqs):
        moment.zero_()
    REFERENCE.adamw(tensors, *rest)


def leaves_the_weights(tensors, *rest):
    REFERENCE.adamw(replace(tensors, weights=[weight.clone() for weight in tensors.weights]), *rest)


def never_counts(tensors, *rest):
    REFERENCE.adamw(replace(tensors, steps=[step * 0 for step in tensors.steps]), *rest)


WRONG_ADAMW = {
    "sign": follows_the_sign,
    "no moments": forgets_its_moments,
    "stale weights": leaves_the_weights,
    "first step's correction": never_counts,
    "no decay": lambda tensors, settings, *rest: REFERENCE.adamw(
        tensors, replace(settings, weight_decay=0.0), *rest
    ),
    "no factor": lambda tensors, settings, factor, skip: REFERENCE.adamw(tensors, settings, 1.0, skip),
    "no skip": lambda tensors, settings, factor, skip: REFERENCE.adamw(tensors, settings, factor, None),
}


def times_yours(workload, **replaced):
    backend = kernels.ReferenceBackend()
    vars(backend).update(replaced, name="mine")
    return is_timed(beside_built_in(backend, workload), "mine (yours)")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mistake", WRONG_ADAMW)
def test_a_wrong_adamw_is_not_timed(mistake, dtype):
    workload = workload_of("adamw", dtype)
    assert times_yours(workload)
    assert not times_yours(workload, adamw=WRONG_ADAMW[mistake])


def doubled_norm(groups, p):
    return REFERENCE.power_sums([[2 * tensor for tensor in group] for group in groups], p)


@pytest.mark.parametrize(
    ("name", "kernel", "wrong"),
    [
        ("accumulate", "accumulate", lambda dst, src, scale, _: REFERENCE.accumulate(dst, src, scale, True)),
        ("add-cast", "add_cast", lambda dst, first, _, scale: REFERENCE.accumulate(dst, first, scale, True)),
        ("scale", "scale", lambda tensors, _: REFERENCE.scale(tensors, -1.0)),
        ("clip", "scale", lambda *_: None),
        ("clip-under", "power_sums", doubled_norm),
        ("sum-of-squares", "power_sums", lambda groups, p: REFERENCE.power_sums([groups[0][:1]], p)),
        ("pack-int8", "pack_int8", lambda *arguments: REFERENCE.pack_int8(*arguments[:3], None)),
    ],
)
def test_a_wrong_kernel_is_not_timed(name, kernel, wrong):
    workload = workload_of(name)
    assert times_yours(workload)
    assert not times_yours(workload, **{kernel: wrong})


def rounds_its_state(tensors, *rest):
    REFERENCE.adamw(tensors, *rest)
    tensors.exp_avgs[0].copy_(tensors.exp_avgs[0].bfloat16())


def clears_the_gradients(tensors, *rest):
    REFERENCE.adamw(tensors, *rest)
    tensors.grads[0].zero_()


def misses_new_weights(tensors, *rest):
    tensors.weights[0].copy_(tensors.masters[0])
    REFERENCE.adamw(tensors, *rest)


@pytest.mark.parametrize(
    ("kernel", "wrong"),
    [
        ("add_cast", lambda *arguments: REFERENCE.add_cast(*arguments[:3], 1.0)),
        *(slow("adamw", each) for each in (rounds_its_state, clears_the_gradients, misses_new_weights)),
        slow("pack_int8", lambda payload, values, _, owed: REFERENCE.pack_int8(payload, values, 1.0, owed)),
        slow("sum_int8", lambda *arguments: REFERENCE.sum_int8(*arguments) * 0),
        slow("sum_rows", lambda dst, rows, _, *rest: REFERENCE.sum_rows(dst, rows, None, *rest)),
        slow("sum_rows", lambda *arguments: REFERENCE.sum_rows(*arguments[:4], True)),
    ],
)
def test_your_back_end_must_honour_every_argument_before_any_suite_times_it(kernel, wrong):
    backend = kernels.ReferenceBackend()
    check_kernels(backend, (), torch.device("cpu"))
    setattr(backend, kernel, wrong)
    with pytest.raises(CommandError, match=r"ReferenceBackend \(yours\) FAILED"):
        check_kernels(backend, (), torch.device("cpu"))
