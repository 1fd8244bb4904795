"""A trainer and its oracle side by side, and the comparisons between them."""

import hashlib
import math
import random
import re
from collections import defaultdict

import torch
import torch.distributed as dist

from testing.machine.set_ups import FUSED, MUON
from testing.machine.trainer import Trainer, names_in
from testing.narrow import precise

FP32_ROUNDING = 2e-6  # what a run's updates lose together, as a share of the largest weight
BF16_ROUNDING = 2**-8


class Mismatch(AssertionError):
    """gradkit and the oracle differ."""


class Machine:
    """Every rank draws the same random numbers, so each knows the gradients of all."""

    def __init__(self, seed, set_up, folder, journal, oracle_class, sends_block):
        # On the simulated device a send blocks the host. It then never comes to the `zero()` or
        # `discard()` where a rank that has sent nothing would learn of it. So either all send, or none.
        self.sends_block = sends_block
        self.rank, self.ranks, self.folder = dist.get_rank(), dist.get_world_size(), folder
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.trainer = trainer = Trainer(set_up)
        self.oracle = oracle_class(trainer["clip"].follow, trainer["loss_scale"])
        self.tolerance = max(trainer[axis].tolerance for axis in ("wire", "formats", "sums"))
        self.master_dtype = trainer["formats"].options.get("master_dtype", torch.float32)
        self.slack = defaultdict(float)  # by name, what a narrow master may have added to a weight
        self.journal, self.digest, self.peaks = journal, hashlib.sha256(), defaultdict(float)
        self.watched = True  # whether to read the weights after this action
        self.consolidated = False  # since the last step or load
        self.begin_batch()
        self.add_block()
        trainer.build_buffers(set())
        trainer.build_optimizer()

    def note(self, *details):
        print("   ", *details, file=self.journal, flush=True)

    def begin_batch(self):
        self.finished = False
        self.backwards, self.clipped, self.poisoned, self.uneven = 0, False, False, False

    def add_block(self):
        """Adds weights to the model and the oracle. Returns their groups, for the optimizer."""
        trainer = self.trainer
        trainer.add_block()
        names, parameters, rules = names_in(len(trainer.model) - 1), trainer.parameters, trainer["rules"]
        for name in names:
            parameters[name].data.copy_(torch.randn(parameters[name].shape, generator=self.generator))
        count, first = 1 if trainer.groups else max(2, len(rules)), len(trainer.groups)
        for index in range(count):
            rule = rules[(first + index) % len(rules)]
            vectors = [name for name in names[index::count] if rule is MUON and parameters[name].dim() < 2]
            rest = [name for name in names[index::count] if name not in vectors]
            for members, its_rule in [(rest, rule), *[(vectors, FUSED)] * bool(vectors)]:
                trainer.groups.append((members, its_rule))
                self.oracle.add_group({name: parameters[name].clone() for name in members}, its_rule)
        return trainer.groups[first:]

    def some(self, names, chance=0.5):
        return [name for name in names if self.random.random() < chance]

    def trainable(self):
        """Without the empty weight under a rule that divides by its size."""
        divided = {name for names, rule in self.trainer.groups if rule.needs_matrices for name in names}
        return [
            name
            for name, parameter in self.trainer.parameters.items()
            if parameter.requires_grad and (parameter.numel() or name not in divided)
        ]

    def gradients(self, names_by_rank):
        """Small multiples of 3/16, whose means over up to four ranks are exact in bf16."""
        weights = self.oracle.weights
        return [
            {
                name: torch.randint(-4, 5, weights[name].shape, generator=self.generator) * (3 / 16)
                for name in names
            }
            for names in names_by_rank
        ]

    def allow_bf16_gradients(self):
        """Without buffers, a clip that writes to `.grad` rounds it to the weight's dtype."""
        if not self.trainer.buffers and torch.bfloat16 in self.trainer["dtype"]:
            self.tolerance = max(self.tolerance, 4 * BF16_ROUNDING)

    def allow_third_rounding(self):
        """A wire's tolerance is for an all-reduce, which rounds twice. HSDP has rounded once before it."""
        wire = self.trainer["wire"]
        if wire.wire is torch.int8 and "replicate" in (self.trainer["path"] or {}):
            self.tolerance = max(self.tolerance, wire.tolerance * 3 / 2)

    def allow_last_bit(self, name, share):
        """For a weight beside an old remainder, or one that has been rounded stochastically."""
        if self.master_dtype != torch.float32 and self.trainer.parameters[name].dtype == torch.bfloat16:
            self.slack[name] = self.slack[name] + 2 * share * BF16_ROUNDING * self.oracle.weights[name].abs()

    def compare(self, what, found, expected, allowed):
        """Also records the bits, which must be the same on all ranks."""
        if found.shape != expected.shape:
            raise Mismatch(f"{what} has shape {tuple(found.shape)}, not {tuple(expected.shape)}")
        found = found.detach().double()
        self.digest.update(repr(found.tolist()).encode() if found.numel() < 2 else found.numpy().tobytes())
        error = (found - expected).abs()
        if not (error <= allowed).all():
            at = (error - allowed).flatten().argmax()
            raise Mismatch(
                f"{what} is {found.flatten()[at]:.8g} at element {at}, not {expected.flatten()[at]:.8g}; "
                f"{(~(error <= allowed)).sum()} of {error.numel()} are out of tolerance"
            )

    def compare_norm(self, what, found, expected, unit=1.0):
        """`unit` is the size of a gradient's element: a narrow wire's error does not vanish with the norm."""
        if math.isfinite(expected):
            allowed = self.tolerance * (expected + unit)
            self.compare(what, found, torch.tensor(expected, dtype=torch.float64), allowed)
        elif found.isfinite():
            raise Mismatch(f"{what} is {found}, not {expected}")

    def compare_weight(self, what, found, name):
        expected = self.oracle.weights[name]
        size = expected.abs().max() if expected.numel() else 0
        allowed = self.tolerance * self.oracle.travel + FP32_ROUNDING * (1 + size) + self.slack[name]
        if found.dtype == torch.bfloat16:
            allowed = allowed + BF16_ROUNDING * (expected.abs() + allowed)
        self.compare(what, found, expected, allowed)

    @torch.no_grad()
    def compare_weights(self):
        self.oracle.shown = self.trainer.weights()
        for name, weight in self.oracle.shown.items():
            self.compare_weight(name, weight, name)

    def compare_state(self):
        """Returns the consolidated state dict."""
        saved, self.consolidated = self.trainer.optimizer.consolidate_state_dict(), True
        self.compare_weights()
        for number, name in enumerate(name for names, _ in self.trainer.groups for name in names):
            found, expected = dict(saved["state"].get(number, {})), self.oracle.state_of(name)
            weight, master = self.oracle.shown[name], precise(self.oracle.shown[name], found)
            has_master = bool(expected) or any(key.startswith("master") for key in found)
            found = {key: value for key, value in found.items() if not re.match(r"master|.*\.scales", key)}
            if not weight.numel():
                continue
            if has_master:
                self.compare_weight(f"the master of {name}", master, name)
            if expected.keys() - found.keys():
                raise Mismatch(f"{name} has the state {sorted(found)}, not {sorted(expected)}")
            if self.trainer["formats"].options and "momentum_buffer" in expected and "step" not in expected:
                found.pop("step", None)  # a narrow SGD counts steps for its random bits, and torch's does not
            for key, value in sorted(found.items()):
                # A fused step that is skipped may already have made its zeros.
                wanted = expected.get(key, torch.zeros_like(value)).double()
                allowed = 0 if key == "step" else 2 * self.tolerance * self.peaks[key]
                self.compare(f"{key} of {name}", value, wanted, allowed)
        return saved

    def record_peaks(self):
        """An error in a state lasts while the state shrinks, so its largest size is the yardstick."""
        for name in self.oracle.weights:
            for key, value in self.oracle.state_of(name).items():
                if value.numel():
                    self.peaks[key] = max(self.peaks[key], value.abs().max().item())
