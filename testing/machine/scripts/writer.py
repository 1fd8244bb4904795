"""Drawing a script on which DDP keeps its replicas equal, and on which `compose` must agree with it."""

import math
import random
from typing import NamedTuple

import torch

from testing.machine.scripts.player import ALIASES, ASSIGNMENTS, JOINT_READS, READS, WRITES, WRITES_OF_A_TERM
from testing.machine.scripts.set_ups import HALVES, NAMES

LENGTH = 70
MAX_NORMS = {2.0: 5.0, 1.0: 30.0, 3.0: 3.0, math.inf: 1.5}  # by norm type; most clips then fire
ZEROINGS = ("to None", "in place")


class Line(NamedTuple):
    action: str  # a method of `Player`
    arguments: dict
    rank: int | None = None  # if only one runs it

    def __str__(self):
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.action}({arguments})" + ("" if self.rank is None else f" on rank {self.rank} alone")


def script_of(seed, size, set_up):
    writer = Writer(seed, size, set_up)
    # Each seed favours a few habits, so that rare ones also meet each other.
    favoured = writer.random.sample(list(HABITS), 3)
    weights = [weight + 3 * (habit in favoured) for habit, weight in HABITS.items()]
    while len(writer.lines) < LENGTH:
        writer.random.choices(list(HABITS), weights)[0](writer)
    writer.backward("sending")
    writer.step_all()
    return writer.lines


def _spelled(names):
    return "".join(sorted(names))


class Writer:
    """Follows the state of each `.grad`. A habit that the contract does not allow just then adds no line."""

    def __init__(self, seed, size, set_up):
        self.random, self.set_up, self.ranks, self.lines = random.Random(seed), set_up, range(size), []
        self.parts, self.flags = set_up.value("optimizers"), set_up.value("ddp")
        self.held = [set() for _ in self.ranks]  # by rank, the parameters whose `.grad` is not None
        self.waiting = [set() for _ in self.ranks]  # by rank, those used since the last send
        self.reduced = set()  # held through a send or a step, and not dropped since
        self.differing = set()  # may differ between the ranks
        self.assigned = set()  # may be the script's own tensors
        self.spent = set()  # by a composed step, and neither zeroed nor assigned since
        self.flat = set()  # views of the flat tensor
        self.holds_flat = False  # which may be read at any time
        self.last_backward = None
        self.unstepped = set()  # the optimizers that have not stepped since the last send
        self.has_kept = False

    def add(self, action, rank=None, **arguments):
        self.lines.append(Line(action, arguments, rank))

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        return self.random.choice(list(options))

    def some(self, names):
        """At least one, if there is any."""
        names = sorted(names)
        if not names or self.chance(0.5):
            return set(names)
        return set(self.random.sample(names, self.random.randint(1, len(names))))

    def data(self):
        return self.random.randrange(1, 1000)

    @property
    def held_anywhere(self):
        return set.union(*self.held)

    @property
    def writable(self):
        return self.held_anywhere - self.spent

    @property
    def is_settled(self):
        return self.last_backward == "sending" and not self.differing

    @property
    def reads_are_local(self):
        return not self.set_up.zero_stage and self.set_up["overlap"] == "on"

    @property
    def has_bucket_views(self):
        """DDP then replaces `.grad` and reuses its memory, so no script can hold on to it."""
        return "gradient_as_bucket_view" in self.flags

    def lone_writer(self, names):
        """Sometimes a rank, if these gradients are still local."""
        if self.holds_flat and not self.reads_are_local:
            return None
        is_local = not self.reduced or (self.set_up["overlap"] == "on" and not names & self.reduced)
        return self.pick(self.ranks) if is_local and self.chance(0.3) else None

    def lone_reader(self, names):
        if self.reads_are_local:
            return self.pick(self.ranks) if self.chance(0.3) else None
        return self.lone_writer(names)

    def has_fp32_norms(self, names):
        return names <= self.reduced - self.assigned

    def note_dropped(self, names, rank=None):
        for each in self.ranks if rank is None else [rank]:
            self.held[each] -= names
        if names & self.flat:
            self.flat = set()
        self.differing |= names
        for state in (self.reduced, self.differing, self.assigned, self.spent):
            state -= names - self.held_anywhere

    def note_assigned(self, names, rank=None, by_rank=False):
        reduced = self.reduced & names
        self.note_dropped(names, rank)
        self.reduced |= reduced
        for each in self.ranks if rank is None else [rank]:
            self.held[each] |= names
        self.assigned |= names
        if by_rank or rank is not None:
            self.differing |= names

    def forget_spent(self, names):
        if names := self.spent & set(names):
            self.add("forget_spent", names=_spelled(names))
            self.note_dropped(names)

    def backward(self, how=None, even=False, may_hook=True, **options):
        how = how or self.pick(["sending", "sending", "no_sync"])
        sends = how == "sending" or self.set_up.zero_stage == 2
        self.forget_spent(NAMES)
        used = [set(NAMES) for _ in self.ranks]
        if not even and (not sends or "find_unused_parameters" in self.flags) and self.chance(0.7):
            reachable = self.some(NAMES)
            used = [self.some(reachable) for _ in self.ranks]
        if sends:
            for rank in self.ranks:  # DDP raises if a gradient that it waits for has been dropped
                used[rank] |= self.waiting[rank] - self.held[rank]
            # DDP does not reduce what no rank has used, and its replicas would drift apart.
            used[self.pick(self.ranks)] |= self.differing - set.union(*used, *self.waiting)
        # Under ZeRO, a hook that reads what has been reduced is refused.
        can_read = self.reads_are_local or not (self.unstepped or (self.set_up.zero_stage and self.reduced))
        if can_read and may_hook and self.chance(0.3):
            options["hooks"] = True
        self.add("backward", how=how, used=list(map(_spelled, used)), data=self.data(), **options)

        self.last_backward = how
        for rank in self.ranks:
            self.held[rank] |= used[rank]
            self.waiting[rank] |= used[rank]
        self.differing |= set.union(*used)
        if sends:
            self.reduced, self.differing = self.held_anywhere, set()
            self.held, self.waiting = [set(self.reduced) for _ in self.ranks], [set() for _ in self.ranks]
            self.unstepped = set(range(len(self.parts)))

    def microbatches(self):
        """With nothing in between that would make the ranks tell each other what they have used."""
        for _ in range(self.random.randint(2, 4)):
            self.backward(may_hook=False)

    def step(self):
        if not self.is_settled or (not self.unstepped and self.chance(0.6)):
            self.backward("sending")
        self.add_step(self.pick(range(len(self.parts))))

    def add_step(self, optimizer, how="plain"):
        part = self.parts[optimizer]
        self.forget_spent(part.names)
        self.add("step", how=how, optimizer=optimizer)
        self.unstepped.discard(optimizer)
        stepped = self.held_anywhere & set(part.names)
        self.reduced |= stepped
        if part.composed:
            self.spent |= stepped

    def step_all(self, how="plain"):
        for optimizer in self.random.sample(range(len(self.parts)), len(self.parts)):
            self.add_step(optimizer, how)

    def zero_grad(self):
        optimizer = self.pick([None, *range(len(self.parts))])
        names = set(NAMES if optimizer is None else self.parts[optimizer].names)
        how, rank = self.pick(ZEROINGS), self.lone_writer(names)
        self.add("zero_grad", rank, how=how, optimizer=optimizer)
        if how == "to None":
            self.note_dropped(names, rank)
        elif rank is not None:
            self.differing |= names & self.held_anywhere
        self.spent -= names

    def zero_all(self, how):
        for optimizer in self.pick([[None], range(len(self.parts))]):
            self.add("zero_grad", how=how, optimizer=optimizer)
        self.spent = set()
        if how == "to None":
            self.note_dropped(set(NAMES))
            self.holds_flat = False

    def zero_twice_on_one_rank(self):
        """As a rank does that passes over an empty batch."""
        self.zero_all(self.pick(ZEROINGS))
        self.lines.append(self.lines[-1]._replace(rank=self.pick(self.ranks)))

    def read(self):
        names, how = self.some(NAMES), self.pick([*READS, *JOINT_READS])
        options = {"fp32": True} if how.endswith("norm") and self.has_fp32_norms(names) else {}
        action = "read" if how in READS else "read_jointly"
        self.add(action, self.lone_reader(names), how=how, names=_spelled(names), **options)

    def write(self):
        how = self.pick(WRITES)
        names = self.held_anywhere if how == "zero_" else self.writable
        if how == "numpy":
            names = {name for name in names if self.set_up.dtypes[name] is torch.float32}
        if not (names := self.some(names)):
            return
        rank = self.lone_writer(names)
        term = {"data": self.data(), "by_rank": self.chance(0.3)} if how in WRITES_OF_A_TERM else {}
        self.add("write", rank, how=how, names=_spelled(names), **term)
        self.spent -= names
        if rank is not None or term.get("by_rank"):
            self.differing |= names

    def assign(self):
        names, how = self.some(NAMES), self.pick(ASSIGNMENTS)
        rank = self.lone_writer(names)
        term = {"data": self.data(), "by_rank": self.chance(0.3)} if how == "fresh" else {}
        self.add("assign", rank, how=how, names=_spelled(names), **term)
        if how == "None":
            self.note_dropped(names, rank)
        elif how == "fresh":
            self.note_assigned(names, rank, term["by_rank"])
        else:
            names &= self.held_anywhere
            self.assigned |= names
            self.spent -= names
            if names & self.flat:
                self.flat = set()
            if rank is not None:
                self.differing |= names

    def torchs_clip(self):
        if not (names := self.some(set(NAMES) - self.spent)) & self.writable:
            return
        rank, foreach = self.lone_writer(names), self.pick([None, False])
        if self.chance(0.3):
            self.add("clip_value", rank, how="torch", names=_spelled(names), foreach=foreach)
        else:
            self.clip_norm("torch", names, rank, foreach=foreach, fp32=self.has_fp32_norms(names))
        if rank is not None:
            self.differing |= names & self.held_anywhere

    def clip_norm(self, whose, names, rank=None, **options):
        norm_type = self.pick([2.0, *MAX_NORMS])
        options |= {"max_norm": MAX_NORMS[norm_type], "norm_type": norm_type}
        self.add("clip_norm", rank, how=whose, names=_spelled(names), **options)
        if names & self.differing:  # then so does the factor
            self.differing |= names & self.held_anywhere

    def gradkits_function(self):
        if not (self.is_settled and self.unstepped and (names := self.some(self.writable))):
            return
        self.reduced |= self.held_anywhere  # these functions finish the reduction
        how = self.pick(["clip_norm", "clip_value", "grad_norm", "total_norm"])
        if how == "clip_norm":
            self.clip_norm("gradkit", names)
        elif how == "clip_value":
            self.add("clip_value", how="gradkit", names=_spelled(names))
        else:
            self.add("gradkits_norm", how=how, names=_spelled(names), norm_type=self.pick(MAX_NORMS))

    def keep_across_zero_grad(self):
        # Under ZeRO, all ranks must read the same ones.
        names = set.intersection(*self.held) if self.set_up.zero_stage else self.held_anywhere
        if self.has_bucket_views or not names:
            return
        # A backward hides who else has the memory of the first assigned tensor that it adds to.
        names = self.some(names)
        how = self.pick(["itself", "view"] if names & self.assigned else ALIASES)
        self.add("keep", how=how, names=_spelled(names))
        self.zero_all(how := self.pick(ZEROINGS))
        self.backward()
        self.add("read_kept")
        self.has_kept = how == "to None"  # otherwise it is still `.grad`, which a step would spend

    def read_kept(self):
        if self.has_kept:
            self.add("read_kept")

    def stash_and_restore(self):
        names, differing = self.held_anywhere, set(self.differing)
        if not names or any(held != names for held in self.held):
            return
        self.add("stash", how="clone" if self.has_bucket_views else self.pick(["clone", "itself"]))
        self.zero_all("to None")
        self.backward()
        self.read()
        self.add("restore")
        self.note_dropped(set(NAMES))
        self.note_assigned(names)
        self.reduced, self.differing = set(names), differing

    def flatten(self):
        if self.has_bucket_views:
            return
        has_one_dtype = len(set(self.set_up.dtypes.values())) == 1
        names = self.pick([NAMES, *HALVES] if has_one_dtype else HALVES)
        self.add("flatten", names=names)
        self.note_assigned(set(names))
        self.flat, self.holds_flat = set(names), True
        self.backward()
        self.read_flat()

    def read_flat(self):
        if self.flat and not self.flat & self.spent:
            self.add("read_flat")

    def overflow(self):
        """One rank has an inf. The script repairs it, drops it, or leaves it to `SkipNonFinite`."""
        name = self.pick(self.parts[0].names)
        self.backward("sending", even=True, inf=(self.pick(self.ranks), name))
        self.add("read", how="isfinite", names=NAMES)
        if self.set_up.value("stages") and self.chance(0.7):
            self.step_all()
            if self.chance(0.5):
                self.backward()
            else:
                self.zero_all(self.pick(ZEROINGS))
        elif self.chance(0.7):
            self.add("write", how="nan_to_num_", names=NAMES)
        else:
            self.zero_all(self.pick(ZEROINGS))

    def scaled_step(self):
        self.zero_all(self.pick(ZEROINGS))
        if self.chance(0.4):
            self.backward("no_sync", scaled=True)
        inf = (self.pick(self.ranks), self.pick(NAMES)) if self.chance(0.4) else None
        self.backward("sending", even=True, scaled=True, inf=inf)
        if self.chance(0.5):
            for optimizer, part in enumerate(self.parts):
                self.add("unscale", optimizer=optimizer)
                self.clip_norm("torch", set(part.names))
        self.step_all("scaler")
        self.add("update_scale")
        if inf:
            self.zero_all(self.pick(ZEROINGS))


HABITS = {
    Writer.backward: 8,
    Writer.microbatches: 2,
    Writer.step: 7,
    Writer.read: 12,
    Writer.write: 9,
    Writer.assign: 3,
    Writer.torchs_clip: 5,
    Writer.gradkits_function: 5,
    Writer.zero_grad: 3,
    Writer.zero_twice_on_one_rank: 0.5,
    Writer.keep_across_zero_grad: 1,
    Writer.read_kept: 1,
    Writer.stash_and_restore: 0.7,
    Writer.flatten: 0.5,
    Writer.read_flat: 3,
    Writer.overflow: 0.7,
    Writer.scaled_step: 0.7,
}
