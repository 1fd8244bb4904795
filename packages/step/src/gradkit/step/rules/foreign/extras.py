"""What someone else's `state_dict()` holds beside its groups and their state, such as a generator."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from gradkit.step.rules.foreign.instance import Instance
from gradkit.step.rules.foreign.methods import USUAL_KEYS, extra_keys, has_own_state_dict, inner_optimizers
from gradkit.step.rules.rule import Part
from gradkit.step.shards.description import State

# These names are stored. The first instance has its keys at the top of a state dict, as it would alone.
_OF_ANOTHER = "gradkit_instance_{}"
_WHOLE = "gradkit_whole"  # all of the state dict of one that keeps state in an optimizer inside it

Instances = Mapping[Instance, Sequence[Part]]


def extras_of(instances: Instances, state: MutableMapping[Any, State]) -> dict[str, Any]:
    """The keys to add to the composed optimizer's state dict."""
    extras: dict[str, Any] = {}
    for number, (instance, parts) in enumerate(instances.items()):
        if has_own_state_dict(optimizer := instance.optimizer):
            tensors = {shard: instance.lender.known_as(shard) for part in parts for shard in part.shards}
            with instance.showing(parts, tensors, state):
                own = {_WHOLE: optimizer.state_dict()} if instance.hides_state else extra_keys(optimizer)
            extras |= {_OF_ANOTHER.format(number): own} if number and own else own
    return extras


def load_extras(instances: Instances, state: MutableMapping[Any, State], saved: Mapping[str, Any]) -> None:
    """Hands each instance its keys of a state dict, through its own `load_state_dict`."""
    for number, (instance, parts) in enumerate(instances.items()):
        own = saved.get(_OF_ANOTHER.format(number), {}) if number else saved
        extras = {k: v for k, v in own.items() if k not in USUAL_KEYS and not str(k).startswith("gradkit")}
        if not has_own_state_dict(optimizer := instance.optimizer) or not (extras or instance.hides_state):
            continue
        with torch.no_grad(), instance.running(parts, state):
            whole = own.get(_WHOLE, own) if instance.hides_state else optimizer.state_dict() | extras
            # torch's loader replaces these objects, and the composed optimizer has loaded them already.
            groups = [(each, each.param_groups) for each in (optimizer, *inner_optimizers(optimizer))]
            states = [(each, each.state) for each, _ in groups if each.state is optimizer.state]
            try:
                optimizer.load_state_dict(dict(whole))
            finally:
                for each, own_groups in groups:
                    each.param_groups = own_groups
                for each, own_state in states:
                    each.state = own_state
