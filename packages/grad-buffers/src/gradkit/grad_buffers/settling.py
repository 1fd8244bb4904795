"""Settling: bringing the ranks in step after their backward passes, and completing the reduction."""

import weakref
from itertools import compress, count
from typing import NoReturn

import torch
from torch import Tensor

from gradkit.core import OutOfStepError, StateError
from gradkit.core.internal import profiled
from gradkit.grad_buffers.grad.attachment import MainGrads
from gradkit.grad_buffers.grad.contents import AllNorms
from gradkit.grad_buffers.grad.grads import Grads
from gradkit.grad_buffers.interop.ddp import BeforeForward
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.weak import weakly
from gradkit.grad_buffers.reduce.agreement import READ_ON_ALL_RANKS, Purpose, Settled
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.weights.module_buffers import ModuleBuffers


class Settling:
    def __init__(
        self, grads: Grads, main_grads: MainGrads, module_buffers: ModuleBuffers, hook: BeforeForward
    ) -> None:
        self._grads, self._contents, self._main_grads = grads, grads.contents, main_grads
        self._module_buffers, self._before_forward = module_buffers, hook
        self._reduction, self._progress = grads.contents.reduction, grads.contents.progress
        self._reduction.listener, grads.reader.settle = weakref.proxy(self), weakly(self.settle)
        self.others_are_stepping = False  # they met this rank's `finish()` from inside their step
        self.are_unaltered = False  # as in `Settled`, at the last meeting
        self.known_norm: Tensor | None = None  # of all gradients, if every rank had it then
        self._has_news = self._had_backward = False  # since the last `finish()`, whatever was read between

    def before_round(self) -> None:
        self._before_forward.remove_if_needless()
        self._module_buffers.catch_up()
        if self._progress.spent:
            self._grads.drop_spent()
        self._reduction.shared.reopen()
        self._contents.forget_fetched()

    def before_send(self, bucket: Bucket) -> None:
        self._contents.before_send(bucket)

    def after_round(self) -> None:
        self._contents.forget_local()
        if self._reduction.settings.sends_in_backward:
            self._grads.note_unused()

    def settle(self, purpose: Purpose, read: object = None) -> None:
        """Brings the ranks in step, and for a purpose that finishes, completes the reduction."""
        progress, reduction = self._progress, self._reduction
        self.are_unaltered, self.known_norm = False, None
        was_finished = progress.phase is Phase.FINISHED
        self._had_backward |= progress.passes > 0
        lost = self._main_grads.lost_writes() if purpose.finishes else []
        if purpose.finishes:
            progress.note_edit("main_grad", lost)
            reduction.capture.follow()
            reduction.members.check_unchanged()
            self._module_buffers.catch_up()
            self._before_forward.remove_if_needless()
            if any(progress.reduced):  # the ranks can compare what they wrote only once it has left
                reduction.send_owed()
        else:
            self._grads.decide()
        norms = self._norms_for_step() if purpose is Purpose.STEPPING else None
        try:
            with profiled("reduce"):
                shapes = self._module_buffers.shapes()
                settled = reduction.settle(purpose, (read, shapes))
                if lost:
                    self._refuse_lost_write(lost[0])
                if settled.facts_differ:
                    self._refuse_difference(purpose, read, shapes)
                self.are_unaltered = settled.are_unaltered
                if (
                    norms is not None
                    and settled.have_norms
                    and norms.numbers == list(compress(count(), settled.used))
                ):
                    self.known_norm = torch.linalg.vector_norm(norms.values)
                self._grads.learn(settled.used, are_reduced=True)
                if purpose.finishes:
                    return self._complete(settled, purpose)
                self._has_news |= reduction.complete([])
                # What is being discarded must not cost the others their residuals.
                if purpose in (Purpose.READING, Purpose.SAVING):
                    reduction.clear_residuals_of_overflow()
        except OutOfStepError:
            self.restart()
            raise
        if was_finished:
            progress.phase = Phase.FINISHED

    def restart(self) -> None:
        """Once the ranks are in step, forgets all gradients and all that was done to them."""
        if self._progress.phase is Phase.SENT:
            self._reduction.clear_residuals_if(True)  # or discarded gradients would feed the next step
        self._grads.drop_all()
        self._reduction.sparse.drop_all()
        self._progress.note_settled()
        self._module_buffers.after_settling(has_news=False, had_backward=False)
        self.others_are_stepping = self._has_news = self._had_backward = False

    def _norms_for_step(self) -> AllNorms | None:
        """Those that the script has taken, as for its clip. It notes what to tell the other ranks."""
        contents, progress = self._contents, self._progress
        if contents.factors and contents.factors.common(contents.used_numbers()) is None:
            progress.is_altered = True  # since those are about to be applied
        norms = contents.all_norms
        can_overflow = self._reduction.settings.dtype is torch.float64
        progress.has_norms = norms is not None and norms.p == 2 and not (can_overflow or progress.is_altered)
        return norms

    def _complete(self, settled: Settled, purpose: Purpose) -> None:
        progress, reduction, contents = self._progress, self._reduction, self._contents
        progress.used, progress.owes = settled.used, False
        if reduction.settings.communicates and any(settled.late):
            reduction.shared.reopen()
        has_news, had_backward = reduction.complete(settled.late) or self._has_news, self._had_backward
        self._has_news = self._had_backward = False
        if settled.late_tables:
            reduction.sparse.average()
        contents.fill_holes()
        reduction.clear_residuals_of_overflow()
        for bucket in reduction.shared.buckets:
            contents.apply_factors(bucket.plan.members)
        has_gradients = contents.has_pending()
        reduction.shared.complete(progress.used, has_gradients, reduction.agreement)
        progress.reduced = list(progress.used)
        reduction.pool.trim()
        self._module_buffers.after_settling(has_news, had_backward)
        contents.after_finishing(has_news)
        self._grads.show()
        if has_news:
            reduction.norms.measure_results()
        # After a look at empty buffers, the next `finish()` must meet a rank that has had gradients since.
        is_empty = not (has_gradients or reduction.shared.others_have_gradients)
        progress.phase = Phase.ACCUMULATING if is_empty else Phase.FINISHED
        if is_empty and purpose is Purpose.FINISHING:
            reduction.capture.is_on = None
        self.others_are_stepping = settled.stepping and purpose is not Purpose.STEPPING

    def _refuse_difference(self, purpose: Purpose, read: object, shapes: object) -> NoReturn:
        agreement = self._reduction.agreement
        self._reduction.wait()
        if not agreement.are_equal(shapes):
            self.restart()
            self._module_buffers.refuse_shapes()
        if purpose is Purpose.READING and not agreement.are_equal(read):
            raise OutOfStepError(
                f"The ranks read different `.grad`s, so all have discarded the step. {READ_ON_ALL_RANKS}"
            )
        raise OutOfStepError(
            "Only some ranks dropped, assigned or changed a gradient that they had already reduced together, "
            "so all have discarded the step. Do the same to `.grad` on every rank. To drop a batch on which "
            "one rank has failed, call buffers.zero() on all of them: zero_grad() concerns only its own."
        )

    def _refuse_lost_write(self, number: int) -> NoReturn:
        self._reduction.wait()
        self.restart()
        raise StateError(
            f"A `main_grad`, such as that of {self._reduction.members[number].name}, was written while it "
            "stood for no gradient, so the step is discarded. It does only from finish() until the next "
            "backward, and only if the parameter was used. Assign `.grad` or call buffers.add(), and turn "
            "off a layer's own accumulation into `main_grad`."
        )
