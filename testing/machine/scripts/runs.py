"""Running one seed's script twice on real ranks, and comparing what it read."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import torch.distributed as dist

from testing.device import simulated_device
from testing.machine.scripts.player import Player
from testing.machine.scripts.set_ups import SetUp, set_up_of
from testing.machine.scripts.trainers import Composed, Reference
from testing.machine.scripts.writer import script_of
from testing.ranks import RankFailure

# As a share of a tensor's largest value, or of 1 if that is more, since sums cancel. One rounding to bf16 is
# up to 2**-8, and each write may round. Over 900 scripts, `OtherDDP` was off by at most 3e-7 and 0.0097.
TOLERANCES = {"fp32": 1e-5, "bf16": 2**-6}
COMPACT_TOLERANCE = 2**-9  # likewise, for roundings of up to 2**-11


class Mismatch(AssertionError):
    """The candidate gave the script another value than DDP did."""


def run(ranks, size, seed, candidate=Composed, *, simulated=False, script=None, timeout=60, **fixed):
    """`script` replaces the seed's lines, and `fixed` names the values of some axes."""
    set_up = SetUp(set_up_of(seed, size), **fixed)
    script = script or script_of(seed, size, set_up)

    def history(last):
        lines = "".join(f"\n{number}: {line}" for number, line in enumerate(script[: last + 1]))
        return f"Seed {seed} on {size} ranks{', simulated' * simulated}, {set_up}:{lines}"

    with tempfile.TemporaryDirectory() as folder:
        try:
            results = ranks(
                size, play_both, script, set_up, candidate, simulated, Path(folder), timeout=timeout
            )
        except RankFailure as failure:
            reached = [len(path.read_text().split()) for path in Path(folder).iterdir()]
            raise RankFailure(f"{failure}\n{history(min(reached, default=0) - 1)}") from None
    tolerance = max(TOLERANCES[set_up["dtype"]], COMPACT_TOLERANCE * set_up.has_compact_sums)
    if found := min(differences(results, tolerance), default=None):
        line, message = found
        raise Mismatch(f"{message}\n{history(line)}")


def play_both(script, set_up, candidate, simulated, folder):
    expected = play(script, set_up, Reference, folder)
    with set_up.value("sizes")(), simulated_device() if simulated else contextlib.nullcontext():
        return expected, play(script, set_up, candidate, folder)


def play(script, set_up, trainer_class, folder):
    # A file, since a rank that hangs or dies can tell nothing.
    with open(folder / str(dist.get_rank()), "w") as journal:
        trainer = trainer_class(set_up)
        readings = Player(trainer)(script, journal)
    trainer.close()
    return readings


def differences(results, tolerance):
    """Yields the numbers of lines, with what went wrong there."""
    for rank, (expected, got) in enumerate(results):
        for right, ours in zip(expected, got, strict=False):
            if right[:2] != ours[:2] or not is_close(ours.value, right.value, tolerance):
                yield min(right.line, ours.line), f"On rank {rank}, DDP gave\n{right}\nbut we gave\n{ours}"
                break
        else:
            assert len(expected) == len(got), f"Rank {rank} made {len(got)} readings, not {len(expected)}."
        for side, whose in enumerate(["DDP's", "The candidate's"]):
            for first, own in zip(weights_in(results[0][side]), weights_in(results[rank][side]), strict=True):
                if not np.array_equal(first.value, own.value, equal_nan=True):
                    yield own.line, f"{whose} {own.what} differs between ranks 0 and {rank}."


def weights_in(readings):
    return [reading for reading in readings if reading.what.startswith("weight")]


def is_close(got, expected, tolerance):
    if got is None or expected is None:
        return got is expected
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    return got.shape == expected.shape and np.allclose(got, expected, 0, tolerance * scale, equal_nan=True)
