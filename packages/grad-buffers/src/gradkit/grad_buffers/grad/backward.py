"""The autograd hooks: taking each gradient out of `.grad`, and following a pass from its start to its end."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import declared_layout
from gradkit.grad_buffers.grad.grads import Grads
from gradkit.grad_buffers.layout.members import Member
from gradkit.grad_buffers.reduce.intake import Intake
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.torch_private import (
    NO_BACKWARD,
    accumulating_parameter,
    accumulation_hooks,
    after_outermost_backward,
    after_this_backward,
    backward_id,
    is_between_nodes,
    refuse_join,
)
from gradkit.kernels.internal import never_traced, untraced

_BEFORE_SCRIPTS = -1  # the key of a hook that runs first, which no handle has

_all_built: "weakref.WeakKeyDictionary[Backward, None]" = weakref.WeakKeyDictionary()  # in that order


class Backward:
    def __init__(self, reduction: Reduction, grads: Grads) -> None:
        self.reduction, self.grads, self.intake = reduction, grads, Intake(reduction)
        self._members, self._progress = reduction.members, reduction.progress
        self._settings = reduction.settings
        grads.backward = weakref.proxy(self)
        self.syncing = True  # False under no_sync
        self.is_scheduled = False  # whether a pipeline schedule, and not each pass, says when to send
        self.is_under_ddp = False  # whose forward says which pass syncs
        self.ddp_syncs = False  # what that has said of the next pass
        self.is_hooked_into_ddp = False  # whose reducer may still be running
        self._meets_other_ddp = False  # one that has only parameters from outside the model
        self._pass_syncs = self._ddp_reduces = False
        self._watched: set[int] = set()  # ids of the running pass and its inner ones
        self._endings = weakref.WeakSet[Callable[[], None]]()  # which autograd drops if the pass raises
        self._trusted: int | None = None  # that of a pass whose plain gradients may take the short way
        self._are_plain = [False] * len(self._members)  # whether a member's gradient may take the short way
        self._hooked: set[int] = set()  # members that the script has hooks on
        self._hooked_late: int | None = None  # the one whose hooks, in this pass, run after ours
        _all_built[self] = None
        self._handles = [m.parameter.register_post_accumulate_grad_hook(self._hook(m)) for m in self._members]
        for table in self._members.sparse.values():
            self._handles.append(table.register_post_accumulate_grad_hook(self._weak_hook(Backward._take)))
        self._hook_tables, self._hook_count = list(map(accumulation_hooks, self._members.parameters)), -1
        self._follow_hooks()

    @contextmanager
    @never_traced
    def no_sync(self) -> Iterator[None]:
        syncing, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = syncing

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for number in self._hooked:
            del self._hook_tables[number][_BEFORE_SCRIPTS]

    # One gradient

    def _hook(self, member: Member) -> Callable[[Tensor], None]:
        # A hook that held its owner would form a cycle through autograd's C++ side, which is never collected.
        owner, are_plain = weakref.ref(self), self._are_plain
        stand_ins, expected = self.grads.stand_ins, self.grads.expected
        number, index, position = member.number, member.bucket, member.position
        awaited, held = self.intake.awaited[index], self.reduction.buckets[index].held
        is_large = self.intake.is_large(member)

        def on_gradient(parameter: Tensor) -> None:
            """The short way, for a gradient that only has to wait in its bucket. `_take` does the rest."""
            if (backward := owner()) is None:
                return
            if backward._trusted != backward_id() or not are_plain[number]:
                return backward._take(parameter)
            gradient = parameter.grad
            if type(gradient) is not Tensor or position in held or position not in awaited:
                return backward._take(parameter)
            try:
                parameter.grad = expected[number] = stand_ins[number]
            except RuntimeError:  # the parameter has changed, which the long way explains
                return backward._take(parameter)
            held[position], backward._progress.used[number] = gradient, True
            awaited.remove(position)
            if backward.intake.streams is not None:
                backward.intake.follow_stream()
            if is_large:
                backward.intake.take_at_once(member)
            if not awaited:
                backward.intake.note_full(index)

        return never_traced(on_gradient)

    def _take(self, parameter: Tensor) -> None:
        member = self._members.by_id.get(id(parameter))  # a sparse table is none
        if backward_id() == NO_BACKWARD:  # FSDP2 calls the hooks itself
            with torch.no_grad():
                self.grads.notice_for([] if member is None else [member.number])
        elif member is None:
            self._enter(None)
            with torch.no_grad():
                self.reduction.sparse.after_gradient(parameter)
        # If the script's hooks have yet to see it, it leaves at the end of the pass.
        elif self._enter(member.number) and self._take_grad(member) and member.number != self._hooked_late:
            self.intake.note_arrival(member)

    def _take_grad(self, member: Member) -> bool:
        """Leaves the stand-in in `.grad`. Returns whether there was a gradient."""
        grads, number, gradient = self.grads, member.number, member.parameter.grad
        self.intake.follow_stream()
        if gradient is grads.stand_ins[number]:
            if number in grads.mirrors:
                grads.mirrors.take_writes([number], grads.decide)
            return True
        if grads.expected[number] is not None:  # a hook has dropped or replaced the sum so far
            grads.drop([number], spares=number)
        if gradient is not None:
            self.intake.hold(member, member.local_gradient(gradient), number != self._hooked_late)
            grads.put_stand_in(number)
        return gradient is not None

    def arrives(self, number: int, gradient: Tensor, is_in_place: bool) -> bool:
        """Whether it has taken what a backward adds to a stand-in. With `create_graph`, the hook will."""
        member = self._members[number]
        is_autograds = accumulating_parameter() is member.parameter
        if not (is_in_place or (is_autograds and number not in self._hooked)):
            return False
        with torch.set_grad_enabled(not is_in_place):
            if gradient.shape != member.shape or not self._enter(number, has_run_hooks=False):
                return False
        if not is_in_place:
            self.grads.expected[number] = None
            return True
        self.intake.follow_stream()
        self.intake.hold(member, gradient)
        is_dense = gradient.layout is torch.strided and gradient.stride() == member.strides
        if not (is_autograds and is_dense) or number in self._hooked:  # its owner may go on to change it
            self.reduction.buckets[member.bucket].accumulate()
        return True

    # One pass

    def _enter(self, firing: int | None, has_run_hooks: bool = True) -> bool:
        """Notes a backward pass, or an inner one of it. Returns whether the buffers take its gradients."""
        if backward_id() in self._watched:
            return True
        self.recover()
        self.reduction.check_mode()
        keeps_graph = torch.is_grad_enabled()
        with torch.no_grad():
            if keeps_graph and not (self._watched or self._settings.communicates or self.is_under_ddp):
                # With create_graph and nothing to reduce, `.grad` stays autograd's, with its graph.
                if self._progress.spent:
                    self.grads.notice(firing)
                    self.grads.drop_spent(spares=() if firing is None else (firing,))
                return False
            if not self._watched:
                self._begin(firing, has_run_hooks)
                # With create_graph, gradients need detaching.
                self._trusted = None if keeps_graph else backward_id()
        self._watched.add(backward_id())
        ending = functools.partial(self._end)  # an object that only autograd keeps alive
        self._endings.add(ending)
        after_outermost_backward(ending)
        return True

    def _begin(self, firing: int | None, has_run_hooks: bool) -> None:
        self._hooked_late = firing if firing in self._follow_hooks() and has_run_hooks else None
        self.grads.begin_pass(firing, None if self._is_reducer_running else self._hooked)
        self.intake.begin_pass()
        syncs = self.syncing and (self.ddp_syncs or not (self.is_under_ddp or self.is_hooked_into_ddp))
        self._pass_syncs = not self.is_scheduled and (syncs or self._settings.shards_accumulator)
        self.ddp_syncs = False
        if self._pass_syncs:
            self.open_round(may_be_last=syncs)
        elif self._progress.owes and not self.is_scheduled:
            self.grads.decide()
            self.reduction.send_owed()

    def open_round(self, may_be_last: bool = True) -> bool:
        if opens := self._progress.phase is not Phase.SENDING and self._settings.sends_in_backward:
            self.reduction.begin_round(may_be_last=may_be_last and self.syncing)
        return opens

    @torch.no_grad()
    def _end(self) -> None:
        if not self._watched:
            return  # each inner pass has asked for this call
        # Passes end in the order of their first gradients, which may differ between the ranks.
        for earlier in takewhile(lambda backward: backward is not self, list(_all_built)):
            if backward_id() in earlier._watched:
                earlier._end()
        self._watched.clear()
        self._trusted = None
        have_all_come = self.intake.end_pass()
        if self._hooked_late is not None:
            self._take_grad(self._members[self._hooked_late])
        if not (have_all_come or self._is_reducer_running):
            for number, gradient in self.grads.take_assigned():
                self.intake.hold(self._members[number], self._members[number].local_gradient(gradient))
        if not self.is_scheduled:
            self.reduction.end_round()
        self.grads.contents.in_backward = False
        self.grads.show()
        if self.intake.reachable is None:  # or the scheduled pass goes on
            for bucket in self.reduction.buckets:
                bucket.accumulate()
            self.note_pass(self._pass_syncs)
        if self._ddp_reduces:
            after_this_backward(self._after_ddp)

    def recover(self, is_zeroing: bool = False) -> None:
        """Ends a pass that an exception has cut short."""
        if self._watched and not (self._endings and backward_id() != NO_BACKWARD):
            self._watched.clear()
            self._trusted, self.intake.last_stream, self._ddp_reduces = None, None, False
            with torch.inference_mode(False), torch.no_grad():
                self.reduction.end_round()
                self.grads.abort_pass(is_zeroing)
                self.note_pass(self._pass_syncs)

    def note_pass(self, syncs: bool) -> None:
        """After its last gradient, and its round if it has one."""
        progress, reduction, contents = self._progress, self.reduction, self.grads.contents
        if syncs:
            progress.passes += 1
            reduction.shared.are_due = bool(reduction.shared.buckets)
            if self._settings.sends_in_backward:
                progress.owes = any(bucket.has_unsent for bucket in reduction.buckets)
            elif self._settings.communicates:
                progress.owes = True
                reduction.post_usage()
                self.grads.note_unused()
        # A graph may end here, and must have no loose stream. Or one may follow, which waits for no lane.
        if reduction.capture.may_replay:
            reduction.wait()
        contents.has_local_pass = not syncs or (contents.has_local_pass and not progress.owes)
        if not self._ddp_reduces:
            self.grads.after_pass()

    # The script's own hooks

    def _follow_hooks(self) -> list[int]:
        """Puts the script's between two of ours, to see a gradient before it leaves. Returns whose moved."""
        tables, handles = self._hook_tables, self._handles
        are_last = (len(tables[n]) > 2 and next(reversed(tables[n])) == handles[n].id for n in self._hooked)
        if all(are_last) and sum(map(len, tables)) == self._hook_count:
            return []
        moved, first = [], self._weak_hook(Backward._show_stand_in)
        self._hooked.clear()
        for member, table, handle in zip(self._members, tables, handles, strict=False):
            table.pop(_BEFORE_SCRIPTS, None)
            if len(table) > 1 + (declared_layout(member.parameter) is not None):  # `set_layout` has one too
                self._hooked.add(member.number)
                if next(reversed(table)) != handle.id:
                    moved.append(member.number)
                last, others = table.pop(handle.id), dict(table)
                table.clear()
                table.update({_BEFORE_SCRIPTS: first, **others, handle.id: last})
            self._are_plain[member.number] = member.number not in self._hooked
        self._hook_count = sum(map(len, tables))
        return moved

    def _show_stand_in(self, parameter: Tensor) -> None:
        """A script's hook may keep `.grad`, or start a collective on it, which only a stand-in can follow."""
        member = self._members.by_id[id(parameter)]
        if backward_id() != NO_BACKWARD and self._enter(member.number):
            self._take_grad(member)

    def _weak_hook(self, method: "Callable[[Backward, Tensor], None]") -> Callable[[Tensor], None]:
        owner = weakref.ref(self)

        def hook(parameter: Tensor) -> None:
            if (backward := owner()) is not None:
                method(backward, parameter)

        return never_traced(hook)

    # A DDP whose reducer still runs

    @untraced
    @torch.no_grad()
    def sync_this_backward(self) -> None:
        if backward_id() == NO_BACKWARD:
            refuse_join()
        self._enter(None)
        self._pass_syncs = self._ddp_reduces = True
        if not self.is_scheduled and self.open_round():
            self.intake.send_full_buckets()

    def is_ddps_access(self, number: int) -> bool:
        """Whether a copy from or to a stand-in is that of a DDP's reducer, whose buckets are never sent."""
        if is_between_nodes():
            return self._ddp_reduces
        member = self._members[number]
        is_awaited = not self._watched or member.position in self.intake.awaited[member.bucket]
        if (number in self._hooked and is_awaited) or accumulating_parameter() is None:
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

    @property
    def _is_reducer_running(self) -> bool:
        return (self.is_hooked_into_ddp and not self.is_under_ddp) or self._meets_other_ddp

    @torch.no_grad()
    def _after_ddp(self) -> None:
        self._ddp_reduces = False
        self.grads.restore()
        self.grads.after_pass()
