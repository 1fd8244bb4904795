"""Which rule each group of a composed optimizer gets, and which groups share an instance."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import local_tensor
from gradkit.step.rules.foreign.instance import TORCHS_OWN, Instance
from gradkit.step.rules.foreign.methods import as_itself
from gradkit.step.rules.foreign.rule import ForeignRule
from gradkit.step.rules.rule import Options, Rule, options_of
from gradkit.step.shards.description import MASTER_DTYPE, MOMENT_DTYPE, formats_of

OptimizerFactory = Callable[..., Optimizer]

_RULE_CLASS = "_rule_class"  # by which gradkit's own optimizers name their rule


class Prebuilt:
    """As an `optimizer_class`, it stands for an optimizer that is built already, with the first groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._reference = weakref.ref(optimizer)

    @property
    def optimizer(self) -> Optimizer:
        return cast(Optimizer, self._reference())

    def __call__(self, params: Any) -> Optimizer:
        return self.optimizer


class Request(NamedTuple):
    """A group to add, with the keys that were meant for the step taken out of it."""

    group: Options
    factory: OptimizerFactory
    arguments: Options
    elementwise: bool
    has_masters: bool


@dataclass(eq=False)
class _Source:
    """What an instance is built from. `hidden` are the groups' arguments that are no options of a group."""

    factory: OptimizerFactory
    hidden: Options

    def __hash__(self) -> int:
        return id(self.factory)

    def __eq__(self, other: Any) -> bool:
        if self.factory is not other.factory or self.hidden.keys() != other.hidden.keys():
            return False
        pairs = ((value, other.hidden[name]) for name, value in self.hidden.items())
        return all(a is b or (isinstance(a, int | float | str | tuple) and a == b) for a, b in pairs)


class Chooser:
    """Makes the rules of a composed optimizer. It builds one instance of each factory, once."""

    def __init__(self) -> None:
        self.first_defaults: Options | None = None  # those of the first group
        self._instances: dict[_Source, Instance] = {}

    def rules_for(self, requests: Sequence[Request], in_use: Sequence[Instance]) -> list[Rule]:
        """Completes each group with its defaults. `in_use` are the instances of the earlier groups."""
        # A refused group leaves no instance.
        self._instances = {source: each for source, each in self._instances.items() if each in in_use}
        rules: dict[int, Rule] = {}
        foreign: dict[_Source, dict[int, Request]] = {}
        for number, request in enumerate(requests):
            factory, rule_class, hidden = request.factory, None, {}
            if isinstance(factory, Prebuilt):
                _check_formats(factory.optimizer, request)
                defaults = dict(factory.optimizer.defaults)
            else:
                example = _example(request)
                defaults = options_of(example.param_groups[0])
                hidden = {k: v for k, v in _own_arguments(request).items() if k not in defaults}
                _complete(request.group, defaults)
                rule_class = own_rule(type(example))
            if self.first_defaults is None:
                self.first_defaults = defaults
            if rule_class:
                rules[number] = rule_class()
            else:
                foreign.setdefault(_Source(factory, hidden), {})[number] = request
        for source, members in foreign.items():
            instance = self._instance_for(source, list(members.values()))
            for number, each in members.items():
                rules[number] = ForeignRule(instance.optimizer, instance, each.elementwise, each.has_masters)
        return [rules[number] for number in range(len(requests))]

    def _instance_for(self, source: _Source, requests: Sequence[Request]) -> Instance:
        if source in self._instances:
            for request in requests:
                _add_group(self._instances[source].optimizer, request.group)
        else:
            is_kept = isinstance(source.factory, Prebuilt)
            optimizer = _checked(source.factory(None), None) if is_kept else _built(source, requests)
            self._instances[source] = Instance(optimizer, is_kept=is_kept, finds_buffers=_has_rule(optimizer))
        return self._instances[source]


def request_for(group: Options, factory: OptimizerFactory, arguments: Options, elementwise: bool) -> Request:
    """The other arguments are the composed optimizer's, which the group may override."""
    own = group.pop("optimizer_class", factory)
    elementwise = group.pop("elementwise", elementwise and own is factory)
    default = arguments.get(MASTER_DTYPE, torch.float32)
    if own is not factory:
        arguments = accepted_by(own, arguments)
    if accepted_by(own, {MASTER_DTYPE: None}, by_name_only=True):
        return Request(group, own, arguments, elementwise, has_masters=True)
    if own is not factory and default is not None:
        default = torch.float32  # a narrow format was meant for the other class
    is_its_own = isinstance(own, Prebuilt) and MASTER_DTYPE in own.optimizer.defaults
    master_dtype = default if is_its_own else group.pop(MASTER_DTYPE, default)
    if master_dtype not in (torch.float32, None):
        raise ArgumentError(
            f"Only fused optimizers have master_dtype={master_dtype!r}. For any other "
            "optimizer_class it must be torch.float32, or None for no masters."
        )
    arguments = {name: value for name, value in arguments.items() if name != MASTER_DTYPE}
    return Request(group, own, arguments, elementwise, has_masters=master_dtype is not None)


def rule_of(optimizer: Optimizer, composed_of: str | None = None) -> Rule:
    """Describes an optimizer that runs by itself, or one that hides a composed group with a rule so named."""
    if _has_rule(optimizer):
        rule: Rule = getattr(optimizer, _RULE_CLASS)()
        rule.name = rule.name if own_rule(type(optimizer)) else type(optimizer).__name__
        return rule
    foreign = ForeignRule(optimizer, None, has_masters=composed_of is not None)
    foreign.name = composed_of or foreign.name
    return foreign


def accepted_by(factory: OptimizerFactory, options: Options, *, by_name_only: bool = False) -> Options:
    """The options that a class or factory has an argument for."""
    parameters = inspect.signature(factory).parameters
    takes_any = not by_name_only and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {key: value for key, value in options.items() if takes_any or key in parameters}


def own_rule(kind: type) -> type[Rule] | None:
    """That of one of gradkit's optimizers. A subclass has none, since it may have changed the update."""
    return vars(kind).get(_RULE_CLASS)


def _has_rule(optimizer: Optimizer) -> bool:
    """Whether it is one of gradkit's, or a subclass."""
    return hasattr(type(optimizer), _RULE_CLASS)


def _own_arguments(request: Request) -> Options:
    return accepted_by(request.factory, options_of(request.group), by_name_only=True)


def _example(request: Request) -> Optimizer:
    """Empty stand-ins show what the factory makes, and let it refuse the group on every rank alike."""
    parameters = request.group["params"]
    device = local_tensor(parameters[0]).device if parameters else None
    dims = sorted({parameter.dim() for parameter in parameters}) or [2]
    empty = [torch.zeros((0,) * dim, device=device, requires_grad=True) for dim in dims]
    example = _checked(request.factory(empty, **request.arguments | _own_arguments(request)), 1)
    _check_formats(example, request)
    return example


def _built(source: _Source, requests: Sequence[Request]) -> Optimizer:
    first, groups = requests[0], [request.group for request in requests]
    if len(groups) == 1 and first.group["params"]:
        built = source.factory(list(first.group["params"]), **first.arguments | _own_arguments(first))
    else:
        arguments = _own_arguments(first) | first.arguments | source.hidden
        built = source.factory([dict(group) for group in groups], **arguments)
    for group, theirs in zip(groups, _checked(built, len(groups)).param_groups, strict=True):
        group.update(options_of(theirs) | group)
    built.param_groups[:] = groups
    if type(built) in TORCHS_OWN:
        built.state.clear()  # Adagrad's is made again in its first step, for the shards alone
    return built


def _add_group(optimizer: Optimizer, group: Options) -> None:
    """Through its own method. Its list may be the composed optimizer's, which has the group already."""
    listed = optimizer.param_groups
    before = list(listed)
    listed[:] = [each for each in before if each is not group]
    try:
        with as_itself(optimizer):
            optimizer.add_param_group(group)
        group.update(listed[-1])
    finally:
        listed[:] = before


def _complete(group: Options, defaults: Options) -> None:
    # Some optimizers turn a number into a tensor, and then insist on one.
    tensors = {
        name: value
        for name, value in defaults.items()
        if isinstance(value, Tensor) and isinstance(group.get(name), float | int)
    }
    group.update({**defaults, **group, **tensors})


def _check_formats(optimizer: Optimizer, request: Request) -> None:
    name, is_ours = type(optimizer).__name__, own_rule(type(optimizer)) is not None
    if is_ours and not request.has_masters:
        raise ArgumentError(
            f"This optimizer_class hides the master_dtype of {name}. Pass the class, or a functools.partial "
            "of it."
        )
    if is_ours:
        return
    if _has_rule(optimizer) and formats_of(optimizer.defaults)[0] != torch.float32:
        raise ArgumentError(
            f"{name} is a subclass, so it runs on fp32 masters. Drop master_dtype, or use the class that it "
            "comes from."
        )
    if MOMENT_DTYPE in request.group and MOMENT_DTYPE not in optimizer.defaults:
        raise ArgumentError(f"{name} has no moment_dtype. Drop it, or use FusedAdamW.")


def _checked(built: Any, group_count: int | None) -> Optimizer:
    if not isinstance(built, Optimizer) or group_count not in (None, len(built.param_groups)):
        raise ArgumentError(
            f"optimizer_class must make a torch optimizer with one group for each that it is given, but "
            f"made {built!r}. Give ComposedOptimizer the groups."
        )
    closure = inspect.signature(type(built).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ArgumentError(
            f"{type(built).__name__} evaluates the loss again within a step, which would bypass the "
            "stages and buffers. Use it on its own."
        )
    return built
