"""Reading whole gradients and their norms, which under ZeRO takes the other ranks' shards.

A read changes nothing that is stored, since one rank may make it alone, and replicas must keep the same bits.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import StateError
from gradkit.grad_buffers.grad.contents import AllNorms, GradContents, Seen
from gradkit.grad_buffers.grad.factors import Factor, is_one, times
from gradkit.grad_buffers.layout.members import Member
from gradkit.grad_buffers.reduce.agreement import Purpose
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.kernels.internal import PreparedPowerSums


class GradReader:
    settle: Callable[[Purpose, object], None]  # brings the ranks in step, and checks that they read the same

    def __init__(self, contents: GradContents) -> None:
        self.contents, self._reduction, self._progress = contents, contents.reduction, contents.progress
        self._compared: tuple[Factor, bool] = 1.0, True
        self._power_sums = PreparedPowerSums()

    def read(self, numbers: Sequence[int]) -> list[Tensor]:
        """Whole, in the buffers' dtype. Each may be the buffers' own memory: `put` it after any write."""
        return list(self.read_each(numbers))

    def read_each(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        """The same, with no copy made before its turn."""
        self.before_reading(numbers)
        self._gather(numbers)
        return (times(*self.contents.whole(number)) for number in numbers)

    def norms(self, numbers: Sequence[int], p: float) -> Tensor:
        """Of each whole gradient, in fp64. They may be the kept ones, and so are only to be read."""
        contents = self.contents
        self.before_reading(numbers)
        norms = self._picked_from_all(numbers, p)
        if norms is not None and (factor := contents.factors.common(numbers)) is not None:
            return norms if is_one(factor) else times(norms, factor).abs()
        factors = [contents.factors.get(number, 1.0) for number in numbers]
        if norms is None:
            norms = self._one_by_one(numbers, p, factors)
        if all(factor is factors[0] for factor in factors):
            return times(norms, factors[0]).abs()
        return torch.stack([norm * factor for norm, factor in zip(norms, factors, strict=True)]).abs()

    def copies_of(self, numbers: Sequence[int]) -> dict[int, Callable[[], Tensor]]:
        """For a script that keeps gradients. Other ranks' shards are fetched only if it ever reads one."""
        copies, kept = {}, _KeptShards(self._reduction, self.settle)
        for number in numbers:
            if self._needs_gather(number):
                copies[number] = kept.add(self.contents, number)
            else:
                copies[number] = times(*self.contents.whole(number)).clone().detach
        return copies

    def before_reading(self, numbers: Sequence[int]) -> None:
        contents = self.contents
        contents.check_not_replayed()
        lacks_sums = self._reduction.shared.are_due and any(contents.members[n].shared_sums for n in numbers)
        if numbers and (self._progress.owes or lacks_sums) and not contents.in_backward:
            self.settle(Purpose.FINISHING, None)
        are_all_reduced = contents.is_alone and not contents.in_backward
        are_all_reduced = are_all_reduced or contents.are_results(numbers)
        reduced = numbers if are_all_reduced else list(filter(contents.is_reduced, numbers))
        if not all(map(contents.spent.__contains__, numbers)):
            contents.seen = max(contents.seen, Seen.REDUCED if reduced else Seen.LOCAL)
        if not contents.is_sharded:
            self.note_look(reduced)

    def note_look(self, reduced: Collection[int]) -> None:
        progress = self._progress
        progress.has_looked |= bool(reduced) and progress.phase is Phase.SENT and not progress.owes

    def is_same_on_all_ranks(self, factor: Factor) -> bool:
        """A factor on shards must be. A clip's may not, once the norm has had a part of this rank's own."""
        has_own_part = self.contents.written or self.contents.added or self.contents.has_local_pass
        if not (isinstance(factor, Tensor) and has_own_part):
            return True
        if self._compared[0] is not factor:
            self.settle(Purpose.READING, "factor")
            self._compared = factor, self._reduction.agreement.are_equal(repr(factor.item()))
        return self._compared[1]

    def _needs_gather(self, number: int) -> bool:
        contents = self.contents
        return contents.is_sharded and contents.shows_reduced(number) and number not in contents.gathered

    def _gather(self, numbers: Sequence[int]) -> None:
        contents = self.contents
        if not contents.is_sharded:
            return
        if contents.is_exposed:
            contents.forget_fetched()
        if missing := list(dict.fromkeys(filter(self._needs_gather, numbers))):
            self.settle(Purpose.READING, missing)
            # A loop over all parameters must not leave all their gradients here.
            kept = contents.written.union(numbers)
            contents.gathered = {n: values for n, values in contents.gathered.items() if n in kept}
            members = contents.members
            started = [self._reduction.gather(members[n], times(*contents.result(n))) for n in missing]
            for number, (whole, gathering) in zip(missing, started, strict=True):
                gathering.wait()
                contents.gathered[number] = whole

    def _picked_from_all(self, numbers: Sequence[int], p: float) -> Tensor | None:
        """Without the factors. Measuring all at once takes next to no Python, and the step needs them too."""
        contents = self.contents
        if contents.is_exposed or contents.members.by_shared_sum or not contents.are_results(numbers):
            return None
        known = contents.all_norms
        if known is None or known.p != p:
            # A loop that writes and measures one after the other must take linear time.
            if contents.norms.get(p) or (len(numbers) == 1 and self._progress.is_altered):
                return None
            used = contents.used_numbers()
            known = contents.all_norms = AllNorms(p, used, self._measured(used, p))
        return known.values if numbers == known.numbers else torch.stack([known.each[n] for n in numbers])

    def _measured(self, numbers: list[int], p: float) -> Tensor:
        """The norms of these results."""
        contents, reduction = self.contents, self._reduction
        if contents.is_sharded:
            self.settle(Purpose.READING, (p, numbers))
        for bucket in reduction.buckets:
            bucket.wait()
            if contents.is_alone and (bucket.held or not bucket.has_all):  # as after a `zero_()`
                bucket.complete(self._progress.used)
        stored = contents.stored()
        sums = self._power_sums(stored if len(numbers) == len(stored) else [stored[n] for n in numbers], p)
        if contents.is_sharded:
            sums = kernels.merge_power_sums(
                reduction.agreement.gather_values(contents.settings.shard_team, sums), p
            )
        return kernels.norm_from_power_sums(sums, p)

    def _one_by_one(self, numbers: Sequence[int], p: float, factors: list[Factor]) -> Tensor:
        """It leaves in `factors` what each norm lacks."""
        contents = self.contents
        known = self._norms_of_shards(list(filter(contents.is_only_shards, numbers)), p)
        if rest := [at for at, number in enumerate(numbers) if number not in known]:
            self._gather([numbers[at] for at in rest])
            groups = []
            for at in rest:
                values, factors[at] = contents.whole(numbers[at])
                groups.append([values])
            norms = kernels.norm_from_power_sums(kernels.power_sums(groups, p), p)
        if known:
            others = iter(norms.unbind() if rest else ())
            norms = torch.stack([known[number] if number in known else next(others) for number in numbers])
        return norms

    def _norms_of_shards(self, numbers: Sequence[int], p: float) -> dict[int, Tensor]:
        """One collective finds them all, since scripts ask for one after the other."""
        contents = self.contents
        known = {} if contents.is_exposed else contents.norms.setdefault(p, {})
        if any(number not in known for number in numbers):
            everyone = filter(contents.is_only_shards, range(len(contents.members)))
            missing = [n for n in (numbers if contents.is_exposed else everyone) if n not in known]
            known.update(zip(missing, self._measured(missing, p).unbind(), strict=True))
            if not contents.is_exposed:
                contents.norms[p] = known  # settling may have joined a round, which forgets them
        return {number: known[number] for number in numbers}


class _KeptShards:
    """Sharded gradients that a script has kept beyond their `zero_grad()`.

    The first read fetches them all, since a backward adds to them in an order of each rank's own.
    """

    def __init__(self, reduction: Reduction, settle: Callable[[Purpose, object], None]) -> None:
        self._reduction, self._settle = reduction, settle
        self._parts: list[tuple[Member, bool, Tensor, Tensor | None]] = []
        self._wholes: dict[int, Tensor] = {}

    def add(self, contents: GradContents, number: int) -> Callable[[], Tensor]:
        """The result may be called once."""
        shard, unsent = times(*contents.result(number)).clone(), contents.unsent(number)
        local = None if unsent is None else unsent * contents.settings.scale
        member, bucket = contents.members[number], contents.bucket(number)
        self._parts.append((member, self._reduction.replicas.have_summed(bucket), shard, local))
        return functools.partial(self._take, member)

    def _take(self, member: Member) -> Tensor:
        if self._parts and self._reduction.progress.phase is Phase.CLOSED:
            raise StateError(
                f"This `.grad` of {member.name} was sharded by buffers that have closed. clone() it "
                "before that."
            )
        if self._parts:
            self._fetch()
        return self._wholes.pop(member.number)

    def _fetch(self) -> None:
        self._settle(Purpose.READING, ("kept", [member.number for member, *_ in self._parts]))
        replicas = self._reduction.replicas
        while self._parts:
            member, is_summed, shard, local = self._parts.pop()
            if not is_summed:
                flat = shard.as_strided((shard.numel(),), (1,))
                replicas.transport.all_reduce(flat, scale=replicas.scale).wait()
            whole, gathering = self._reduction.gather(member, shard)
            gathering.wait()
            self._wholes[member.number] = whole if local is None else whole.add_(local)
