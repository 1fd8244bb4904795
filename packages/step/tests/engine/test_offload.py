"""Offloaded state on the simulated device, which also fails on a race or a wait by the host."""

import contextlib
import copy
import gc
import itertools
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from gradkit.core import ArgumentError, StateError
from gradkit.step import (
    ComposedOptimizer,
    FusedAdamW,
    Muon,
    ReportNorms,
    WeightEMA,
    async_save_checkpoint,
    compose,
    load_checkpoint,
    save_checkpoint,
)
from gradkit.step.internal import staging_bytes
from gradkit.step.shards import ring
from gradkit.step.shards.host_tensor import HostTensor
from gradkit.step.shards.pinned import Slab
from testing.checkpoints import assert_identical, reloaded
from testing.device import DeviceFault, simulated_device
from testing.device.streams import Stream
from testing.marks import slow_except
from testing.narrow import BF16, FP32, INT8
from testing.offload import (
    LEAN,
    SLOT_BYTES,
    CautiousDecay,
    Grokfast,
    Training,
    small_slots,
    streaming_on_the_cpu,
)

FORMATS = list(itertools.product([FP32, torch.int16, INT8, None], [FP32, BF16, INT8]))
FEW = [(67, 75), (130,)]
CUT = [(3, 31, 5, 5), (1100,), (3,)]

pytestmark = pytest.mark.filterwarnings("ignore:The gradients were NaN")


@contextlib.contextmanager
def device_with_small_slots():
    with small_slots(), simulated_device() as device:
        yield device


def entries_of(optimizer):
    """Those that have values for elements or blocks."""
    return [v for own in optimizer.state.values() for name, v in own.items() if name != "step" and v.numel()]


def is_offloaded(value):
    return isinstance(getattr(value, "_local_tensor", value), HostTensor)


def has_the_bits_of_resident_state(path="no buffers", stages=list, **options):
    outcomes = []
    for offloads in (False, True):
        with streaming_on_the_cpu():
            training = Training(offloads, path, stages=stages(), **options).train_unsteadily()
            local = [getattr(value, "_local_tensor", value) for value in entries_of(training.optimizer)]
            assert {is_offloaded(value) for value in local if value.numel()} == {offloads}
            outcomes.append(training.outcome())
            training.close()
    assert_identical(*outcomes, path)


@pytest.mark.parametrize(("master", "moment"), slow_except(FORMATS, (FP32, FP32), (INT8, INT8)))
def test_every_format_has_the_bits_of_resident_state(master, moment):
    has_the_bits_of_resident_state(master_dtype=master, moment_dtype=moment, muon=True)


@pytest.mark.parametrize("options", [LEAN | {"amsgrad": True}, {"dtype": FP32}, {"dtype": torch.float64}])
def test_adamw_alone_does_too(options):
    has_the_bits_of_resident_state(**options)


STAGES = {
    "an average": lambda: [WeightEMA(0.5)],
    "in pieces": lambda: [CautiousDecay(elementwise=True), WeightEMA(0.5)],
    "on whole shards": lambda: [CautiousDecay(elementwise=False), WeightEMA(0.5)],
    "before the update": lambda: [Grokfast()],
}


@pytest.mark.parametrize(
    ("stages", "is_lean"),
    slow_except(
        itertools.product(STAGES, [False, True]),
        ("in pieces", True),
        ("on whole shards", False),
        ("before the update", True),
    ),
)
def test_stages_see_and_leave_the_same_bits(stages, is_lean):
    has_the_bits_of_resident_state(stages=STAGES[stages], muon=True, **(LEAN if is_lean else {}))


@pytest.mark.parametrize(
    "path",
    slow_except(
        ["all-reduce", "zero-1", "zero-2", "overlap", "fsdp", "compact sums", "compact zero-2"], "zero-2"
    ),
)
def test_every_path_has_the_bits_of_resident_state(ranks, path):
    ranks(2, on_a_path, path, timeout=300)


def on_a_path(path):
    has_the_bits_of_resident_state(path, STAGES["an average"], muon=True, **LEAN)


def neither_races_nor_waits(path, stages, options):
    with device_with_small_slots() as device:
        training = Training(True, path, shapes=CUT, stages=STAGES[stages](), muon=True, **options)
        training.train([0], unused=[2]).train([1]).train([2], device.never_waiting, is_poisoned=True)
        training.train([3], device.never_waiting, unused=[0] * (path == "no buffers")).outcome()
        training.close()
    assert device.transfers


@pytest.mark.parametrize("stages", slow_except(STAGES, "on whole shards"))
def test_a_warm_step_neither_races_nor_waits(stages):
    neither_races_nor_waits("no buffers", stages, LEAN if stages == "in pieces" else {})


@pytest.mark.slow
@pytest.mark.parametrize("path", ["zero-2", "fsdp"])
def test_nor_does_one_on_shards(ranks, path):
    ranks(2, neither_races_nor_waits, path, "an average", {}, timeout=300)


def test_reported_norms_and_the_applied_average_are_those_of_resident_state():
    found = []
    for offloads in (False, True):
        with streaming_on_the_cpu():
            training, ema = Training(offloads, shapes=FEW), WeightEMA(0.5)
            engine = training.optimizer.gradkit_engine
            engine.set_stages([ReportNorms({"all": training.model}), ema], None, None)
            training.train(range(2))
            with ema.applied():
                found.append([training.optimizer.report, [weight.clone() for weight in training.model]])
    assert_identical(*found)


def test_a_weight_with_gaps_and_a_gradient_in_another_order_are_cut_too():
    found = []
    for offloads in (False, True):
        with streaming_on_the_cpu():
            torch.manual_seed(0)
            weights = [
                nn.Parameter(torch.randn(60, 200).bfloat16()[:, :70]),
                nn.Parameter(torch.randn(70, 60)),
            ]
            optimizer = ComposedOptimizer(weights, offload_state=offloads, lr=0.1, **LEAN)
            for _ in range(2):
                for weight in weights:
                    weight.grad = torch.randn(weight.shape[::-1]).to(weight.dtype).t()
                optimizer.step()
            found.append([weights, reloaded(optimizer.state_dict()["state"])])
    assert_identical(*found)


def test_complex_weights_and_a_change_of_memory_format_are_cut_too():
    found = []
    for offloads in (False, True):
        with streaming_on_the_cpu():
            torch.manual_seed(0)
            weights = [
                nn.Parameter(torch.randn(9, 16, 5, 7, dtype=dtype)) for dtype in (torch.cfloat, BF16, BF16)
            ]
            own = [{}, LEAN, {"optimizer_class": Muon}]
            groups = [{"params": [weight], **options} for weight, options in zip(weights, own, strict=True)]
            optimizer = ComposedOptimizer(groups, offload_state=offloads, lr=0.1)
            for memory_format in (torch.contiguous_format, torch.channels_last):
                for weight in weights:
                    weight.data = weight.data.to(memory_format=memory_format)
                    weight.grad = torch.randn_like(weight)
                optimizer.step()
            found.append([weights, reloaded(optimizer.state_dict()["state"])])
    assert_identical(*found)


def test_a_stage_that_raises_on_a_piece_leaves_no_weight_half_updated():
    class Failing:
        elementwise = True

        def after_update(self, shards):
            raise KeyError

    found = []
    for offloads in (False, True):
        with streaming_on_the_cpu():
            training = Training(offloads, shapes=FEW, stages=[Failing()])
            with pytest.raises(KeyError):
                training.train([0])
            found.append(training.outcome())
    assert_identical(*found)


# What travels


def moved(device, is_upward):
    return [each.nbytes for each in device.transfers if each.is_upward == is_upward]


@pytest.mark.parametrize(("options", "muon"), [({}, True), (LEAN, False)], ids=["fp32, Muon", "int8"])
def test_the_state_crosses_once_each_way_and_no_more_is_pinned(options, muon):
    with device_with_small_slots() as device:
        training = Training(True, shapes=CUT, stages=[WeightEMA(0.5)], muon=muon, **options).train([0])
        device.transfers.clear()
        training.train([1])
        sizes = [value.nbytes for value in entries_of(training.optimizer)]
        for nbytes in (sum(moved(device, True)), sum(moved(device, False)), device.memory.pinned_bytes):
            assert sum(sizes) <= nbytes < sum(sizes) + 16 * len(sizes)


def test_a_weight_without_a_gradient_pins_and_moves_nothing():
    with device_with_small_slots() as device:
        training = Training(True, shapes=[(4096,), (64,)]).train([0], unused=[0])
        assert device.memory.pinned_bytes == 12 * 64
        training.train([1])
        device.transfers.clear()
        training.train([2], unused=[0])
        assert sum(moved(device, True)) == sum(moved(device, False)) == 12 * 64


@pytest.mark.parametrize("muon", [False, True], ids=["AdamW", "Muon"])
def test_small_tensors_share_their_copies(muon):
    with simulated_device() as device:
        training = Training(True, shapes=[(3, 5), (4, 2)] * 10, muon=muon).train([0])
        device.transfers.clear()
        training.train([1])
    assert len(moved(device, True)) == len(moved(device, False)) == 1 + muon


def test_a_load_comes_up_and_another_goes_down_while_one_is_updated():
    """So neither copy may wait for that update, and the upload not for the one before it either."""
    with device_with_small_slots() as device:
        training = Training(True, shapes=[(4096,)], dtype=FP32).train([0])
        device.transfers.clear()
        training.train([1])
    waited_for = {
        way: [each.clock[device.timeline.default] for each in device.transfers if each.is_upward == way][::2]
        for way in (True, False)
    }
    ends = waited_for[False]  # of each load's update
    assert len(ends) > ring.SLOTS
    assert ends == sorted(set(ends))
    assert waited_for[True][ring.SLOTS :] == ends[: -ring.SLOTS]
    assert waited_for[True][ring.SLOTS - 1] < ends[0]
    assert len({each.stream for each in device.transfers} | {device.timeline.default}) == 3


def test_staging_has_a_limit():
    assert staging_bytes(3 << 20) == 3 << 20
    assert staging_bytes(1 << 30) == staging_bytes(1 << 40) == 192 << 20
    with device_with_small_slots() as device:
        Training(True, shapes=[(1 << 13,)]).train([0])
    assert device.memory.peak[ring.__name__] == 3 * SLOT_BYTES


# The host's side


def test_whatever_a_script_holds_of_the_state_waits_for_the_step():
    found = []
    for offloads in (False, True):
        with device_with_small_slots():
            training = Training(offloads, shapes=FEW).train([0])
            own, saved = training.optimizer.state[training.model[0]], training.optimizer.state_dict()
            mean, row, seen = own["exp_avg"], own["master"].data[3], []
            for step, read in enumerate(
                [mean.sum, row.tolist, partial(reloaded, saved["state"]), mean.zero_]
            ):
                training.train([step])
                seen.append(copy.deepcopy(read()))
            found.append([seen, training.train([4]).outcome()])
    assert_identical(*found)


def test_a_script_may_replace_move_or_drop_state():
    def replace(own):
        own["exp_avg"] = torch.ones_like(own["exp_avg"])

    def move(own):
        own["exp_avg_sq"].data = own["exp_avg_sq"].data * 2

    found = []
    for offloads in (False, True):
        with streaming_on_the_cpu():
            training = Training(offloads, shapes=FEW).train([0])
            for step, change in enumerate([replace, move, dict.clear]):
                change(training.optimizer.state[training.model[0]])
                found.append(training.train([step]).outcome())
                assert set(map(is_offloaded, entries_of(training.optimizer))) == {offloads}
    assert_identical(found[3:], found[:3])


def test_state_of_another_shape_is_refused():
    with streaming_on_the_cpu():
        training = Training(True, shapes=FEW).train([0])
        before = [weight.clone() for weight in training.model]
        training.optimizer.state[training.model[1]]["exp_avg"] = torch.zeros(1)
        with pytest.raises(StateError, match=r"exp_avg of parameter 1 .* shape"):
            training.train([1])
        assert_identical(list(training.model), before)


def test_pinned_memory_and_staging_go_with_the_optimizer():
    gc.disable()
    try:
        with device_with_small_slots() as device:
            training = Training(True, shapes=CUT, stages=[WeightEMA(0.5)], muon=True).train(range(2))
            reference = weakref.ref(training.optimizer)
            assert device.memory.pinned_bytes
            del training.optimizer
            assert (reference(), device.memory.pinned_bytes, device.memory.live[ring.__name__]) == (
                None,
                0,
                0,
            )
    finally:
        gc.enable()


def by_state_dict(source, target, folder):
    target.optimizer.load_state_dict(reloaded(source.optimizer.shard_state_dict()))


def by_consolidation(source, target, folder):
    target.optimizer.load_state_dict(source.optimizer.consolidate_state_dict())


def by_checkpoint(source, target, folder):
    save_checkpoint(folder, source.model, source.optimizer)
    load_checkpoint(folder, target.model, target.optimizer)


def in_the_background(source, target, folder):
    async_save_checkpoint(folder, source.model, source.optimizer).result()
    load_checkpoint(folder, target.model, target.optimizer)


def by_torchs_route(source, target, folder):
    dcp.save(get_optimizer_state_dict(source.model, source.optimizer), checkpoint_id=folder)
    dcp.load(saved := get_optimizer_state_dict(target.model, target.optimizer), checkpoint_id=folder)
    set_optimizer_state_dict(target.model, target.optimizer, saved)


ROUTES = [by_state_dict, by_consolidation, by_checkpoint, in_the_background, by_torchs_route]


def resumes_either_way(route, path, folder):
    def training(offloads):
        return Training(offloads, path, shapes=[(40, 50), (130,)], stages=[WeightEMA(0.5)], moment_dtype=INT8)

    with device_with_small_slots() as device:
        expected = training(False).train(range(3)).outcome()
        for saves, loads, is_used in [(True, True, True), (True, False, False), (False, True, False)]:
            source, target = training(saves).train(range(2)), training(loads).train([7] * is_used)
            target.model.load_state_dict(source.model.state_dict())
            route(source, target, folder)
            assert set(map(is_offloaded, entries_of(target.optimizer))) == {loads}
            assert "offload_state" not in source.optimizer.state_dict()["param_groups"][0]
            assert_identical(target.train([2]).outcome(), expected, route)
        del source, target
        assert not device.memory.pinned_bytes


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")
@pytest.mark.parametrize("route", slow_except(ROUTES, by_state_dict, by_checkpoint))
def test_state_loads_whether_or_not_it_was_offloaded(route, tmp_path):
    resumes_either_way(route, "no buffers", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["zero-1", "fsdp"])
def test_shards_do_too(ranks, path, tmp_path):
    ranks(
        2, resumes_either_way, by_checkpoint if path == "fsdp" else by_state_dict, path, tmp_path, timeout=300
    )


# The option


def test_it_is_an_option_of_each_group_and_may_change():
    with streaming_on_the_cpu():
        expected = Training(False, shapes=[*FEW, (9,)]).train(range(3)).outcome()
        training = Training(False, shapes=[*FEW, (9,)])
        first, second, third = training.model
        groups = [{"params": [first]}, {"params": [second], "offload_state": False}]
        stages = training.optimizer.stages
        training.optimizer = optimizer = ComposedOptimizer(
            groups, stages=stages, offload_state=True, lr=2**-6
        )
        optimizer.add_param_group({"params": [third]})
        training.train(range(2))
        assert [is_offloaded(optimizer.state[p]["master"]) for p in training.model] == [True, False, True]
        for group in optimizer.param_groups:
            group["offload_state"] = not group["offload_state"]
        training.train([2])
        assert [is_offloaded(optimizer.state[p]["master"]) for p in training.model] == [False, True, False]
        assert_identical(training.outcome(), expected)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdamW])
def test_compose_moves_the_state_that_the_optimizer_has(kind):
    found = []
    for offloads in (False, True):
        with streaming_on_the_cpu():
            training = Training(False, shapes=FEW, dtype=FP32)
            training.optimizer = kind(training.model.parameters())
            training.train([0]).optimizer.zero_grad()
            training.optimizer = compose(training.model, training.optimizer, offload_state=offloads)
            assert set(map(is_offloaded, entries_of(training.optimizer))) == {offloads}
            found.append(training.train([1]).outcome())
    assert_identical(*found)


def test_on_a_cpu_it_changes_nothing():
    resident, offloaded = (Training(offloads, shapes=FEW).train(range(2)) for offloads in (False, True))
    assert {type(value) for value in entries_of(offloaded.optimizer)} == {torch.Tensor}
    assert_identical(offloaded.outcome(), resident.outcome())


def test_what_cannot_be_streamed_is_refused_at_set_up():
    model = nn.Linear(2, 2)
    unfused = torch.optim.RMSprop(model.parameters())
    with pytest.raises(ArgumentError, match="RMSprop steps by itself"):
        compose(model, unfused, offload_state=True)
    with pytest.raises(ArgumentError, match="True or False"):
        ComposedOptimizer(model, offload_state="cpu")
    with pytest.raises(ArgumentError, match="Build it with that offload_state"):
        compose(model, ComposedOptimizer(model), offload_state=True)
    optimizer = ComposedOptimizer([model.weight], offload_state=True)
    group = {"params": [model.bias], "optimizer_class": torch.optim.SGD}
    with pytest.raises(ArgumentError, match="offload_state=False"):
        optimizer.add_param_group(group)
    optimizer.add_param_group({**group, "offload_state": False})
    assert len(optimizer.param_groups) == 2
    unfused.step()  # which nothing has taken over


# Planted faults


def without_waits(waiter, awaited):
    """By the streams' numbers: 0 is the model's, 1 copies up and 2 down."""
    real = Stream.wait_event

    def wait_event(stream, event):
        streams = stream._timeline.streams
        if (streams.index(stream), streams.index(event.stream)) != (waiter, awaited):
            real(stream, event)

    return mock.patch.object(Stream, "wait_event", wait_event)


FAULTS = {
    "an update before its upload": (lambda: without_waits(0, 1), "A race"),
    "a download before its update": (lambda: without_waits(2, 0), "A race"),
    "an upload into a slot in use": (lambda: without_waits(1, 2), "A race"),
    "an upload before the first master": (lambda: without_waits(1, 0), "A race"),
    "a step that leaves its downloads behind": (lambda: without_waits(0, 2), "A race"),
    "a read that does not wait": (lambda: mock.patch.object(Slab, "wait"), "The host touches"),
    "a free that does not wait": (
        lambda: mock.patch.object(Slab, "__del__", mock.Mock()),
        "The host frees",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_wait_is_found(fault):
    def run():
        with planted(), device_with_small_slots():
            training = Training(True, shapes=[(2048,)]).train([0])
            training.train([1]).outcome()
            training.train([2])
            del training

    planted, report = FAULTS[fault]
    with pytest.raises(DeviceFault, match=report):
        run()
