"""Taking each gradient from autograd, and following the pass: which buckets are full, and when it ends."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import declared_layout, streams_of, warn_caller
from gradkit.grad_buffers.grad.grads import Grads
from gradkit.grad_buffers.layout.bucket import Bucket, Slot
from gradkit.grad_buffers.layout.members import Member, Members
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.reduce.phase import Phase, Progress
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.torch_private import (
    NO_BACKWARD,
    accumulating_parameter,
    accumulation_hooks,
    after_outermost_backward,
    after_this_backward,
    backward_id,
    backward_reaches,
    is_between_nodes,
    refuse_join,
)
from gradkit.kernels.internal import check_mode, never_traced, untraced

# On a CPU, a gradient this large is worth a launch of its own, while it is still in the cache.
STILL_IN_CACHE_ELEMENTS = 1 << 19
# How far ahead of its turn a full bucket may be, and still wait for it as autograd made it.
EARLY_BUCKETS = 2
_BEFORE_SCRIPTS = -1  # the key of a hook that runs first, which no handle has

_intakes: "weakref.WeakKeyDictionary[Intake, None]" = weakref.WeakKeyDictionary()  # as they were built


class Intake:
    """Sends or accumulates each bucket as soon as all its members have had a gradient.

    That is a guess, since a parameter in several reentrant checkpoints gets several. A wrong guess costs
    traffic, never correctness: the late gradient is sent afterwards.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        members: Members,
        buckets: Sequence[Bucket],
        progress: Progress,
        reduction: Reduction,
        settings: Settings,
        grads: Grads,
    ) -> None:
        self._slots, self._members, self._buckets, self._progress = slots, members, buckets, progress
        self._reduction, self._settings, self._grads = reduction, settings, grads
        self._numbers = {id(slot.member.parameter): slot.number for slot in slots}
        self.syncing = True  # False under no_sync
        self.is_under_ddp = False  # whose forward says which pass syncs
        self.is_hooked_into_ddp = False  # whose reducer may still be running
        self._meets_other_ddp = False  # one that has only parameters from outside the model
        self._ddp_syncs = self._ddp_reduces = False  # for the next pass
        self._pass_syncs = False
        self._hooked_late: int | None = None  # the member whose hooks, in this pass, run after ours
        self._is_scheduled = False  # whether a pipeline schedule, and not each pass, says when to send
        self._positions = [set(range(len(bucket.members))) for bucket in buckets]
        self._reachable: Sequence[set[int]] | None = None  # by bucket, the running pipeline stage's positions
        self._watched: set[int] = set()  # ids of the running pass and its inner ones
        self._endings = weakref.WeakSet[Callable[[], None]]()  # which autograd drops if the pass raises
        self._trusted: int | None = None  # that of a pass whose plain gradients may take the short way
        self._awaited = [set[int]() for _ in buckets]  # the positions that have had no gradient in this pass
        self._absent = [set[int]() for _ in buckets]  # and those that had none in the last
        self._streams, self._stream = streams_of(members.device), None
        self._are_plain = [False] * len(slots)  # whether a member's gradient may take the short way
        _intakes[self] = None
        self._handles = [s.member.parameter.register_post_accumulate_grad_hook(self._hook(s)) for s in slots]
        for table in members.sparse.values():
            self._handles.append(table.register_post_accumulate_grad_hook(self._weak_hook(Intake._take)))
        parameters = [slot.member.parameter for slot in slots]
        self._hook_tables, self._hook_count = list(map(accumulation_hooks, parameters)), -1
        self._hooked: set[int] = set()  # members that the script has hooks on
        self._follow_hooks()

    def _hook(self, slot: Slot) -> Callable[[Tensor], None]:
        # A hook that held its owner would form a cycle through autograd's C++ side, which is never collected.
        owner, are_plain = weakref.ref(self), self._are_plain
        stand_ins, expected = self._grads.stand_ins, self._grads.expected
        _, number, index, position = slot[:4]
        awaited, held = self._awaited[index], self._buckets[index].held

        def on_gradient(parameter: Tensor) -> None:
            """The short way, for a gradient that only has to wait in its bucket. `_take` does the rest."""
            if (intake := owner()) is None:
                return
            if intake._trusted != backward_id() or not are_plain[number]:
                return intake._take(parameter)
            gradient = parameter.grad
            if type(gradient) is not Tensor or position in held or position not in awaited:
                return intake._take(parameter)
            try:
                parameter.grad = expected[number] = stand_ins[number]
            except RuntimeError:  # the parameter has changed, which the long way explains
                return intake._take(parameter)
            held[position], intake._progress.used[number] = gradient, True
            awaited.remove(position)
            if intake._streams is not None:
                intake._follow_stream()
            if not awaited:
                intake._note_full(index)

        return never_traced(on_gradient)

    def _weak_hook(self, method: "Callable[[Intake, Tensor], None]") -> Callable[[Tensor], None]:
        owner = weakref.ref(self)

        def hook(parameter: Tensor) -> None:
            if (intake := owner()) is not None:
                method(intake, parameter)

        return never_traced(hook)

    def _show_stand_in(self, parameter: Tensor) -> None:
        """A script's hook may keep `.grad`, or start a collective on it, which only a stand-in can follow."""
        number = self._numbers[id(parameter)]
        if backward_id() != NO_BACKWARD and self._enter(number):
            self._take_grad(number)

    def _take(self, parameter: Tensor) -> None:
        number, grads = self._numbers.get(id(parameter)), self._grads
        if backward_id() == NO_BACKWARD:  # FSDP2 calls the hooks itself
            with torch.no_grad():
                return grads.notice_for([] if number is None else [number])
        if not self._enter(number) or number is None:
            return
        if not self._take_grad(number) or number == self._hooked_late:
            return  # if the script's hooks have yet to see it, it leaves at the end of the pass
        member, _, index, position = self._slots[number][:4]
        bucket, awaited = self._buckets[index], self._awaited[index]
        if bucket.contributions.are_measured and not (position in awaited or position in self._absent[index]):
            self._spoil_if_sent(index, member)
        self._absent[index].discard(position)
        if position in awaited:
            awaited.remove(position)
            if not awaited:
                self._note_full(index)
        if self._is_large(member) and self._progress.phase is not Phase.SENDING:
            bucket.accumulate()

    def _note_full(self, index: int) -> None:
        self._send_full_buckets()
        if not self._may_await_its_turn(index):
            self._buckets[index].accumulate()

    def arrives(self, number: int, gradient: Tensor, is_in_place: bool) -> bool:
        """Whether it has taken what a backward adds to a stand-in. With `create_graph`, the hook will."""
        member, _, index = self._slots[number][:3]
        is_autograds = accumulating_parameter() is member.parameter
        if not (is_in_place or (is_autograds and number not in self._hooked)):
            return False
        with torch.set_grad_enabled(not is_in_place):
            if gradient.shape != member.shape or not self._enter(number, has_run_hooks=False):
                return False
        if not is_in_place:
            self._grads.expected[number] = None
            return True
        self._follow_stream()
        self._buckets[index].hold(self._slots[number].position, gradient)
        self._progress.used[number] = True
        is_dense = gradient.layout is torch.strided and gradient.stride() == member.strides
        if not (is_autograds and is_dense) or number in self._hooked:  # its owner may go on to change it
            self._buckets[index].accumulate()
        return True

    def is_ddps_access(self, number: int) -> bool:
        """Whether a copy from or to a stand-in is that of a DDP's reducer, whose buckets are never sent."""
        member, _, index, position = self._slots[number][:4]
        if is_between_nodes():
            return self._ddp_reduces
        is_scripts = number in self._hooked and (not self._watched or position in self._awaited[index])
        if is_scripts or accumulating_parameter() is None:
            return False
        is_own_hook = accumulating_parameter() is member.parameter
        if id(member.parameter) in self._members.outside and (is_own_hook or self._meets_other_ddp):
            self._meets_other_ddp = True
            self.sync_this_backward()
            return True
        if not self.is_hooked_into_ddp and is_own_hook:
            raise StateError(
                f"A DistributedDataParallel that the buffers were not told of also reduces {member.name}. "
                "Give compose() the wrapped model, or a ModuleList of its wrapped parts. Without "
                "compose(), call ddp.register_comm_hook(Fp32AccumState(buffers), fp32_accum_hook) from "
                "gradkit.comm_hooks. Or drop DDP: the buffers reduce on their own."
            )
        return self.is_hooked_into_ddp

    def _spoil_if_sent(self, index: int, member: Member) -> None:
        """The squares of two pieces of one gradient do not add up to those of their sum."""
        if self._progress.phase is Phase.SENDING and index < self._progress.next_bucket:
            self._buckets[index].contributions.spoil()
            warn_caller(
                f"{member.name} got a second gradient after its bucket had left, as under reentrant "
                "checkpoints. So a stage such as NoiseScale cannot measure this step. Pass "
                "use_reentrant=False, or give the buffers overlap=False."
            )

    def _is_large(self, member: Member) -> bool:
        is_cached = member.device.type == "cpu" and not self._settings.shards_accumulator
        return is_cached and member.shape.numel() >= STILL_IN_CACHE_ELEMENTS

    def recover(self, is_zeroing: bool = False) -> None:
        """Ends a pass that an exception has cut short."""
        if self._watched and not (self._endings and backward_id() != NO_BACKWARD):
            self._watched.clear()
            self._trusted, self._stream, self._ddp_reduces = None, None, False
            with torch.inference_mode(False), torch.no_grad():
                self._reduction.end_round()
                self._grads.abort_pass(is_zeroing)
                self._note_pass()

    @contextmanager
    @never_traced
    def no_sync(self) -> Iterator[None]:
        syncing, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = syncing

    def serves(self, parameter: Tensor) -> bool:
        return id(parameter) in self._numbers or id(parameter) in self._members.sparse

    def sync_next_backward(self) -> None:
        self._ddp_syncs = True

    @untraced
    @torch.no_grad()
    def sync_this_backward(self) -> None:
        if backward_id() == NO_BACKWARD:
            refuse_join()
        self._enter(None)
        self._pass_syncs = self._ddp_reduces = True
        if not self._is_scheduled and self._open_round():
            self._send_full_buckets()

    def serve_schedule(self) -> None:
        """From now on, only a `scheduled_pass` communicates."""
        self._is_scheduled = True

    @contextmanager
    def scheduled_pass(self, reachable: Sequence[set[int]], complete: int, early: bool) -> Iterator[None]:
        """Surrounds one backward of a pipeline stage, which may also set `.grad` by hand.

        It can reach the positions `reachable`, and is the last to reach the first `complete` buckets. With
        `early`, those may leave before it is over.
        """
        progress, end = self._progress, len(self._buckets) if self._settings.shards_accumulator else complete
        with torch.no_grad():
            self._grads.notice()
            self._grads.drop_spent()
            syncs = self.syncing or self._settings.shards_accumulator
            if end and syncs:
                self._open_round()
        progress.end_bucket, self._reachable = end if early else 0, reachable
        try:
            yield
        finally:
            progress.end_bucket, self._reachable = 0, None
        self._end_scheduled_pass(end, syncs)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for number in self._hooked:
            del self._hook_tables[number][_BEFORE_SCRIPTS]

    @property
    def _is_reducer_running(self) -> bool:
        return (self.is_hooked_into_ddp and not self.is_under_ddp) or self._meets_other_ddp

    def _take_grad(self, number: int) -> bool:
        """Leaves the stand-in in `.grad`. Returns whether there was a gradient."""
        grads, gradient = self._grads, self._slots[number].member.parameter.grad
        self._follow_stream()
        if gradient is grads.stand_ins[number]:
            grads.absorb_loan(number)
            return True
        if grads.expected[number] is not None:  # a hook has dropped or replaced the sum so far
            grads.drop([number], spares=number)
        if gradient is not None:
            self._hold(number, gradient)
            grads.put_stand_in(number)
        return gradient is not None

    def _hold(self, number: int, gradient: Tensor) -> None:
        member, _, index, position = self._slots[number][:4]
        self._buckets[index].hold(position, member.local_gradient(gradient))
        self._progress.used[number] = True

    @untraced
    @torch.no_grad()
    def _end_scheduled_pass(self, end: int, syncs: bool) -> None:
        progress = self._progress
        self._grads.notice()
        while progress.phase is Phase.SENDING and progress.next_bucket < end:
            self._reduction.send_next()
        self._pass_syncs = syncs and end == len(self._buckets)
        if self._pass_syncs:
            self._reduction.end_round()
        for bucket in self._buckets:
            bucket.accumulate()
        self._note_pass()

    def _enter(self, firing: int | None, has_run_hooks: bool = True) -> bool:
        """Notes a backward pass, or an inner one of it. Returns whether the buffers take its gradients."""
        if backward_id() in self._watched:
            return True
        self.recover()
        for bucket in self._buckets[:1]:
            check_mode(bucket.result)
        keeps_graph = torch.is_grad_enabled()
        with torch.no_grad():
            if keeps_graph and not (self._watched or self._reduction.communicates or self.is_under_ddp):
                # With create_graph and nothing to reduce, `.grad` stays autograd's, with its graph.
                if self._grads.contents.spent:
                    self._grads.notice(firing)
                    self._grads.drop_spent(spares=() if firing is None else (firing,))
                return False
            if not self._watched:
                self._begin(firing, has_run_hooks)
                # With create_graph, gradients need detaching.
                self._trusted = None if keeps_graph else backward_id()
        self._watched.add(backward_id())
        self._endings.add(ending := lambda: self._end())
        after_outermost_backward(ending)
        return True

    def _begin(self, firing: int | None, has_run_hooks: bool) -> None:
        self._hooked_late = firing if firing in self._follow_hooks() and has_run_hooks else None
        self._grads.begin_pass(firing, None if self._is_reducer_running else self._hooked)
        # A parameter that is always unused would hold back its bucket and all later ones. Reentrant
        # checkpoints hide theirs from the engine, so it must also have had no gradient last time.
        for index, positions in enumerate(self._reachable or self._positions):
            bucket, absent, awaited = self._buckets[index], self._absent[index], self._awaited[index]
            if absent:
                absent -= {p for p in absent & positions if backward_reaches(bucket.members[p].parameter)}
            awaited.clear()  # in place, since the hooks have it
            awaited |= positions - absent if absent else positions
        syncs = self.syncing and (self._ddp_syncs or not (self.is_under_ddp or self.is_hooked_into_ddp))
        self._pass_syncs = not self._is_scheduled and (syncs or self._settings.shards_accumulator)
        self._ddp_syncs = False
        if self._pass_syncs:
            self._open_round(may_be_last=syncs)
        elif self._progress.owes and not self._is_scheduled:
            self._grads.decide()
            self._grads.contents.send_owed()

    def _follow_hooks(self) -> list[int]:
        """Puts the script's between two of ours, to see a gradient before it leaves. Returns whose moved."""
        tables, handles = self._hook_tables, self._handles
        are_same = all(
            len(tables[n]) > 2 and next(reversed(tables[n])) == handles[n].id for n in self._hooked
        )
        if are_same and sum(map(len, tables)) == self._hook_count:
            return []
        moved, first = [], self._weak_hook(Intake._show_stand_in)
        self._hooked.clear()
        for slot, table, handle in zip(self._slots, tables, handles, strict=False):
            parameter = slot.member.parameter
            table.pop(_BEFORE_SCRIPTS, None)
            if len(table) > 1 + (declared_layout(parameter) is not None):  # `set_layout` has one too
                self._hooked.add(slot.number)
                moved += [slot.number] if next(reversed(table)) != handle.id else []
                last, others = table.pop(handle.id), dict(table)
                table.clear()
                table.update({_BEFORE_SCRIPTS: first, **others, handle.id: last})
            self._are_plain[slot.number] = not (slot.number in self._hooked or self._is_large(slot.member))
        self._hook_count = sum(map(len, tables))
        return moved

    def _open_round(self, may_be_last: bool = True) -> bool:
        if opens := self._progress.phase is not Phase.SENDING and self._reduction.sends_in_backward:
            self._reduction.begin_round(may_be_last=may_be_last and self.syncing)
        return opens

    def _may_await_its_turn(self, index: int) -> bool:
        """Whether a full bucket stays as autograd made it, rather than pay a pass through the accumulator."""
        # Neighbours often fill out of order, as a layer's weight and bias do.
        is_just_early = 0 < index - self._progress.next_bucket <= EARLY_BUCKETS
        return self._settings.shards_accumulator or (self._progress.phase is Phase.SENDING and is_just_early)

    def _send_full_buckets(self) -> None:
        progress = self._progress
        while self._settings.overlap and progress.phase is Phase.SENDING:
            if progress.next_bucket >= progress.end_bucket or self._awaited[progress.next_bucket]:
                return
            self._reduction.send_next()

    @torch.no_grad()
    def _end(self) -> None:
        if not self._watched:
            return  # each inner pass has asked for this call
        # Passes end in the order of their first gradients, which may differ between the ranks.
        for earlier in takewhile(lambda intake: intake is not self, list(_intakes)):
            if backward_id() in earlier._watched:
                earlier._end()
        self._watched.clear()
        self._trusted = None
        for absent, awaited in zip(self._absent, self._awaited, strict=True):
            absent |= awaited
        have_all_come = self._reachable is None and not any(self._absent)
        self._follow_stream()
        # Autograd orders the next pass after this stream, for which a capture may not wait.
        self._stream = None
        if self._hooked_late is not None:
            self._take_grad(self._hooked_late)
        if not (have_all_come or self._is_reducer_running):
            for number, gradient in self._grads.take_assigned():
                self._hold(number, gradient)
        if not self._is_scheduled:
            self._reduction.end_round()
        self._grads.end_pass()
        if self._reachable is None:  # or the scheduled pass goes on
            for bucket in self._buckets:
                bucket.accumulate()
            self._note_pass()
        if self._ddp_reduces:
            after_this_backward(self._after_ddp)

    def _after_ddp(self) -> None:
        self._ddp_reduces = False
        self._grads.restore()
        with torch.no_grad():
            self._grads.after_pass()

    def _note_pass(self) -> None:
        progress, reduction, grads = self._progress, self._reduction, self._grads
        if self._pass_syncs:
            progress.passes += 1
            reduction.shared.are_due = bool(reduction.shared.buckets)
            if reduction.communicates and not reduction.sends_in_backward:
                progress.owes = True
                reduction.post_usage()
                grads.note_unused()
            elif reduction.communicates:
                progress.owes = any(bucket.has_unsent for bucket in self._buckets)
        # A graph may end here, and must have no loose stream. Or one may follow, which waits for no lane.
        if grads.contents.replays.are_possible:
            reduction.wait()
        grads.contents.after_pass(is_local=not self._pass_syncs)
        if not self._ddp_reduces:
            grads.after_pass()

    def _follow_stream(self) -> None:
        """Autograd makes each gradient on the stream of its forward, and one launch takes several."""
        if self._streams is None:
            return
        stream = self._streams.current()
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for gradient in (held for bucket in self._buckets for held in bucket.held.values()):
                if gradient.layout is torch.strided:
                    self._streams.record_stream(gradient, stream)
        self._stream = stream
