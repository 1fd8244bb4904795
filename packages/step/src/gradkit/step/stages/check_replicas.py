"""Checking that the ranks which should hold the same weights still do."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core import ArgumentError, ReplicaMismatchError
from gradkit.kernels.internal import refuse_capture
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing
from gradkit.step.wording import first_few, ranks_in_words

_LANES = 1021  # a prime, so that the rows of a matrix do not share their lanes
_MOST_COMPARED = 8  # labels, and versions of each, which is more than the error shows


@asks_before_writing
class CheckReplicas:
    """In the first step and then every `every`, compares checksums of the weights between their replicas.

    One flipped bit raises `ReplicaMismatchError` on all ranks, before the update, with the parameter and the
    rank. A step that checks reads each weight once, and the host waits for the result.
    """

    def __init__(self, every: int = 100) -> None:
        if not (isinstance(every, int) and every >= 1):
            raise ArgumentError(f"every must be a whole number, 1 or more, not {every!r}.")
        self._every, self._steps = every, 0

    def __call__(self, grads: Gradients) -> None:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        refuse_capture("A replay would not run CheckReplicas. Leave it out.")
        if self._steps % self._every:
            return
        replicas = grads.replicas()
        sums = {label: _checksums([weight for _, weight in own]) for label, own in replicas.items()}
        # Only a digest for each label travels, unless some differ.
        digests = _compare(
            grads, [(k, "", hashlib.sha256(repr(v).encode()).hexdigest()) for k, v in sums.items()]
        )
        if all(sum(map(len, holders.values())) == 1 for holders in digests.values()):
            raise ArgumentError(
                "CheckReplicas finds no two ranks with the same weights. Under DDP without buffers, give "
                "the optimizer mesh=. If every weight is sharded, as under plain FSDP2, leave the stage out."
            )
        mismatches: list[str] = []
        for label in [label for label, holders in digests.items() if len(holders) > 1][:_MOST_COMPARED]:
            # One rank speaks for all that have its digest, or the rows would be ranks times tensors.
            versions = sorted(digests[label].values(), key=len, reverse=True)[:_MOST_COMPARED]
            alike = {holders[0][0]: [rank for rank, _ in holders] for holders in versions}
            own = replicas[label] if dist.get_rank() in alike else []
            rows = [(f"{at}, {list(w.shape)}", name, sums[label][at]) for at, (name, w) in enumerate(own)]
            mismatches += _mismatches(_compare(grads, rows, alike))
        if mismatches:
            listed = first_few(list(dict.fromkeys(mismatches)), "; ")
            raise ReplicaMismatchError(
                f"Replicas no longer have the same weights: {listed}. Go back to a checkpoint, and look for "
                "code that changes weights on some ranks only, or a faulty device."
            )

    def after_step(self, skipped: Tensor) -> None:
        """Counts the step."""
        self._steps += 1


Holders = Mapping[Any, Sequence[tuple[int, str]]]  # by value: the ranks that have it, and their names for it


def _compare(
    grads: Gradients, rows: Sequence[tuple[str, str, object]], alike: Mapping[int, list[int]] | None = None
) -> Mapping[str, Holders]:
    """From each rank's `(key, name, value)`, who has which value for each key. `alike` ranks have it too."""
    found: dict[str, dict[Any, list[tuple[int, str]]]] = defaultdict(lambda: defaultdict(list))
    for rank, theirs in sorted(map(json.loads, grads.all_names([json.dumps([dist.get_rank(), rows])]))):
        for key, name, value in theirs:
            found[key][value] += [(each, name) for each in (alike[rank] if alike else [rank])]
    return found


def _mismatches(found: Mapping[str, Holders]) -> Iterator[str]:
    for holders in found.values():
        most, *others = sorted(holders.values(), key=len, reverse=True)
        if odd := sorted(holder for group in others for holder in group):
            theirs, ours = (ranks_in_words([rank for rank, _ in group]) for group in (odd, sorted(most)))
            undecided = " (too few replicas to tell which is right)" if len(most) == len(others[0]) else ""
            yield f"{odd[0][1]!r} on {theirs} differs from {ours}{undecided}"


def _checksums(weights: Sequence[Tensor]) -> list[int]:
    """Sums of integers are exact in any order. A flipped bit changes one lane, whose multiplier is odd."""
    sums = []
    for weight in weights:
        flat = weight.resolve_conj().reshape(-1).contiguous()
        word = torch.int16 if flat.element_size() > 1 else torch.int8
        words = flat.view(word) if len(flat) else flat.short()
        whole = len(words) - len(words) % _LANES
        lanes = words[:whole].view(-1, _LANES).sum(0, dtype=words.dtype)  # it wraps, and needs no wider copy
        lanes[: len(words) - whole] += words[whole:]
        multipliers = torch.arange(1, 2 * _LANES, 2, device=lanes.device).pow_(5)
        sums.append((lanes * multipliers).sum().to(weights[0].device))
    checksums: list[int] = torch.stack(sums).tolist()
    return checksums
