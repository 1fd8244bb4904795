"""The advice in words: the set-ups that fit, or why none does."""

import textwrap
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from gradkit.tools.choices import MasterName, MomentName
from gradkit.tools.plan.advice import Choice, Limits, choices, few_of, fitting
from gradkit.tools.plan.cost import STORED
from gradkit.tools.plan.job import FSDP2, WEIGHT_BYTES, Job
from gradkit.tools.plan.lines import code_for, imports_for
from gradkit.tools.plan.report import unit_of

WIDTH = 110

_PARTS = {"optimizer": "optimizer state", "communicators": "NCCL", "temporary": "temporaries"}
_LOSSES: dict[tuple[str, Any], str] = {
    ("path", FSDP2): "bf16 sums",
    ("compact_sums", True): "two-byte sums",
    ("master_dtype", MasterName.int8): "24-bit masters",
    ("master_dtype", MasterName.none): "no masters",
    ("moment_dtype", MomentName.bf16): "bf16 moments",
    ("moment_dtype", MomentName.int8): "8-bit moments",
}


class Answer:
    def __init__(self, job: Job, fixed: Mapping[str, Any], limits: Limits) -> None:
        self._job, self._fixed, self._limits = job, fixed, limits
        self._all = choices(job, fixed)
        self._fits = fitting(job, self._all, limits)
        self.shown = few_of(self._fits, limits.device)

    def __str__(self) -> str:
        if self.shown:
            return "\n\n".join(self._set_ups())
        return f"{wrapped(self._why_none_fits())}\n\n{wrapped(' '.join(self._ways_out()))}"

    def _set_ups(self) -> Iterator[str]:
        job, (device, activations, _) = self._job, self._limits
        traffic = "more traffic, " * (job.data_parallel.ranks > 1)
        yield wrapped(
            f"These fit in {self._size(device)} and leave at least {self._size(activations)} free "
            f"(--activations). The least costly is first, where costs rise from two-byte sums to {traffic}"
            "narrow moments and state in host memory."
        )
        codes = [code_for(job, set_up) for set_up, _ in self.shown]
        for number, (choice, code) in enumerate(zip(self.shown, codes, strict=True), 1):
            lines = [self._memory_of(choice), self._costs_of(choice)]
            text = "\n".join([*(wrapped(line, WIDTH - 3) for line in lines), *code])
            yield f"{number}. {textwrap.indent(text, '   ').lstrip()}"
        yield "\n".join(["Imports:", *(f"   {line}" for line in imports_for(map("\n".join, codes)))])
        if notes := " ".join(self._notes()):
            yield wrapped(notes)

    def _memory_of(self, choice: Choice) -> str:
        cost, ranks = choice.cost, self._job.ranks_per_host
        text = f"Takes {self._size(cost.total)} and leaves {self._size(self._limits.device - cost.total)}."
        if cost.set_up > cost.total:
            text += f" Setting up takes {self._size(cost.set_up)}."
        if not cost.host:
            return text
        return f"{text} Pins {self._size(cost.host * ranks)} of host memory{' a node' * (ranks > 1)}."

    def _costs_of(self, choice: Choice) -> str:
        set_up, cost = choice
        costs = [words for (name, value), words in _LOSSES.items() if getattr(set_up, name) == value]
        if sent := cost.sent_inside_hosts + cost.sent_between_hosts:
            costs.append(f"{self._size(sent)} sent a step")
        if cost.sent_between_hosts:
            costs.append(f"{self._size(cost.sent_between_hosts)} of that between nodes")
        if cost.pcie_each_way:
            costs.append(f"{self._size(cost.pcie_each_way)} over PCIe each way a step")
        return f"Costs: {', '.join(costs) or 'nothing'}."

    def _notes(self) -> Iterator[str]:
        job, paths = self._job, {set_up.path for set_up, _ in self.shown}
        if job.microbatches > 1 and job.data_parallel.ranks > 1 and paths - {FSDP2, "zero2"}:
            but = ", but not under FSDP2" * (FSDP2 in paths)
            yield f"Run all but a step's last microbatch inside optimizer.no_sync(){but}."
        if job.data_parallel.ranks > 1 and paths - {FSDP2}:
            buckets = self._size(WEIGHT_BYTES * sum(p.numel for p in job.trained))
            yield f"Leave DDP out: compose does its work, and its buckets would add {buckets} to set-up."
        if paths & {"zero1", "zero2"}:
            yield (
                "With zero_stage, call optimizer.consolidate_state_dict(to=0) on every rank before one saves "
                "the optimizer, or torch.save fails and leaves its file empty."
            )
        if FSDP2 in paths:
            yield "`layers` are the blocks, and the embedding and the head unless those are tied."
            yield "Make the optimizer after fully_shard. Build a model that is too large on the meta device."
        if job.expert_ranks > 1:
            yield "The lines are for dense layers. Experts need buffers of their own, with the same options."
        device, least = self._limits.device, min(cost.total for _, cost in self._fits)
        if least <= min(cost.total for _, cost in self.shown) - device / 10:
            yield f"Costlier set-ups leave up to {self._size(device - least)}. Raise --activations for those."

    def _why_none_fits(self) -> str:
        job, limits = self._job, self._limits
        if on_device := fitting(job, self._all, limits._replace(host=None)):
            host = min(cost.host for _, cost in on_device) * job.ranks_per_host
            which = "set-ups" if "master_dtype" in self._fixed else "set-ups with a master"
            return f"Nothing fits: {which} that fit the device pin at least {self._size(host)} on a node."
        cost = min((cost for _, cost in self._all), key=lambda cost: cost.needs(limits.activations))
        parts = sorted(((getattr(cost, name), name) for name in (*STORED, "temporary")), reverse=True)
        listed = ", ".join(f"{_PARTS.get(name, name)} {self._size(size)}" for size, name in parts if size)
        set_up = f" Setting it up takes {self._size(cost.set_up)}." * (cost.set_up > cost.total)
        return (
            f"Nothing fits in {self._size(limits.device)} with {self._size(limits.activations)} left for "
            f"activations. The leanest set-up takes {self._size(cost.total)}: {listed}.{set_up}"
        )

    def _ways_out(self) -> Iterator[str]:
        job, limits, fixed = self._job, self._limits, self._fixed
        for count in range(1, len(fixed) + 1):
            for names in combinations(fixed, count):
                if fitting(job, choices(job, {n: fixed[n] for n in fixed if n not in names}), limits):
                    flags = (f"--{'no-' * (fixed[name] is False)}{name.replace('_', '-')}" for name in names)
                    yield f"Leave out {' and '.join(flags)}, and a set-up fits."
                    return
        yield "Use more devices (--mesh)."
        has_room_for_weights = min(cost.weights for _, cost in self._all) + limits.activations < limits.device
        if has_room_for_weights and len(job.trained) == len(job.parameters):
            yield "Or train fewer weights (--lora, --frozen)."
        if tight := fitting(job, self._all, limits._replace(activations=0)):
            room = self._size(limits.device - min(cost.total for _, cost in tight))
            yield f"Or keep activations under {room}, and lower --activations."

    def _size(self, nbytes: int) -> str:
        unit, name = unit_of(self._job)
        return f"{nbytes / unit:,.1f} {name}"


def wrapped(text: str, width: int = WIDTH) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)
