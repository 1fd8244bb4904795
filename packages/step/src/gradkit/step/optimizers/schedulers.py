"""Letting a scheduler cycle the momentum of groups that call it by different names.

OneCycleLR and CyclicLR look at the optimizer's `defaults` once, and then write either "momentum" or the
first of "betas" in every group.
"""

import math
from collections.abc import Sequence
from typing import Any

from gradkit.step.rules.rule import Options


class OwnClassGroup(dict[str, Any]):
    """A group with an optimizer class of its own. It takes a cycled momentum under either name."""

    def __missing__(self, key: str) -> Any:
        if key != "betas":
            raise KeyError(key)
        return (self.get("momentum", math.nan),)

    def __setitem__(self, key: str, value: Any) -> None:
        is_cycled = "max_momentum" in self
        if key == "betas" and key not in self:
            if is_cycled and "momentum" in self:
                super().__setitem__("momentum", value[0])
        elif key == "momentum" and key not in self and "betas" in self:
            if is_cycled:
                super().__setitem__("betas", (value, *self["betas"][1:]))
        else:
            super().__setitem__(key, value)


def defaults_for_schedulers(first: Options, groups: Sequence[Options]) -> Options:
    """The first group's defaults, with momentum under the name that the users' own dicts have for it."""
    deciding = [group for group in groups if not isinstance(group, OwnClassGroup)] or groups[:1]
    if all("betas" in group for group in deciding):
        return {"betas": deciding[0]["betas"], **first}
    momenta = [
        g["momentum"] if "momentum" in g else g["betas"][0]
        for g in groups
        if g.keys() & {"momentum", "betas"}
    ]
    return {
        **({"momentum": momenta[0]} if momenta else {}),
        **{k: v for k, v in first.items() if k != "betas"},
    }
