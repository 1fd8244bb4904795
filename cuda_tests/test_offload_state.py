"""`offload_state` by torch's own allocator, pinning and streams. Its values are in `gpu_checks` too."""

import contextlib
import gc
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._python_dispatch import TorchDispatchMode

from gradkit.core import StateError
from gradkit.step import (
    ClipNorm,
    ComposedOptimizer,
    SkipNonFinite,
    WeightEMA,
    async_save_checkpoint,
    compose,
    load_checkpoint,
    save_checkpoint,
)
from gradkit.step.internal import staging_bytes
from gradkit.step.shards.pinned import Slab
from gradkit.tools.bench.torch_private import keep_gpu_busy
from testing.checkpoints import assert_identical, reloaded
from testing.offload import LEAN, CautiousDecay, Grokfast, Training, Weights, small_slots

from .test_adapters import loss_of, regression, with_trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:The gradients were NaN", "ignore:torch.distributed is disabled"),
]

FEW = [(67, 75), (5, 31, 5, 7), (130,)]

on_gpu = partial(Training, device="cuda", shapes=FEW)


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def entries_of(optimizer):
    values = [value for own in optimizer.state.values() for name, value in own.items() if name != "step"]
    return [getattr(value, "_local_tensor", value) for value in values]


@pytest.mark.parametrize("elementwise", [True, False])
def test_stages_get_the_bits_of_resident_state_and_the_host_does_not_wait(elementwise):
    found = []
    for offloads in (False, True):
        stages = [Grokfast(), CautiousDecay(elementwise), WeightEMA(0.5)]
        with small_slots(24 << 10):
            training = on_gpu(offloads, stages=stages, muon=not elementwise, **LEAN).train(range(2))
            with mock.patch.object(Slab, "wait", side_effect=AssertionError):  # torch does not see an event's
                training.train([2], never_waiting, is_poisoned=True).train([3], never_waiting, unused=[0])
        assert {value.is_pinned() for value in entries_of(training.optimizer)} == {offloads}
        found.append(training.outcome())
    assert_identical(*found)


def test_pieces_of_compact_sums_give_the_same_bits():
    found = []
    for offloads in (False, True):
        with small_slots():
            training = on_gpu(offloads, "compact sums", stages=[CautiousDecay(True)], muon=True, **LEAN)
            found.append(training.train(range(2)).outcome())
    assert_identical(*found)


def test_weights_may_lie_on_the_cpu_too_or_move_there():
    found = []
    for offloads in (False, True):
        torch.manual_seed(0)
        weights = [
            torch.randn(50, 60).to(device, torch.bfloat16).requires_grad_() for device in ("cuda", "cpu")
        ]
        optimizer = ComposedOptimizer(weights, stages=[WeightEMA(0.5)], offload_state=offloads, lr=0.1)
        for device in ("cuda", "cpu", "cuda"):
            weights[0].data, own = weights[0].data.to(device), optimizer.state[weights[0]]
            own.update({name: value.to(device) for name, value in own.items()})  # as Lightning does
            for weight in weights:
                weight.grad = torch.randn(50, 60).to(weight)
            with small_slots():
                optimizer.step()
            assert own["master"].is_pinned() == (offloads and device == "cuda")
        found.append([weights, optimizer.consolidate_state_dict()["state"]])
    assert_identical(*found)


def reads_behind_a_busy_gpu(path):
    found = []
    for offloads in (False, True):
        training = on_gpu(offloads, path, shapes=[(40, 50)]).train([0])
        held, saved = training.optimizer.state[training.model[0]]["exp_avg"], training.optimizer.state_dict()
        reads = [lambda: held.abs().max(), lambda: reloaded(saved["state"])[0]["exp_avg"]]  # noqa: B023
        for step, read in enumerate(reads, 1):
            grads = training.gradients(step)
            training.backward(grads)
            keep_gpu_busy(0.5)
            training.optimizer.step()
            value = read()
            found.append(getattr(value, "_local_tensor", value).cpu())
    assert_identical(found[2:], found[:2])


def test_a_read_on_the_host_waits_for_the_copies():
    reads_behind_a_busy_gpu("no buffers")
    with mock.patch.object(Slab, "wait", lambda _: None), pytest.raises(AssertionError, match="not equal"):  # noqa: PT008
        reads_behind_a_busy_gpu("no buffers")
    torch.cuda.synchronize()


def test_so_does_that_of_a_dtensor(nccl_ranks):
    nccl_ranks(2, reads_behind_a_busy_gpu, "fsdp", timeout=300)


def snapshots_stay(path):
    training = on_gpu(True, path, shapes=[(40, 50)]).train([0])
    model, optimizer = training.model, training.optimizer
    options = [StateDictOptions(cpu_offload=True, full_state_dict=full) for full in (False, True)]
    states = [get_optimizer_state_dict(model, optimizer, options=each).get("state", {}) for each in options]
    taken = [own["exp_avg"] for state in states for own in state.values()]
    if path != "fsdp":
        live = optimizer.state_dict()["state"][0]["exp_avg"]
        taken += [live.detach().cpu(), live.to("cpu"), optimizer.state[model[0]]["master"].to(device="cpu")]
    taken = [getattr(each, "_local_tensor", getattr(each, "local", each)) for each in taken]
    before = [each.clone() for each in taken]
    training.train([1])
    torch.cuda.synchronize()
    assert_identical([each.clone() for each in taken], before)
    training.close()


@pytest.mark.parametrize("path", ["all-reduce", "zero-1", "fsdp"])
def test_state_that_a_script_moves_to_the_cpu_is_a_copy(nccl_ranks, path):
    nccl_ranks(2, snapshots_stay, path, timeout=300)


def has_empty_shards(path):
    shapes, found = [(1, 71), (0, 3), (9, 40)][:: 2 if path == "fsdp" else 1], []
    for offloads in (False, True):
        stages = [CautiousDecay(True), WeightEMA(0.5)]
        training = on_gpu(offloads, path, shapes=shapes, stages=stages, muon=path == "fsdp", **LEAN)
        found.append(training.train(range(2)).outcome())
        training.close()
    assert_identical(*found)


@pytest.mark.parametrize("path", ["zero-1", "fsdp"])
def test_a_rank_may_have_no_elements_of_a_weight(nccl_ranks, path):
    nccl_ranks(2, has_empty_shards, path, timeout=300)


class Crossings(TorchDispatchMode):
    """The bytes of every copy between host and device."""

    def __init__(self):
        super().__init__()
        self.up = self.down = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[func is torch.ops.aten.copy_.default]
            self.up += source.nbytes * (source.is_cpu and result.is_cuda)
            self.down += source.nbytes * (source.is_cuda and result.is_cpu)
        return result


def test_a_step_copies_the_state_once_each_way():
    training = on_gpu(True, shapes=[(512, 512), (256,)], stages=[WeightEMA(0.5)], **LEAN).train(range(2))
    training.backward(training.gradients(2))
    with Crossings() as crossings:
        training.optimizer.step()
    state = sum(value.nbytes for value in entries_of(training.optimizer))
    assert state == (512 * 512 + 256) * (3 + 8 / 64 + 4)
    # The rest are the kernels' tables, and the flag of the skip.
    assert state <= crossings.up < 1.002 * state
    assert state <= crossings.down < state + 64


@pytest.mark.stand_ins
def test_it_pins_what_it_needs_and_gives_that_back_at_once():
    from testing.cuda.kernels import runtime

    on_gpu(True).train([0])  # for the kernels' tables, which torch pins
    gc.collect()
    before = runtime.stand_in_pinned_bytes()
    training = on_gpu(True, shapes=[(1025, 1024), (7,)]).train([0])
    needed = 12 * (1025 * 1024 + 7)
    for _ in range(2):
        assert needed <= runtime.stand_in_pinned_bytes() - before < 1.001 * needed
        training.optimizer.load_state_dict(reloaded(training.optimizer.state_dict()))
    training.train([1])
    del training.optimizer
    assert runtime.stand_in_pinned_bytes() - before < 0.001 * needed


def test_a_capture_is_refused():
    training = on_gpu(True, shapes=[(64,)]).train(range(2))
    grads = training.gradients(2)
    torch.cuda.synchronize()
    with pytest.raises(StateError, match="Drop offload_state"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        training.step(grads)


# The device's memory


@contextlib.contextmanager
def peak_in(peaks, name):
    """Above what there was before, and without the allocator's rounding."""
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    yield
    peaks[name] = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def bytes_a_parameter(offloads):
    """Between steps and at the peak of one, with two microbatches and a clip. Staging is apart."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = Weights(torch.zeros(512, 512, dtype=torch.bfloat16, device="cuda") for _ in range(48))
    count, adamw = 48 * 512 * 512, torch.optim.AdamW(model.parameters())
    options = {"compact_sums": True, "offload_state": offloads, "bucket_bytes": 1 << 20, **LEAN}
    optimizer = compose(model, adamw, stages=[SkipNonFinite(), ClipNorm(1.0)], **options)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        for context in (optimizer.no_sync, contextlib.nullcontext):
            with context():
                sum(weight.square().sum() + weight.sum() for weight in model).backward()
        optimizer.step()
    assert all(weight.any() for weight in model)
    staging = staging_bytes(int(count * (3 + 8 / 64))) if offloads else 0
    return [
        (each - before - staging) / count
        for each in (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
    ]


@pytest.mark.parametrize(("offloads", "least", "most"), [(False, 7.1, 7.2), (True, 4.0, 4.1)])
def test_the_bytes_of_a_parameter_with_compact_sums_and_int8_state(offloads, least, most):
    between_steps, peak = bytes_a_parameter(offloads)
    assert least < between_steps < most
    assert peak < between_steps + 0.25  # autograd's own gradients of a few weights


def by_torch(training, folder):
    dcp.save(get_optimizer_state_dict(training.model, training.optimizer), checkpoint_id=folder)


def from_torch(training, folder):
    dcp.load(saved := get_optimizer_state_dict(training.model, training.optimizer), checkpoint_id=folder)
    set_optimizer_state_dict(training.model, training.optimizer, saved)


def peaks_with(rows, path, folder, options):
    """Of all that is done with the state of one matrix of that many rows."""

    def training():
        return on_gpu(True, path, shapes=[(rows, 1024)], stages=[WeightEMA(0.5)], **options)

    source, peaks = training(), {}
    for step, name in enumerate(["the first step", "a warm step"]):
        source.backward(grads := source.gradients(step))
        kept = source.model[0].grad, grads  # or freeing it would hide as much
        with peak_in(peaks, name):
            source.optimizer.step()
        del kept
    with peak_in(peaks, "the saves"):
        whole = source.optimizer.consolidate_state_dict()
        save_checkpoint(folder / "ours", source.model, source.optimizer)
        async_save_checkpoint(folder / "ours", source.model, source.optimizer).result()
        by_torch(source, folder / "torch")
    loads = {
        "load_state_dict": lambda target: target.optimizer.load_state_dict(whole),
        "load_checkpoint": lambda target: load_checkpoint(folder / "ours", target.model, target.optimizer),
        "torch's load": lambda target: from_torch(target, folder / "torch"),
    }
    for name, load in loads.items():
        target = training()
        with peak_in(peaks, name):
            load(target)
        assert all(value.is_pinned() for value in entries_of(target.optimizer)), name
        assert_identical(target.outcome()["state"], source.outcome()["state"], name)
        target.close()
    source.close()
    return peaks


def nothing_grows(path, folder, options):
    with small_slots(slot := 1 << 20), mock.patch("gradkit.step.shards.hosting._CAST_ELEMENTS", 1 << 16):
        assert staging_bytes(1 << 40) == 3 * slot
        small, large = (peaks_with(rows, path, folder / str(rows), options) for rows in (1024, 4096))
    for name, peak in large.items():
        if name == "torch's load":  # which gives each weight a gradient of zeros, whatever the optimizer
            peak -= 2 * 3072 * 1024 // (dist.get_world_size() if path == "fsdp" else 1)
        # Beside the slots are the average's copies of one piece. The larger weight has more kernel tables.
        assert small[name] < (4.5 if name == "the first step" else 2.5) * slot, (name, small)
        assert peak < small[name] + slot / 8, (name, small, large)
    assert small["the first step"] >= 3 * slot


@pytest.mark.parametrize(
    ("path", "options"), [("no buffers", {}), ("compact sums", LEAN)], ids=["fp32", "lean"]
)
def test_staging_does_not_grow_with_the_largest_weight(tmp_path, path, options):
    nothing_grows(path, tmp_path, options)


@pytest.mark.parametrize("path", ["zero-1", "fsdp"])
def test_nor_does_it_on_shards(nccl_ranks, tmp_path, path):
    nccl_ranks(2, nothing_grows, path, tmp_path, {}, timeout=600)


# torch's other ways to save


def saves_as_torch_does(path, folder):
    def training(offloads):
        return on_gpu(offloads, path, shapes=[(40, 64), (130,)], **LEAN)

    expected, source = training(False).train(range(3)).outcome(), training(True).train(range(2))
    saved = get_optimizer_state_dict(source.model, source.optimizer)
    group = dist.new_group(backend="gloo")
    saving = dcp.async_save(saved, checkpoint_id=folder, process_group=group)
    weights = reloaded(source.model.state_dict())
    full = get_optimizer_state_dict(
        source.model, source.optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    full = reloaded(full)
    source.train([2])
    saving.result()
    broadcast = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    loads = [
        lambda target: from_torch(target, folder),
        lambda target: set_optimizer_state_dict(target.model, target.optimizer, full, options=broadcast),
    ]
    for load in loads:
        (target := training(True)).model.load_state_dict(weights)
        load(target)
        assert_identical(target.train([2]).outcome(), expected, path)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("path", ["all-reduce", "zero-1", "fsdp"])
def test_torchs_background_save_and_its_full_state_dict(nccl_ranks, tmp_path, path):
    nccl_ranks(2, saves_as_torch_does, path, tmp_path, timeout=600)


# The adapters


def trains_and_resumes_with_the_trainer(folder):
    options = {"precision": "bf16", "zero_stage": 1, "compact_sums": True}
    with (
        mock.patch("gc.collect"),
        mock.patch.object(Slab, "pin", autospec=True, side_effect=Slab.pin) as pins,
    ):
        resident = with_trainer(folder / "resident", **options)
        assert not pins.called
        # With that, a second train() would take all state to the device.
        with mock.patch("accelerate.optimizer.move_to_device", side_effect=AssertionError):
            offloaded = with_trainer(folder / "offloaded", offload_state=True, **options)
        resumed = with_trainer(
            folder / "again", resume=folder / "offloaded/checkpoint-6", offload_state=True, **options
        )
    assert pins.call_count == 2
    assert_identical([offloaded["moves"], resumed["moves"]], [resident["moves"]] * 2)


def test_composed_trainer(nccl_ranks, tmp_path):
    pytest.importorskip("accelerate")
    nccl_ranks(2, trains_and_resumes_with_the_trainer, tmp_path, timeout=600)


def fits_and_resumes_with_lightning(folder):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from gradkit.step.lightning import ComposedStrategy

    class AlreadyStarted(LightningEnvironment):
        creates_processes_externally = True

    class Module(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net, self.pinned = net, set()

        def training_step(self, batch):
            self.pinned |= {value.is_pinned() for value in entries_of(self.optimizers())}
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    def fit(offloads, epochs, resume=None):
        net, loader = regression()
        strategy = ComposedStrategy(cluster_environment=AlreadyStarted(), offload_state=offloads)
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=1,
            strategy=strategy,
            max_epochs=epochs,
            limit_train_batches=3,
            barebones=True,
        )
        trainer.fit(module := Module(net), loader, ckpt_path=resume)
        trainer.save_checkpoint(folder / "last.ckpt")
        assert module.pinned == {offloads}
        return list(net.parameters())

    expected = fit(False, 2)
    fit(True, 1)
    assert_identical(fit(True, 2, folder / "last.ckpt"), expected)


def test_composed_strategy(nccl_ranks, tmp_path):
    pytest.importorskip("lightning")
    nccl_ranks(1, fits_and_resumes_with_lightning, tmp_path, timeout=600)
