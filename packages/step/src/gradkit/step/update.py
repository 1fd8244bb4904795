"""The update itself, in an order that lets weights travel while others are still being computed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.autograd.graph import increment_version

from gradkit.grad_buffers.internal import Store
from gradkit.step.fused_adamw import Work, check_dense, fused_update
from gradkit.step.gradients import StepGradients
from gradkit.step.part import Part, State
from gradkit.step.updaters import Updater

_Place = tuple[Store, int] | None  # a bucket whose weights are gathered


class Group(NamedTuple):
    options: dict[str, Any]
    updater: Updater
    parts: Sequence[Part]


def update_weights(
    groups: Sequence[Group], grads: StepGradients, state: Mapping[Any, State], stores: Sequence[Store]
) -> None:
    work = _work(groups, grads, state)
    check_dense(
        [item for group, items in zip(groups, work, strict=True) if group.updater.fused for item in items]
    )
    # Only the fused kernel can skip on the device. For any other optimizer, the host has to look.
    if not all(group.updater.fused for group in groups) and not grads.skipping:
        grads.shards()  # applies the pending factor
        grads.end_stage()
        work = _work(groups, grads, state)
        for group, items in zip(groups, work, strict=True):
            if not group.updater.fused:
                group.updater.update(group.options, items)

    gradients, factor, skip = grads.pending()
    batches: dict[_Place, dict[int, list[Work]]] = {}
    for index, (group, items) in enumerate(zip(groups, work, strict=True)):
        for item in items if group.updater.fused else ():
            batches.setdefault(_place(item.part), {}).setdefault(index, []).append(item)
    # Buckets are numbered as backward fills them, and the next forward needs the last one first.
    places = [(s, index) for s in stores if s.settings.sharded for index in reversed(range(len(s.buckets)))]
    for place in [*places, None]:
        for index, items in batches.get(place, {}).items():
            fused_update(groups[index].options, items, factor, skip)
        if place is not None:
            place[0].weights.publish(place[1])
    for store in stores:
        store.weights.end_step()
    increment_version([gradient.owner for gradient in gradients if gradient.local is not None])


def _work(groups: Sequence[Group], grads: StepGradients, state: Mapping[Any, State]) -> list[list[Work]]:
    gradients = iter(grads.pending()[0])
    return [
        [
            Work(part, gradient.local, state[part.parameter])
            for part, gradient in zip(group.parts, gradients, strict=False)
            if gradient.local is not None and not part.is_elsewhere
        ]
        for group in groups
    ]


def _place(part: Part) -> _Place:
    return (part.store, part.slot.bucket) if part.sharded and part.store and part.slot else None
