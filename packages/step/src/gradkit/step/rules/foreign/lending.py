"""The tensors that someone else's optimizer finds in its groups: masters and shards, with their gradients."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.core.internal import is_dtensor, local_tensor
from gradkit.kernels.internal import Compact, check_dense, formats
from gradkit.step.shards.description import MASTER, State, master_entries
from gradkit.step.shards.shard import Shard, is_plain, precise_weight, round_to_weights
from gradkit.step.torch_private import swapped


class StandIns:
    """A master or a shard is lent as a stand-in: a lasting parameter on that memory.

    An optimizer that `needs_identity` finds the parameter's own object instead, which stands for the
    stand-in during the call. A DTensor's cannot.
    """

    def __init__(self, *, needs_identity: bool, keeps_gradients: bool) -> None:
        self._needs_identity, self._keeps_gradients = needs_identity, keeps_gradients
        self._stand_ins: dict[int, Tensor] = {}  # by the id of a parameter

    @contextmanager
    def lend(
        self,
        shards: Sequence[Shard],
        grads: Mapping[Shard, Tensor],
        rows: Mapping[Shard, Tensor],
        state: MutableMapping[Any, State],
    ) -> Iterator[dict[Shard, Tensor]]:
        """Yields the tensor for each shard. Afterwards the weights hold what was written to those.

        Where `rows` says which of a master will change, the rest costs no time.
        """
        weights, given, lent = {}, {}, {}
        for shard in shards:
            if (weight := _weight_to_update(shard, shard in grads, rows.get(shard), state)) is not None:
                weights[shard] = weight
                given[shard] = self._fitted(shard, grads[shard], weight) if shard in grads else None
        with ExitStack() as undo:
            for shard in shards:
                tensor = shard.parameter
                if shard in weights and self._needs_stand_in(shard):
                    tensor = self._stand_in_for(shard, weights[shard])
                    if self._is_disguised(shard):
                        # Assigning a master to `.data` would give the parameter a new gradient accumulator,
                        # and a DDP, which hooks the old one, would silently stop reducing.
                        undo.enter_context(swapped(shard.parameter, tensor))
                        tensor = shard.parameter
                undo.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
                if shard in weights:
                    undo.enter_context(_pointed(local_tensor(tensor), weights[shard]))
                    tensor.grad = given[shard]
                lent[shard] = tensor
            yield lent
        for shard, changed in rows.items():
            shard.weight.detach()[changed] = weights.pop(shard)[changed].to(shard.weight.dtype)
        round_to_weights(weights)

    def release(self) -> None:
        """Lets go of masters that a load has replaced. The stand-ins stay: the optimizer may know them."""
        for key, known in list(self._stand_ins.items()):
            if is_dtensor(known):
                del self._stand_ins[key]
            else:
                known.data = known.new_empty(0)

    def known_as(self, shard: Shard) -> Tensor:
        """The tensor that the optimizer has seen for a shard."""
        if self._is_disguised(shard):
            return shard.parameter
        return self._stand_ins.get(id(shard.parameter), shard.parameter)

    def _needs_stand_in(self, shard: Shard) -> bool:
        if shard.needs_master:
            return True
        if self._is_disguised(shard):  # its `.data` can be pointed at a shard, which has the same dtype
            return False
        return shard.start is not None or (shard.buffers is not None and not self._needs_identity)

    def _is_disguised(self, shard: Shard) -> bool:
        return self._needs_identity and not is_dtensor(shard.parameter) and is_plain(shard.parameter)

    def _stand_in_for(self, shard: Shard, weight: Tensor) -> Tensor:
        parameter = shard.parameter
        known = self._stand_ins.get(id(parameter))
        if known is None or not local_tensor(known).is_set_to(weight):
            if known is None or is_dtensor(known) or is_dtensor(parameter) or known.device != weight.device:
                known = self._stand_ins[id(parameter)] = stand_in(shard, weight)
            else:
                known.data = weight
        return known

    def _fitted(self, shard: Shard, gradient: Tensor, weight: Tensor) -> Tensor:
        # torch's fused optimizers on the CPU silently assume that the strides match.
        if gradient.layout is not torch.strided:
            fitted = gradient.to(weight.dtype, copy=self._keeps_gradients)
        elif isinstance(gradient, Compact):
            fitted = torch.empty_like(weight).copy_(gradient)
        elif (gradient.dtype, gradient.stride()) == (weight.dtype, weight.stride()):
            fitted = gradient.clone() if self._keeps_gradients else gradient.detach()
        elif self._keeps_gradients or shard.stays_narrow:
            fitted = torch.empty_like(weight).copy_(gradient)
        else:
            fitted = shard.widened(gradient)
        return shard.as_state(fitted)


def stand_in(shard: Shard, weight: Tensor) -> Tensor:
    """A parameter on that memory, with the attributes that the user gave the real one."""
    tensor = nn.Parameter(shard.as_state(weight.detach()))
    vars(tensor).update(users_attributes(shard.parameter) | vars(tensor))
    return tensor


def users_attributes(parameter: Tensor) -> dict[str, Any]:
    attributes = vars(parameter).items()
    return {k: v for k, v in attributes if k != "main_grad" and not k.startswith(("_gradkit", "__"))}


def _weight_to_update(
    shard: Shard, has_gradient: bool, rows: Tensor | None, state: MutableMapping[Any, State]
) -> Tensor | None:
    """None for a weight of another rank, and for a 16-bit one that is not worth a master yet."""
    if shard.is_elsewhere:
        return None
    if not has_gradient and shard.needs_master and not state.get(shard.parameter):
        return None
    if has_gradient and is_plain(shard.weight):
        check_dense(shard.name, shard.weight)  # torch's optimizers crash on freed storage
    if not shard.needs_master:
        return shard.weight.detach()
    own = state[shard.parameter]
    master = shard.entry_in(own, MASTER, master_entries(shard.parameter.dtype)[MASTER])
    if rows is None:
        return precise_weight(shard, own)
    master[rows] = formats.load_master(shard.weight.detach()[rows], master[rows])
    return master


@contextmanager
def _pointed(tensor: Tensor, weight: Tensor) -> Iterator[None]:
    """Inside, the tensor lies on the weight's memory."""
    if not is_plain(tensor):  # a quantised weight is always lent as it is
        yield
        return
    before = tensor.data
    tensor.data = weight
    try:
        yield
    finally:
        if tensor.data_ptr() != weight.data_ptr():  # the optimizer assigned to `.data`
            weight.copy_(tensor.detach())
        tensor.data = before
