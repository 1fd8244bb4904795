"""Making the tensors of a state dict say which part of the state they are."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from gradkit.core.internal import is_dtensor
from gradkit.step.rules.rule import Group, Options, members_of
from gradkit.step.shards.description import Extent, State
from gradkit.step.state.shard_tensor import Position, ShardTensor


def marked(
    groups: Sequence[Group], param_groups: Sequence[Options], state: Mapping[int, State], may_be_written: bool
) -> dict[int, State]:
    """The state with each of ZeRO's tensors saying which shard it is."""
    result = dict(state)
    for number, (group, options, shard) in enumerate(members_of(groups, param_groups)):
        if shard.team is None or not (own := state.get(number)):
            continue
        entries = group.describe(shard, options, own, shard.shaped_alike(own))
        can_be_joined = shard.start is None or all(entries[name].extent is not Extent.OPAQUE for name in own)
        position = Position.of(shard, can_be_joined, may_be_written)
        result[number] = {
            name: ShardTensor(value, position)
            if type(value) is Tensor
            and (entries[name].extent in (Extent.ELEMENT, Extent.BLOCK) or not can_be_joined)
            else value
            for name, value in own.items()
        }
    return result


def with_slices_marked(groups: Sequence[Group], state: Mapping[int, State]) -> dict[int, State]:
    """Likewise for plain tensors that `set_layout` has cut, where ZeRO has not."""
    result = dict(state)
    for number, shard in enumerate(shard for group in groups for shard in group.shards):
        if (
            number in state
            and shard.team is None
            and shard.slice_coordinates
            and not is_dtensor(shard.parameter)
        ):
            result[number] = {
                name: ShardTensor(value, Position.of_slice(shard, value))
                if type(value) is Tensor and value.dim()
                else value
                for name, value in state[number].items()
            }
    return result
