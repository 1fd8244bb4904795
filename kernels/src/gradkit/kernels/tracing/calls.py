"""What one call in a rule gives: which operation it is, whether it works in place, and what is a mask."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradkit.kernels.tracing import operations
from gradkit.kernels.tracing.terms import Term

OnHost = Callable[[Sequence[Any]], Any]  # gets the numbers among the options

OTHER_WAY = "Or write a torch.optim.Optimizer, which compose() also takes."
ELEMENTWISE = (
    "A fused rule treats each element on its own, with arithmetic, powers and roots, sign, abs, lerp, clamp, "
    f"minimum, maximum, comparisons, where, exp, log, tanh and atan2. Use those. {OTHER_WAY}"
)
_CASTS = {name: getattr(torch, name) for name in ("float", "double", "half", "bfloat16", "int", "long")}
_MAY_GIVE_THEIR_INPUT = {*_CASTS, "to", "type", "type_as", "detach", "contiguous", "conj", "pos"}


class Untraceable(BaseException):
    """It says what the rule did, and the way out. The rule's own `except Exception` must not catch it."""


@dataclass(eq=False)
class Value:
    """What a name in the rule stands for. An operation in place changes its `term`, for all its names."""

    term: Term
    is_tensor: bool = False  # or a number, the same for all elements
    is_mask: bool = False
    on_host: OnHost | None = None  # computes it, if it is a number that the host knows


def result_of(target: Any, args: list[Any], kwargs: dict[str, Any], arithmetic: torch.dtype) -> Value:
    """`target` is a function, or the name of a method. Tensors and numbers come as a `Value`."""
    spelled, module = getattr(target, "__name__", target), getattr(target, "__module__", None)
    name, is_pythons = spelled.rstrip("_"), module in ("_operator", "math")
    if name in _MAY_GIVE_THEIR_INPUT:
        return _cast(name, args, kwargs, arithmetic)
    if name == "where" and isinstance(target, str):
        args[:2] = args[1::-1]  # the method is called on what is chosen
    out: Value | None = kwargs.pop("out", None)
    if _is_set(kwargs.pop("inplace", None)) or (spelled != name and not is_pythons):
        out = args[0]
    dtype = kwargs.pop("dtype", None)
    named = {k: v for k, v in kwargs.items() if v is not None and k not in ("device", "memory_format")}
    result = _applied(name, args, named, arithmetic)
    if module == "math" and result.is_tensor:
        raise Untraceable(f"gives math.{name} a tensor. Use torch's function.")
    if dtype is not None:
        result = _in_dtype(result, dtype, arithmetic)
    if is_pythons and all(hosts := [each.on_host for each in args]):
        result.on_host = lambda numbers: target(*(host(numbers) for host in hosts))
    if out is None:
        return result
    out.term, out.on_host = (_in_dtype(result, torch.bool, arithmetic) if out.is_mask else result).term, None
    return out


def _is_set(flag: Value | None) -> bool:
    return bool(flag and flag.on_host and flag.on_host(()))


def _applied(name: str, args: list[Any], kwargs: dict[str, Any], arithmetic: torch.dtype) -> Value:
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, Value)]
    is_tensor, are_masks = any(each.is_tensor for each in given), all(each.is_mask for each in given)
    if name == "add" and is_tensor and are_masks:
        name = "or"  # though Python's booleans do add up
    giving_masks = operations.TESTS | (operations.ON_MASKS if are_masks else {})
    table = operations.arithmetic_in(arithmetic) | ({} if is_tensor else operations.ON_NUMBERS) | giving_masks
    if name not in table:
        way_out = ELEMENTWISE if is_tensor else "Let a scheduler compute that, and set an option."
        raise Untraceable(f"uses `{'indexing' if name == 'getitem' else name}`. {way_out}")
    # With a number, `max` is a reduction along that dimension.
    is_reduction = name in ("max", "min") and is_tensor and not all(each.is_tensor for each in given)
    if is_reduction or not _takes(table[name], args, kwargs):
        way_out = "Pass a factor as alpha= or value=." if name.startswith(("add", "sub")) else ELEMENTWISE
        raise Untraceable(f"uses a form of `{name}` that no kernel has. {way_out}")
    term = table[name](*(each and each.term for each in args), **{k: v.term for k, v in kwargs.items()})
    return Value(term, is_tensor, is_mask=name in giving_masks)


def _takes(function: Callable[..., Term], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return False
    return all(
        isinstance(each, Value) or each is signature.parameters[key].default for key, each in given.items()
    )


def _cast(name: str, args: list[Any], kwargs: dict[str, Any], arithmetic: torch.dtype) -> Value:
    value: Value = args[0]
    others = [*args[1:], *kwargs.values()]
    if any(isinstance(each, str) for each in others) or _is_set(kwargs.get("copy")):
        raise Untraceable(f"uses a form of `{name}` that no kernel has. Give it a dtype, or use clone().")
    for each in (_CASTS.get(name), *others):
        if isinstance(each, Value) and each.is_tensor:
            return _in_dtype(value, torch.bool if each.is_mask else arithmetic, arithmetic)
        if isinstance(each, torch.dtype):
            return _in_dtype(value, each, arithmetic)
    return value


def _in_dtype(value: Value, dtype: torch.dtype, arithmetic: torch.dtype) -> Value:
    if dtype is torch.bool:
        return value if value.is_mask else _applied("bool", [value], {}, arithmetic)
    if value.is_mask:
        return Value(value.term, value.is_tensor)
    if dtype not in (torch.float32, arithmetic if value.is_tensor else torch.float64):
        raise Untraceable(
            f"casts to {dtype}, but a fused rule computes in {arithmetic} alone. Leave the cast out: "
            "master_dtype and moment_dtype choose what is stored."
        )
    return value
