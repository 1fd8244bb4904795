"""What each parameter's `.grad` is: a stand-in if it has a gradient, and None if it has none.

torch tells nobody when a script assigns `.grad`. So each is compared with what was put there, before a
backward, before a step, and when its stand-in is used.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import compress, count, filterfalse, repeat
from operator import attrgetter, gt, is_, is_not
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from gradkit.core.internal import attach_layout, declared_layout, is_dtensor, local_tensor, wrapped_like
from gradkit.grad_buffers.grad.contents import GradContents, Seen
from gradkit.grad_buffers.grad.mirrors import Mirror, Mirrors
from gradkit.grad_buffers.grad.reader import GradReader
from gradkit.grad_buffers.grad.stand_in import StandIn
from gradkit.grad_buffers.grad.undecided import Undecided
from gradkit.grad_buffers.layout.members import Member
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.torch_private import (
    is_grad_held_elsewhere,
    raw_grad,
    set_raw_grad,
    without_subclass_functions,
)
from gradkit.kernels.internal import memory_of

if TYPE_CHECKING:
    from gradkit.grad_buffers.grad.backward import Backward

_GRAD = attrgetter("grad")


class Grads:
    backward: "Backward"

    def __init__(self, reduction: Reduction) -> None:
        self._reduction, self.members, self._progress = reduction, reduction.members, reduction.progress
        self.contents = GradContents(reduction)
        self.reader = GradReader(self.contents)
        self.mirrors = Mirrors(self.reader)
        self._all = range(len(self.members))
        self._has_dtensors = any(map(is_dtensor, self.members.parameters))
        self.stand_ins = list(map(self._new_stand_in, self.members))
        self._locals = list(map(local_tensor, self.stand_ins))  # a DTensor's is inside it
        self._numbers = dict(zip(map(id, self._locals), self._all, strict=True))
        self.expected: list[Tensor | None] = [None] * len(self.members)
        self._references = self._count_references()  # while nobody else has one
        self._undecided: list[int] = []
        self._asking = Undecided(self.decide)
        self._is_copying = False

    # Following the script

    def notice(self, firing: int | None = None) -> None:
        """Takes in what the script has done to `.grad`. Autograd has just added to that of `firing`."""
        self.backward.recover()
        if self.contents.in_backward:
            return
        self._reduction.agreement.check_usable()
        earlier = dict(self.mirrors)  # to look at a new one would make the host wait for nothing
        if changed := self.changed():
            self._follow(changed, firing)
        if lasting := [number for number, mirror in earlier.items() if self.mirrors.get(number) is mirror]:
            self.show(self.mirrors.take_writes(lasting, self.decide))

    def notice_for(self, numbers: Iterable[int]) -> None:
        """The same, in constant time if nothing has happened to these."""
        self.backward.recover()
        with without_subclass_functions():
            is_changed = any(raw_grad(self.members[n].parameter) is not self.expected[n] for n in numbers)
        if is_changed and not self._is_copying:
            self.notice()

    def numbers_of(self, stand_ins: Sequence[StandIn]) -> list[int] | None:
        """Of their members, if each is the `.grad` of one right now. It runs no Python for each."""
        numbers = list(map(self._numbers.get, map(id, stand_ins)))
        if None in numbers or 4 * len(numbers) < len(self._all):  # a few are not worth a look at all
            return None
        self.backward.recover()
        return None if self.changed() else cast("list[int]", numbers)

    def changed(self) -> list[int]:
        read = raw_grad if self._undecided else _GRAD
        with without_subclass_functions():  # a weight that is being gathered would answer in Python
            return list(compress(count(), map(is_not, map(read, self.members.parameters), self.expected)))

    def drop(self, numbers: Collection[int], spares: int | None = None) -> None:
        """As `p.grad = None`. What autograd has put in the `.grad` of `spares` stays there."""
        self.decide()
        self._hide(numbers if spares is None else [number for number in numbers if number != spares])
        if spares is not None and spares in numbers:
            self.expected[spares] = None
        self._let_kept_ones_go(numbers)
        self.contents.drop(numbers)
        if self.mirrors:
            for number in numbers:
                self.mirrors.pop(number, None)

    def drop_all(self) -> None:
        """Without waiting to hear which of them other ranks have."""
        self.backward.recover()
        self._end_undecided()
        self.drop(self._all)

    def drop_spent(self, numbers: Collection[int] | None = None, spares: Collection[int] = ()) -> None:
        """They start afresh in place, so a stand-in that the script has kept goes on being the `.grad`."""
        spent = list(self.contents.spent) if numbers is None else numbers
        self._hide(filterfalse(set(spares).__contains__, spent))
        self.contents.drop(spent)

    def show(self, numbers: Iterable[int] | None = None) -> None:
        """Gives each of these that has a gradient its stand-in."""
        used, expected = self._progress.used, self.expected
        for number in self._hidden() if numbers is None else numbers:
            if used[number] and expected[number] is None:
                self.put_stand_in(number)

    def put_stand_in(self, number: int) -> None:
        try:
            set_raw_grad(self.members[number].parameter, self.stand_ins[number])
        except RuntimeError:
            self.members[number].check_unchanged()
            raise
        self.expected[number] = self.stand_ins[number]

    # A backward pass

    def begin_pass(self, firing: int | None, staying: Collection[int] | None) -> None:
        """Clears `.grad`, so that autograd hands each gradient over and does not call Python to add it.

        Stand-ins stay for `staying`, or with None for all.
        """
        self.notice(firing)
        if staying and any(number in staying for number in self._undecided):
            self.decide()
        self._asking.release()
        spared = () if firing is None else (firing,)
        is_all_spent = self.contents.is_all_spent
        self.drop_spent(self._all if is_all_spent else None, spared)
        self.contents.before_arrivals(None)
        self.contents.seen, self._progress.has_looked = Seen.NOTHING, False
        if staying is not None and not is_all_spent:
            staying = {*staying, *spared}
            shown = compress(count(), map(is_not, self.expected, repeat(None)))
            self._hide([number for number in shown if number not in staying])
        self.contents.in_backward = True

    def take_assigned(self) -> list[tuple[int, Tensor]]:
        """What the pass has put in a cleared `.grad` by hand, and no hook has taken."""
        found = []
        for number in self._hidden():
            if (grad := self.members[number].parameter.grad) is not None:
                found.append((number, grad))
                self.members[number].parameter.grad = None
        return found

    def after_pass(self) -> None:
        self._watch_undecided()
        if self.mirrors:
            self.decide()
            self.mirrors.refresh()

    def abort_pass(self, is_zeroing: bool) -> None:
        """An exception has left some `.grad`s cleared, where a `zero_grad()` since has not found them."""
        self.contents.in_backward = False
        gone = [number for number in self.changed() if self.members[number].parameter.grad is None]
        if is_zeroing or gone:
            self.drop([number for number in self._hidden() if self.members[number].parameter.grad is None])
        self._add_raw(self.take_assigned())
        self.show()

    def restore(self) -> None:
        """After a DDP that still runs has written its own buckets to `.grad`."""
        for number in self.changed():
            set_raw_grad(self.members[number].parameter, self.expected[number])

    # Gradients that only other ranks have

    def note_unused(self) -> None:
        """After this rank has told the others which gradients it has."""
        used = self._progress.used
        if self._reduction.agreement.usage is not None:
            self._undecided = [] if all(used) else [number for number in self._all if not used[number]]
            self._watch_undecided()

    def decide(self) -> None:
        if self._undecided:
            usage = self._reduction.agreement.usage
            assert usage is not None
            self.learn(usage.on_any_rank(), self._reduction.settings.sends_in_backward)

    def learn(self, used: Sequence[bool], are_reduced: bool) -> None:
        progress, found = self._progress, [number for number in self._undecided if used[number]]
        self._end_undecided()
        for number in found:
            progress.used[number], progress.reduced[number] = True, progress.reduced[number] or are_reduced
        if not self.contents.in_backward:
            # A script's hook may be asking, before the buffers have heard of its backward.
            unshown = [(n, self.members[n].parameter.grad) for n in found if self.expected[n] is None]
            self._add_raw([(number, grad) for number, grad in unshown if grad is not None])
            self.show(found)

    # Around a use of stand-ins

    def before_use(self, numbers: Sequence[int]) -> None:
        self._reduction.capture.check_still_on()
        self.decide()
        if self.mirrors:
            self.show(self.mirrors.take_writes(numbers, self.decide))

    def after_write(self, numbers: Sequence[int]) -> None:
        if not self.contents.in_backward:
            self.show(numbers)
            self.mirrors.refresh(numbers)

    # The end

    def close(self) -> None:
        self._end_undecided()
        self._hide(self._all)
        if self._progress.phase not in (Phase.SENDING, Phase.SENT):  # which may wait for a lost peer
            self._let_kept_ones_go(self._all)

    def outlive_buffers(self) -> None:
        """Leaves values to the stand-ins that the script keeps. It neither waits nor communicates."""
        self.expected[:] = [None] * len(self._all)
        kept = self._kept_among(self._all)
        fetches: dict[int, Callable[[], Tensor]]
        if self._progress.phase in (Phase.SENDING, Phase.SENT) or self._progress.owes:
            fetches = {number: functools.partial(_read, self.reader, number) for number in kept}
        else:
            fetches = self.reader.copies_of(kept)
        for number, fetch in fetches.items():
            cast(StandIn, self._locals[number]).keep(fetch)

    def _follow(self, changed: list[int], firing: int | None) -> None:
        assigned: list[tuple[int, Tensor, bool]] = []
        dropped = []
        for number in changed:
            parameter = self.members[number].parameter
            if raw_grad(parameter) is not None:
                if self._is_own(number, raw_grad(parameter)):
                    set_raw_grad(parameter, self.expected[number])
                    continue
                if isinstance(raw_grad(parameter), StandIn):
                    set_raw_grad(parameter, self._copy_of(raw_grad(parameter)))
                    is_held = is_grad_held_elsewhere(parameter, is_autograds=False)
                else:
                    is_held = is_grad_held_elsewhere(parameter, is_autograds=number == firing)
                grad = raw_grad(parameter)
                if number == firing and not is_held and self.expected[number] is None:
                    continue
                if number != firing or is_held:
                    self.members[number].check_unchanged()
                    assigned.append((number, grad, is_held))
                    firing = None if number == firing else firing
            dropped.append(number)
        seen = self.contents.seen
        if dropped:
            self.drop(dropped, spares=firing)
        if assigned:
            self.contents.seen = seen  # they may have been made from what they replace
            self._adopt(assigned)

    def _copy_of(self, stand_in: StandIn) -> Tensor:
        """Of another parameter's gradient, which may itself have been replaced since, as in a swap."""
        self._is_copying = True
        try:
            return stand_in.plain()
        finally:
            self._is_copying = False

    def _adopt(self, assigned: list[tuple[int, Tensor, bool]]) -> None:
        """They are this rank's share of the next reduction."""
        self.contents.add([(n, self.members[n].local_gradient(grad)) for n, grad, _ in assigned])
        for number, grad, is_held in assigned:
            self.put_stand_in(number)
            is_writable = type(grad) is Tensor and grad.layout is torch.strided and 0 not in grad.stride()
            if is_held and is_writable and not (grad.is_inference() or grad.is_meta):
                self.mirrors[number] = Mirror(grad)

    def _add_raw(self, grads: Iterable[tuple[int, Tensor]]) -> None:
        for number, grad in grads:
            self.contents.add([(number, self.members[number].local_gradient(grad))], is_raw=True)

    def _is_own(self, number: int, grad: Tensor) -> bool:
        """Whether it is only another name for the gradient, as `.detach()` and `local_grad` give."""
        local, own = local_tensor(grad), self._locals[number]
        if isinstance(local, StandIn):
            return self.expected[number] is not None and local.is_same_as(own)
        local, result = memory_of(local), memory_of(self.members[number].shard)
        is_plain = type(local) is Tensor and local.layout is torch.strided and local.numel() > 0
        return is_plain and not local.is_meta and local.data_ptr() == result.data_ptr()

    def _hidden(self) -> Iterable[int]:
        """The members that show no stand-in, found with no Python for each, since every pass asks."""
        return compress(count(), map(is_, self.expected, repeat(None)))

    def _hide(self, numbers: Iterable[int]) -> None:
        references, expected = self.members.references, self.expected
        with without_subclass_functions():
            for number in numbers:
                parameter = references[number]()
                set_raw_grad(self.members[number].parameter if parameter is None else parameter, None)
                expected[number] = None

    def _let_kept_ones_go(self, numbers: Collection[int]) -> None:
        """In torch, a `.grad` that the script still holds keeps its values. Making new ones is too slow."""
        if not (kept := self._kept_among(numbers)):
            return
        self.mirrors.take_writes(kept, self.decide)
        self._reduction.send_owed()
        for number, fetch in self.reader.copies_of(kept).items():
            cast(StandIn, self._locals[number]).keep(fetch)
            del self._numbers[id(self._locals[number])]
            self.stand_ins[number] = self._new_stand_in(self.members[number])
            self._locals[number] = local_tensor(self.stand_ins[number])
            self._numbers[id(self._locals[number])] = number

    def _kept_among(self, numbers: Collection[int]) -> list[int]:
        counts = self._count_references()
        if counts == self._references:
            return []
        return sorted(set(compress(count(), map(gt, counts, self._references))).intersection(numbers))

    def _count_references(self) -> list[int]:
        counts = list(map(sys.getrefcount, self._locals))
        if self._has_dtensors:
            return [a + b for a, b in zip(counts, map(sys.getrefcount, self.stand_ins), strict=True)]
        return counts

    @torch.inference_mode(False)
    def _new_stand_in(self, member: Member) -> Tensor:
        grad = wrapped_like(member.parameter, StandIn.like(member))
        local = local_tensor(grad)
        assert isinstance(local, StandIn)
        local.bind(self, member.number)
        if declared_layout(member.parameter) is not None:
            attach_layout(grad, member.layout.summed)
        return grad

    def _watch_undecided(self) -> None:
        if not self.contents.in_backward:
            self._asking.watch(self.members[n].parameter for n in self._undecided if self.expected[n] is None)

    def _end_undecided(self) -> None:
        self._asking.release()
        self._undecided = []


def _read(reader: GradReader, number: int) -> Tensor:
    return reader.read([number])[0].clone()
