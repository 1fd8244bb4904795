"""A user's kernel beside its reference, in eager torch and under `torch.compile`."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradkit.tools.bench.harness.memory_limit import Traffic
from gradkit.tools.bench.harness.workload import YOURS, Run
from gradkit.tools.bench.own.contest import RAGGED_LENGTHS, Contest, Entries, compiled
from gradkit.tools.bench.own.kernel import Kernel
from gradkit.tools.bench.own.kernel_check import Call, poisoned, same
from gradkit.tools.bench.own.margins import CopiesWithMargins
from gradkit.tools.bench.workloads.case import COMPILED, Case
from gradkit.tools.errors import CommandError

PEER_TOLERANCE = 0.02  # a peer has to do the same job, not to be as exact
_WIDEST = 4  # bytes in an element of the largest tensor, as the yardstick moves it


class KernelContest(Contest):
    first = YOURS

    def __init__(self, kernel: Kernel, name: str, case: Case, options: Mapping[str, Any]) -> None:
        self.name, self.case = f"{name} on {case.dtype_name}, {case.label}", case
        self._arguments = kernel, name, case, options

    def entries(self) -> Entries:
        return _KernelEntries(*self._arguments)


class _KernelEntries(Entries):
    """A size of several tensors is a call for each. Each contender has its own tensors."""

    def __init__(self, kernel: Kernel, name: str, case: Case, options: Mapping[str, Any]) -> None:
        self._kernel, self._name, self._options = kernel, name, options
        shapes = [*((length,) for length in RAGGED_LENGTHS), *case.shapes]
        calls = [Call(kernel, name, options, (shape, case.dtype, case.device)) for shape in shapes]
        self._ragged, self._timed = calls[: len(RAGGED_LENGTHS)], calls[len(RAGGED_LENGTHS) :]
        self._updated, self._written = _changed_by_reference(self._ragged[-1])
        for call in calls:
            call.poison(self._written)
        self._to_restore: list[tuple[Tensor, Tensor]] = []

    def checked(self, contender: str) -> Run:
        if contender == YOURS:
            self._check_kernel()
            return functools.partial(_call_on_each, self._kernel.run, self._copies(), self._options)
        copies = self._copies()
        call_on_each = compiled(_call_on_each) if contender == COMPILED else _call_on_each
        run = functools.partial(call_on_each, self._kernel.reference, copies, self._options)
        with self._timed[0].naming(contender):
            for call, arguments, returned in zip(self._timed, copies, run(), strict=True):
                call.check(arguments, returned, PEER_TOLERANCE)
        return run

    def restore(self) -> None:
        for argument, original in self._to_restore:
            argument.copy_(original)

    def traffic(self) -> tuple[float, Traffic]:
        nbytes: Counter[str] = Counter()
        for call in self._timed:
            nbytes.update({name: _bytes_of(each) for name, each in call.inputs.items()})
            nbytes.update(call.result_bytes)
        elements = max(nbytes.values()) / _WIDEST
        read, updated, written = [], [], []
        for name, count in nbytes.items():
            if name in self._updated:
                updated.append(count / elements)
            elif name in self._written or name not in self._timed[0].inputs:
                written.append(count / elements)
            else:
                read.append(count / elements)
        traffic = Traffic(read, updated, written)
        if self._kernel.nbytes is None:
            return elements, traffic
        # The yardstick keeps the same mix of reading and writing.
        return self._stated_bytes(self._kernel.nbytes) / traffic.total, traffic

    def _check_kernel(self) -> None:
        for call in (*self._ragged, *self._timed):
            copies = CopiesWithMargins(call.inputs)
            with call.naming(self._name):
                returned = self._kernel.run(*copies.arguments, **self._options)
                copies.check()
                call.check(copies.arguments, returned)

    def _copies(self) -> list[list[Any]]:
        """One contender's arguments for each call."""
        copies = []
        for call in self._timed:
            own = {name: _copy(value) for name, value in call.inputs.items()}
            self._to_restore += [(own[name], call.inputs[name]) for name in self._updated]
            copies.append(list(own.values()))
        return copies

    def _stated_bytes(self, nbytes: Callable[..., int]) -> int:
        total = 0
        for call in self._timed:
            with call.naming(f"{self._name}'s `nbytes`"):
                total += int(nbytes(*call.inputs.values()))
        if total <= 0:
            raise CommandError(f"{self._name}'s `nbytes` gives {total}. Return the bytes that a call moves.")
        return total


def _changed_by_reference(call: Call) -> tuple[list[str], list[str]]:
    """The arguments that are updated, and those that are only written: their values make no difference."""
    outputs = call.exact(call.inputs)
    updated: list[str] = []
    written: list[str] = []
    for name in call.changed(outputs):
        others = call.exact({**call.inputs, name: poisoned(call.inputs[name])})
        is_read = not all(same(others[each], outputs[each]) for each in outputs)
        (updated if is_read else written).append(name)
    return updated, written


def _call_on_each(
    function: Callable[..., Any], arguments: Sequence[Sequence[Any]], options: Mapping[str, Any]
) -> list[Any]:
    return [function(*each, **options) for each in arguments]


def _copy(value: Any) -> Any:
    return copy.deepcopy(value.detach()) if isinstance(value, Tensor) else value  # which keeps the strides


def _bytes_of(value: Any) -> int:
    """An expanded tensor has fewer than its shape says."""
    return min(value.nbytes, value.untyped_storage().nbytes()) if isinstance(value, Tensor) else 0
