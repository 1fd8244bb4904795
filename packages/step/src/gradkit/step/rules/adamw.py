"""AdamW in one pass over each weight."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from gradkit import kernels
from gradkit.kernels.internal import LeanTensors, PreparedAdamW
from gradkit.step.rules.rule import STEP, FactorAndSkip, KernelRule, Options, Update, Work
from gradkit.step.shards.description import CODES, MASTERS, SCALES, Entry, check_formats, formats_of, is_lean
from gradkit.step.shards.shard import Shard, real_view

_MEAN, _VARIANCE, _PEAK = _MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
_DTYPE, _RANDOM_OFFSET = attrgetter("dtype"), attrgetter("random_offset")


class AdamW(KernelRule):
    name = "AdamW"
    mean = _MEAN

    def squares(self, options: Options) -> Sequence[str]:
        return (_VARIANCE, _PEAK) if options.get("amsgrad") else (_VARIANCE,)

    def could_have_saved(self, options: Options, names: set[str]) -> bool:
        is_coupled = options.get("weight_decay") and not options.get("decoupled_weight_decay", True)
        return not is_coupled and (not names or names >= {STEP, _MEAN, _VARIANCE})

    def prepare(self, shards: Sequence[Shard]) -> Update:
        calls: dict[object, PreparedAdamW] = {}

        def update(options: Options, work: Work, pending: FactorAndSkip) -> None:
            # Most steps are as the last, which the kernel's own check finds sooner than sorting would.
            formats = formats_of(options)
            call = calls.get((None, formats, work.weights[0].dtype) if work.shards else None)
            if call and self._launch(call.repeat, options, work, pending, Work.stored):
                return
            for kind, alike in _by_kind(work).items():
                dtype = alike.weights[0].dtype
                check_formats(options, [dtype])
                self.check_states(options, alike)
                call = calls.setdefault((kind, formats, dtype), PreparedAdamW(lean=is_lean(options, dtype)))
                self._launch(call, options, alike, pending, Work.column)

        return update

    def _launch(
        self,
        call: Callable[..., Any],
        options: Options,
        work: Work,
        pending: FactorAndSkip,
        read: Callable[[Work, str, Entry], list[Tensor]],
    ) -> Any:
        dtype, device = work.weights[0].dtype, work.weights[0].device
        state = {name: read(work, name, entry) for name, entry in self.declare(options, dtype).items()}
        steps, weights, grads = state.pop(STEP), work.weights, work.grads
        if dtype.is_complex and read is Work.column:
            weights, grads = list(map(real_view, weights)), list(map(real_view, grads))
            state = {name: list(map(real_view, column)) for name, column in state.items()}
        lr, (beta1, beta2) = options["lr"], map(float, options["betas"])
        lr = lr.to(device) if isinstance(lr, Tensor) and not lr.is_cpu else lr
        means, variances, peaks = (state.get(name) or state.get(name + CODES) for name in _MOMENTS)
        masters = next((state[name] for name in MASTERS.values() if name in state), None)
        columns: Any = weights, grads, means, variances, steps, masters, peaks
        tensors = kernels.AdamWTensors(*columns)
        if is_lean(options, dtype):
            scales = [state.get(name + SCALES) for name in _MOMENTS]
            random_offsets = list(map(_RANDOM_OFFSET, work.shards))
            tensors = LeanTensors(**vars(tensors), random_offsets=random_offsets, scales=scales)
        eps, weight_decay = options["eps"], options["weight_decay"]
        settings = kernels.AdamWSettings(lr, beta1, beta2, eps, weight_decay, options["maximize"])
        return call(tensors, settings, pending.on(device))


def _by_kind(work: Work) -> dict[object, Work]:
    """The shards that can share a launch. It may run in every step, and `map` runs no Python."""
    traits: list[list[Any]] = [
        list(map(_DTYPE, work.weights)),
        list(map(_DTYPE, work.grads)),
        list(map(Tensor.get_device, work.weights)),
    ]
    if work.shards and all(trait.count(trait[0]) == len(trait) for trait in traits):
        return {None: work}
    kinds = list(zip(*traits, strict=True))
    return {kind: work.where([each == kind for each in kinds]) for kind in dict.fromkeys(kinds)}
