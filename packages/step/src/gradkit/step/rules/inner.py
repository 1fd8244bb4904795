"""Running someone else's optimizer on the shards. It keeps nothing, so it can be rebuilt at any time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from gradkit.core.internal import local_tensor
from gradkit.grad_buffers.internal import mark_as_inner
from gradkit.kernels.internal import check_dense
from gradkit.step.masters import precise_weight
from gradkit.step.rules.rule import STAGES_OPTION, Decided, Options, Work
from gradkit.step.shard import Shard, is_plain, round_to_weights
from gradkit.step.state.description import State, rule_entries, wide
from gradkit.step.state.formats import master_entries

Build = Callable[[list[Tensor]], optim.Optimizer]

# The option that holds what an optimizer files in its `state` under no parameter. It is stored.
_SHARED = "shared_state"


class Inner:
    """The optimizer gets each parameter itself where it can, and else a stand-in for its master or its shard.

    With a `filler`, it is called on something like that where this rank has nothing for it, so that whatever
    it counts in its group stays the same on all ranks.
    """

    def __init__(self, build: Build, filler: Tensor | None) -> None:
        self._build, self._filler = build, filler
        self._optimizer: optim.Optimizer | None = None
        self._stand_ins: dict[Shard, Tensor] = {}

    def step(self, options: Options, work: Work, decided: Decided) -> None:
        if decided.skip is None:
            self.call("step", options, dict(zip(work.shards, work.states, strict=True)), work.grads)

    def call(
        self, method: str, options: Options, states: Mapping[Shard, State], grads: Sequence[Tensor] = ()
    ) -> None:
        if not states:
            return self._call_on_filler(method, options)
        for shard in states:
            if is_plain(shard.weight):
                check_dense(shard.name, shard.weight)  # torch's optimizers crash on freed storage
            for entry in master_entries(shard.parameter.dtype).items() if shard.needs_master else ():
                shard.entry_in(states[shard], *entry)
        weights = {shard: precise_weight(shard, state) for shard, state in states.items()}
        inner = self._optimizer_of(weights)
        given = {shard: self._stand_ins[shard] for shard in states}
        grads_before = [tensor.grad for tensor in given.values()]
        try:
            for shard, gradient in zip(states, grads, strict=False):
                given[shard].grad = shard.as_state(_fitted(shard, gradient, weights[shard]))
            inner.state.update({given[s]: own for s, state in states.items() if (own := rule_entries(state))})
            _run(inner, method, options)
            for shard, state in states.items():
                state.update(inner.state.pop(given[shard], {}))
        except BaseException:
            self._optimizer, self._stand_ins = None, {}  # with the state that they hold
            raise
        finally:
            for (shard, tensor), grad in zip(given.items(), grads_before, strict=True):
                local, tensor.grad = local_tensor(tensor), grad
                if local.data_ptr() != weights[shard].data_ptr():  # it assigned to `.data`
                    local.data = weights[shard].copy_(local)
        round_to_weights(weights)

    def probe(self, options: Options, shards: Sequence[Shard]) -> tuple[dict[Shard, State], Options]:
        """Steps a copy of one weight at a time, on zeros and at a rate of zero. Counts go back to zero."""
        states, tried = {}, _at_rest(options)
        with torch.random.fork_rng({shard.weight.device for shard in shards if shard.weight.is_cuda}):
            self._call_on_filler("step", tried, training=True)
            for shard in shards:
                dtype = wide(shard.weight.dtype) if shard.needs_master else shard.weight.dtype
                tensor = _stand_in(shard, shard.weight.to(dtype, copy=True))
                inner, tried = self._on_zeros(tensor), _at_rest(options)
                _run(inner, "step", tried, training=True)
                states[shard] = {k: _zeroed(v) if k == "step" else v for k, v in inner.state[tensor].items()}
        return states, {name: _zeroed(value) for name, value in tried.items() if name not in options}

    def _call_on_filler(self, method: str, options: Options, training: bool = False) -> None:
        if self._filler is not None:
            tensor = nn.Parameter(self._filler.new_ones((1,) * self._filler.dim()))
            _run(self._on_zeros(tensor), method, options, training)

    def _on_zeros(self, tensor: Tensor) -> optim.Optimizer:
        inner, gradient = self._build([tensor]), torch.zeros_like(tensor)
        inner.param_groups[0].setdefault("param_names", [""])
        tensor.grad = gradient.to_sparse() if isinstance(inner, optim.SparseAdam) else gradient
        return inner

    def _optimizer_of(self, weights: dict[Shard, Tensor]) -> optim.Optimizer:
        for shard, weight in weights.items():
            known, is_itself = self._stand_ins.get(shard), shard.start is None and not shard.needs_master
            if known is None or not local_tensor(known).is_set_to(weight):
                self._stand_ins[shard] = shard.parameter if is_itself else _stand_in(shard, weight)
                self._optimizer = None
        if self._optimizer is None:
            self._optimizer = self._build(list(self._stand_ins.values()))
            mark_as_inner(self._optimizer)
            self._optimizer.param_groups[0].setdefault("param_names", [s.name for s in self._stand_ins])
        return self._optimizer


def options_of(group: dict[str, Any]) -> Options:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", STAGES_OPTION)}


def _run(inner: Any, method: str, options: Options, training: bool = False) -> None:
    """Lends the options to the optimizer, and takes back what it made of them."""
    inner.param_groups[0].update(options_of(options))
    inner.state.update(inner.param_groups[0].pop(_SHARED, {}))
    if training and callable(getattr(inner, "train", None)):
        inner.train()
    getattr(inner, method)()
    options.update(options_of(inner.param_groups[0]))
    if shared := {key: value for key, value in inner.state.items() if isinstance(key, str)}:
        options[_SHARED] = shared


def _stand_in(shard: Shard, weight: Tensor) -> Tensor:
    """A parameter on that memory, with the attributes that the user gave the real one."""
    tensor = nn.Parameter(shard.as_state(weight.detach()))
    attributes = vars(shard.parameter).items()
    vars(tensor).update(
        {k: v for k, v in attributes if k != "main_grad" and not k.startswith(("_gradkit", "__"))}
        | vars(tensor)
    )
    return tensor


def _at_rest(options: Options) -> Options:
    copied: Options = _copied(options_of(options))
    return copied | {
        name: copied[name] * 0 for name in ("lr", "weight_decay") if copied.get(name) is not None
    }


def _copied(value: Any) -> Any:
    """Not a deep copy, which an option such as a process group would refuse."""
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_copied, value))
    return value.clone() if isinstance(value, Tensor) else value


def _zeroed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _zeroed(each) for key, each in value.items()}
    return value * 0 if isinstance(value, int | float | Tensor) else value


def _fitted(shard: Shard, gradient: Tensor, weight: Tensor) -> Tensor:
    if gradient.layout is not torch.strided:
        return gradient.to(weight.dtype)
    # torch's fused optimizers on the CPU silently assume that the strides match.
    if (gradient.dtype, gradient.stride()) == (weight.dtype, weight.stride()):
        return gradient.detach()
    return torch.empty_like(weight).copy_(gradient) if shard.stays_narrow else shard.widened(gradient)
