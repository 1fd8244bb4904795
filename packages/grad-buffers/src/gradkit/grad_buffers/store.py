"""The buffers as gradkit's other packages see them. Norms, clipping and the step ask here."""

import sys
import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import REPLICATED, Gradient, GradientStore, Team, Values, store_of, stores_of
from gradkit.grad_buffers.grad import shortcuts
from gradkit.grad_buffers.grad.attachment import Attachment, MainGrads
from gradkit.grad_buffers.grad.backward import Backward
from gradkit.grad_buffers.grad.factors import Factor
from gradkit.grad_buffers.grad.grads import Grads
from gradkit.grad_buffers.interop.ddp import BeforeForward, ddps_in, give_back
from gradkit.grad_buffers.layout.members import Member, Members
from gradkit.grad_buffers.layout.placement import Spread
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.layout.weak import weakly
from gradkit.grad_buffers.reduce.agreement import Purpose
from gradkit.grad_buffers.reduce.norms import AroundReduction
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.reduce.sparse import Table
from gradkit.grad_buffers.settling import Settling
from gradkit.grad_buffers.weights.broadcasts import broadcast_weights
from gradkit.grad_buffers.weights.module_buffers import ModuleBuffers
from gradkit.grad_buffers.weights.sharded import ShardedWeights
from gradkit.kernels.internal import untraced

_by_table = WeakIdKeyDictionary()  # weakly, the buffers that average each sparse table


class Place(NamedTuple):
    """Where this rank's shard of one parameter lies. An optimizer may keep it beyond the buffers."""

    name: str | None  # in the module, if the buffers were given one
    gradient: Gradient  # the view that holds the result
    numel: int
    bucket: int
    order: tuple[int, ...]  # of its dimensions in memory
    team: Team | None  # the ranks that share it out, if there are several
    whole: bool  # whether one of them has all of it
    number: int  # among the parameters of the buffers
    spread: Spread  # over `team`


class Buffers(GradientStore):
    """It owns all the parts, and the parameters own it. `numbers` are those of members."""

    def __init__(self, members: Members, settings: Settings, owner: object) -> None:
        self._owner, self.members, self.device = weakref.ref(owner), members, members.device
        self.reducing_team, self.averages = settings.reducing_team, settings.average
        self.names_axes = bool(settings.replicate + settings.shard)  # False if told to reduce over none
        _by_table.update(dict.fromkeys(members.sparse.values(), weakref.ref(self)))
        self.is_sharded = settings.sharded
        self.has_residuals = settings.wire.error_feedback
        self.reduction = reduction = Reduction(members, settings)
        self.buckets, self.progress = reduction.buckets, reduction.progress
        if settings.broadcast:
            broadcast_weights(members, settings)
        root = members.root
        self.module_buffers = ModuleBuffers(reduction, is_under_ddp=root is not None and bool(ddps_in(root)))
        self._grads = Grads(reduction)
        self._contents, self.backward = self._grads.contents, Backward(reduction, self._grads)
        self.before_forward = BeforeForward(self.backward, self.module_buffers, _hooks_before_forward)
        self.weights = ShardedWeights(reduction)
        self._main_grads = MainGrads(members, self.buckets)
        self._settling = Settling(self._grads, self._main_grads, self.module_buffers, self.before_forward)
        views = self._main_grads.views
        self._attachments = [Attachment(m.parameter, self, owner, views.get(m.number)) for m in members]
        self._is_guarded = not self.is_flat
        if self._is_guarded:
            self._main_grads.guard(weakly(self.lay_out))
        self.has_plain_layouts = all(member.layout == REPLICATED for member in members)

    def __del__(self) -> None:
        """It goes with its last parameter, and a script may keep a gradient for longer."""
        if hasattr(self, "_attachments") and not sys.is_finalizing():
            self._grads.outlive_buffers()
            self.progress.phase = Phase.CLOSED

    @property
    def owner(self) -> Any:
        """The GradBuffers."""
        return self._owner()

    @property
    def closed(self) -> bool:
        return self.progress.phase is Phase.CLOSED

    @property
    def used(self) -> Sequence[bool]:
        """For each member, whether it has a gradient."""
        return self.progress.used

    @property
    def is_flat(self) -> bool:
        """Whether each gradient lies in its `Place`."""
        return self._contents.is_flat

    @torch.inference_mode(False)
    @torch.no_grad()
    def lay_out(self) -> None:
        """Makes that so, for good."""
        if self.closed:
            raise StateError("This `main_grad` belonged to buffers that have closed.")
        if self._is_guarded:
            for bucket in self.buckets:
                bucket.lay_out()
            self._main_grads.unguard()
            self._is_guarded = False

    # For GradBuffers

    def no_sync(self) -> AbstractContextManager[None]:
        return self.backward.no_sync()

    @untraced
    @torch.inference_mode(False)  # staging memory outlives the call
    @torch.no_grad()
    def finish(self, only_for: Member | None = None) -> None:
        self.reduction.check_mode()
        self.lay_out()
        if only_for is None or self.progress.phase is not Phase.FINISHED:
            self._grads.notice()
        else:  # a loop over all parameters must take linear time
            self._grads.notice_for([only_for.number])
        if self.progress.phase is Phase.FINISHED or self._contents.in_step:
            if self._contents.has_holes:
                self._contents.fill_holes()
            self._contents.after_finishing(has_news=False)
        else:
            self._settling.settle(Purpose.FINISHING)
        self._contents.expose()
        self._main_grads.writable = self.progress.used

    @torch.inference_mode(False)
    @torch.no_grad()
    def add(self, pairs: Sequence[tuple[Member, Tensor]]) -> None:
        numbers = [member.number for member, _ in pairs]
        gradients = [(member.number, member.local_gradient(gradient)) for member, gradient in pairs]
        self._grads.notice_for(numbers)
        self._contents.add(gradients, is_raw=True)
        self._grads.after_write(numbers)

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def zero(self) -> None:
        reduction = self.reduction
        self.backward.recover()
        # A loop with an update of its own ends every step so, and should not pay a second exchange.
        is_routine = self.progress.phase is Phase.FINISHED and not self._contents.has_optimizer
        must_meet = reduction.settings.communicates and not is_routine
        try:
            if must_meet and not reduction.agreement.may_discard_alone():
                self.module_buffers.catch_up()
                reduction.settle(Purpose.DISCARDING)
                reduction.wait()
            reduction.capture.check_still_on()
        finally:
            self._settling.restart()
            reduction.capture.allow_overwrite()

    @torch.inference_mode(False)
    @torch.no_grad()
    def discard(self, numbers: Sequence[int]) -> None:
        progress, settings = self.progress, self.reduction.settings
        if progress.phase is not Phase.FINISHED and settings.static_graph:
            raise StateError(
                "With static_graph=True, every step reduces all its gradients. Call finish() first."
            )
        self._grads.notice()
        if progress.phase is not Phase.FINISHED and settings.sends_in_backward:
            self._settling.settle(Purpose.DISCARDING_SOME)
            if any(progress.reduced) and not self.reduction.agreement.are_equal(numbers):
                raise ArgumentError(
                    "The ranks' gradients have already been added together, and they gave discard() "
                    "different parameters. Pass the same ones on every rank."
                )
        self._grads.drop(numbers)
        if progress.phase is Phase.FINISHED:
            self._contents.fill_holes()

    @torch.no_grad()
    def close(self) -> None:
        progress = self.progress
        try:
            self.reduction.close()
            self.weights.wait()
        finally:  # a lost peer must not leave hooks behind
            self._grads.close()
            self.backward.close()
            self.before_forward.remove()
            self.weights.remove_hooks()
            for attachment in self._attachments:
                attachment.remove()
            give_back(self.backward)
            # An optimizer, an old graph or a kept `.grad` may still hold one of them.
            for part in (self._grads, self._contents, self.before_forward, self):
                vars(part).clear()
            self.progress, progress.phase = progress, Phase.CLOSED

    # For norms and clips

    def gradient(self, parameter: Tensor) -> Gradient:
        member = self.members.by_id[id(parameter)]
        shard = member.values if self.progress.used[member.number] else None
        # The class's own constructor is Python code, and would be most of this method's time.
        return tuple.__new__(Gradient, (parameter, shard, member.shard_layout, member.start))

    def by_bucket(self, values: Sequence[Values], p: float) -> Sequence[Values]:
        return self.reduction.norms.by_bucket(values, p)

    def end_clip(self, factor: Tensor | None) -> None:
        if self.has_residuals:  # what the wire still owes of a spike must not come back unclipped
            share = torch.zeros((), device=self.device) if factor is None else factor.nan_to_num(0)
            self.reduction.scale_residuals(share)
        self._grads.mirrors.refresh()

    # For a composed optimizer

    def bind(self) -> None:
        self._contents.has_optimizer = True
        self.weights.adopt()

    def place_of(self, parameter: Tensor) -> Place:
        m, settings = self.members.find(parameter), self.reduction.settings
        name = m.name if self.members.has_modules else None
        gradient = Gradient(parameter, m.shard, m.shard_layout, m.start)
        team = settings.shard_team if settings.sharded else None
        spread = self.buckets[m.bucket].plan.spread(m.position)
        return Place(name, gradient, m.shard.numel(), m.bucket, m.order, team, m.whole, m.number, spread)

    def stored(self) -> list[Tensor | None]:
        """By member, this rank's part of the finished gradient, or None."""
        stored: list[Any] = self._contents.stored()
        used = self.progress.used
        return (
            stored
            if all(used)
            else [each if is_used else None for each, is_used in zip(stored, used, strict=True)]
        )

    def widen(self) -> None:
        """Before anything writes to what is `stored`."""
        for bucket in self.buckets:
            bucket.widen()

    @property
    def are_unaltered(self) -> bool:
        """As a step begins: whether the results are what the reduction left, on all ranks."""
        return self._settling.are_unaltered

    @property
    def known_norm(self) -> Tensor | None:
        """Then too: the fp64 L2 norm of all those, if every rank has it. It lacks the script's factor."""
        return self._settling.known_norm

    def gather_values(self, team: Team, values: Tensor) -> Tensor:
        """During a step. Ranks of one node have a quicker way than their process group."""
        return self.reduction.agreement.gather_values(team, values)

    def tables_among(self, parameters: Iterable[Tensor]) -> list[Table]:
        return self.reduction.sparse.among(parameters)

    def modules(self) -> list[nn.Module]:
        """The outermost ones that they were given."""
        return [module for _, module in self.members.outermost()]

    @torch.inference_mode(False)
    @torch.no_grad()
    def begin_step(self, optimizer: object, numbers: Collection[int]) -> None:
        """Completes the reduction. What this optimizer's last step has spent is no gradient."""
        self.reduction.check_mode()
        self._grads.notice()
        if self._contents.in_backward:
            raise StateError(
                "step() was called during backward, and the buffers complete their gradients only at its "
                "end. Step after backward, or leave this optimizer out of compose() and the buffers."
            )
        if spent := self.progress.spent:
            self._grads.drop_spent([number for number in numbers if id(optimizer) in spent.get(number, ())])
        lost = self._main_grads.replaced() if self.progress.phase is Phase.FINISHED else []
        self.progress.note_edit("main_grad", lost)
        has_met, self._settling.others_are_stepping = self._settling.others_are_stepping, False
        if not has_met:
            self._settling.settle(Purpose.STEPPING)
        elif self.progress.edits() or any(bucket.has_unsent for bucket in self.buckets):
            raise StateError(
                "This rank alone finished the buffers and then changed `.grad`, while the others had begun "
                "their step. Make the same calls on every rank."
            )
        else:
            self._contents.after_finishing(has_news=False)
        if lost:
            raise StateError(
                f"The `main_grad` of {self.members[lost[0]].name} was assigned after finish(), a "
                "norm or a clip, so the step would miss it. Write into it, or assign `.grad`."
            )

    def open_to_step(self, numbers: Collection[int], takes_factor: bool) -> Factor:
        """Until `end_step`, writes to `.grad` reach the memory at once.

        With `takes_factor`, it may return one by which the script has scaled these, for the step to apply.
        """
        contents, factor = self._contents, cast(Factor, 1.0)
        if contents.factors:
            common = contents.factors.common(filter(self.progress.used.__getitem__, numbers))
            if takes_factor and common is not None:
                factor = common
                contents.factors.remove(numbers)
            else:
                contents.apply_factors(numbers)
        contents.in_step = True
        return factor

    def end_step(self, optimizer: object, numbers: Collection[int], factor: Factor) -> None:
        """`.grad` goes on showing these gradients, times `factor`, until the next backward."""
        self._contents.spend(id(optimizer), numbers, factor)
        self._grads.mirrors.refresh(numbers)
        self._main_grads.end_step(is_last=self._contents.is_all_spent)

    @untraced
    @torch.inference_mode(False)
    @torch.no_grad()
    def zero_grad(self, numbers: Collection[int], set_to_none: bool) -> None:
        """It involves no other rank."""
        self.backward.recover()
        self.reduction.capture.check_still_on()
        if set_to_none:
            self._grads.drop(numbers)
        else:
            self._grads.notice()
            self._grads.decide()
            shown = [number for number in numbers if self.progress.used[number]]
            shortcuts.zero(self._grads.reader, shown)
            self._grads.after_write(shown)
        self.reduction.capture.allow_overwrite()

    def has_pending(self, numbers: Collection[int]) -> bool:
        """Whether any of these has a gradient that no step has applied."""
        self.backward.recover()
        return not self._contents.is_all_spent and self._contents.has_pending(numbers)

    def was_clipped(self, numbers: Collection[int]) -> bool:
        """By the script, through `.grad`."""
        return not self._contents.clipped.isdisjoint(numbers)

    def was_clamped(self, numbers: Collection[int]) -> bool:
        return not self._contents.clamped.isdisjoint(numbers)

    def was_reassigned(self) -> bool:
        return bool(self._grads.changed())

    def main_grad_writes(self) -> list[int]:
        """They change whenever a `main_grad` is written."""
        return self._main_grads.writes()

    @torch.inference_mode(False)
    @torch.no_grad()
    def meet_to_save(self) -> None:
        """Before the ranks join their shards. If only some come, all raise as soon as the others step."""
        if not (self.reduction.settings.static_graph or self._contents.in_backward or self._contents.in_step):
            self.backward.recover()
            self.module_buffers.catch_up()
            self._settling.settle(Purpose.SAVING)

    def measure_contributions(self) -> None:
        """From now on. Tied and partial gradients are left out, since no rank has all of its own."""
        self.reduction.norms.measure_contributions()

    def around_reduction(self) -> AroundReduction:
        return self.reduction.norms.around(next(iter(self._contents.unscaling.values()), 1.0))

    def forget_squares(self) -> None:
        """Drops the sums of squares that the reduction left, since the gradients may have been written."""
        for bucket in self.buckets:
            bucket.forget_squares()

    def scale_residuals(self, factor: Tensor) -> None:
        """Multiplies what error feedback still owes by a 0-d tensor, which the host does not read."""
        self.reduction.scale_residuals(factor)

    def clear_residuals_if(self, condition: Tensor | bool) -> None:
        self.reduction.clear_residuals_if(condition)


def buffers_of(parameter: Tensor) -> Buffers | None:
    return cast("Buffers | None", store_of(parameter))


def buffers_of_table(parameter: Tensor) -> Buffers | None:
    buffers: Buffers | None = _by_table[parameter]() if parameter in _by_table else None
    return None if buffers is None or buffers.closed else buffers


def buffers_among(parameters: Iterable[Tensor]) -> list[Buffers]:
    return cast("list[Buffers]", stores_of(parameters))


def _hooks_before_forward(parameters: Iterable[Tensor]) -> list[BeforeForward]:
    return [buffers.before_forward for buffers in buffers_among(parameters)]
