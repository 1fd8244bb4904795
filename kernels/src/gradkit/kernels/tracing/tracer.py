"""One run of a rule under torch.fx, which turns each operation into terms as it is recorded.

So an operation that no kernel has raises inside the user's own line.
"""

import inspect
import operator
from collections.abc import Callable
from numbers import Real
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from gradkit.kernels.tracing.calls import ELEMENTWISE, OTHER_WAY, Untraceable, Value, result_of
from gradkit.kernels.tracing.terms import constant

_HAS_NO_SHAPE = (
    "but it sees single elements of flat shards. Put parameters that differ in groups with different "
    f"options. {OTHER_WAY}"
)
_FROM_OUTSIDE = "Pass a number as an option, and list a tensor with the weight's shape in `state`."
_OF_SHAPE = {"shape", "size", "ndim", "dim", "numel", "nelement"}
# One trace serves every device.
_OF_EVERY_TENSOR = {"device": torch.device("meta"), "is_sparse": False, "is_complex": lambda: False}


class Proxy(fx.Proxy):
    """torch's own would take `x += y` for `x = x + y`, and record `x.dtype` as an operation."""

    tracer: "Tracer"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(lr, float)` takes the branch that it would when run eagerly."""
        return self.tracer.classes.get(self.node, Proxy)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_SHAPE:
            raise Untraceable(f"reads `{name}`, {_HAS_NO_SHAPE}")
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "data":
            return self.detach()
        if name == "dtype":
            return torch.bool if self.tracer.values[self.node].is_mask else self.tracer.dtype
        if name in _OF_EVERY_TENSOR:
            return _OF_EVERY_TENSOR[name]
        if not callable(getattr(Tensor, name, None)):
            raise Untraceable(f"reads `{name}`. {ELEMENTWISE}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and (other := self.tracer.value_of(value)) and other.is_tensor:
            self.tracer.values[self.node] = other
            return
        if hasattr(Tensor, name):
            raise Untraceable(f"assigns to `.{name}`. Use copy_(), or return the new value.")
        super().__setattr__(name, value)

    def __len__(self) -> NoReturn:
        raise Untraceable(f"reads `len`, {_HAS_NO_SHAPE}")

    def __float__(self) -> NoReturn:
        raise Untraceable(
            "turns a value into a Python number, which a kernel would keep for ever. Leave out float() or "
            "int(), and use torch's or math's functions in place of NumPy's."
        )

    def __int__(self) -> NoReturn:
        self.__float__()

    def __index__(self) -> int:
        return self._fixed(operator.index)

    def __hash__(self) -> int:
        return id(self) if self.tracer.values[self.node].is_tensor else self._fixed(hash)

    def __round__(self, *_: object) -> NoReturn:
        raise Untraceable("uses `round`. On a number, use math.floor(x + 0.5).")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __setitem__(self, index: Any, new: Any) -> None:
        where, what = self.tracer.value_of(index), self.tracer.value_of(new)
        if index is ... or (type(index) is slice and index == slice(None)):
            self.copy_(new)
        elif where and where.is_mask and what and not what.is_tensor:
            self.masked_fill_(index, new)
        else:
            raise Untraceable("assigns to an index. Use torch.where(mask, new, old).")

    def _fixed(self, question: Callable[[Any], int]) -> int:
        if (value := self.tracer.values[self.node]).on_host is None:
            raise Untraceable(
                "uses the step count, or a tensor, as an index, a length or a key. Compare it instead, as "
                "`step == 2` and `step in (1, 2)` do."
            )
        return int(self.tracer.ask(value, question))


def _in_place(name: str, function: Callable[[Any, Any], Any]) -> Callable[[Proxy, Any], Any]:
    def method(self: Proxy, other: Any) -> Any:
        return (
            getattr(self, name)(other) if self.tracer.values[self.node].is_tensor else function(self, other)
        )

    return method


for _symbol, _method in {
    **{name: f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **{name: f"bitwise_{name}_" for name in ("and", "or", "xor")},
    "truediv": "div_",
}.items():
    setattr(Proxy, f"__i{_symbol}__", _in_place(_method, getattr(operator, f"__{_symbol}__")))


class Tracer(fx.Tracer):
    """`ask(value, bool)` answers each `if` on a number, and with other questions each `range` or key."""

    def __init__(self, dtype: torch.dtype, ask: Callable[[Value, Callable[[Any], Any]], Any]) -> None:
        super().__init__()
        self.dtype, self.ask = dtype, ask
        self.values: dict[fx.Node, Value] = {}
        self.classes: dict[fx.Node, type] = {}  # of the options that are Python's numbers

    def results_of(self, function: Callable[..., Any], arguments: Callable[[], Any]) -> Any:
        """`arguments()` gives the positional ones and the keywords, which it makes with `input`."""
        results: list[Any] = []

        def run() -> None:
            tensors, options = arguments()
            with making_tensors:
                results.append(function(*tensors, **options))

        making_tensors = _MakingTensors(self)
        # torch.fx follows `from math import sqrt` only in the module of the function that it is given.
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        self.trace(FunctionType(run.__code__, scope, closure=run.__closure__))
        return results[0]

    def input(self, value: Value, kind: type = Proxy) -> Proxy:
        node = self.graph.placeholder(f"input_{len(self.values)}")
        self.values[node], self.classes[node] = value, kind
        return self.proxy(node)

    def value_of(self, argument: Any) -> Value | None:
        if type(argument) is Proxy:
            return self.values[argument.node]
        if isinstance(argument, Tensor):
            raise Untraceable(f"uses a tensor that is none of its arguments. {_FROM_OUTSIDE}")
        if not isinstance(argument, Real):
            return None
        return Value(
            constant(float(argument)), is_mask=isinstance(argument, bool), on_host=lambda _: argument
        )

    def proxy(self, node: fx.Node) -> Proxy:
        return Proxy(node, self)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        given = [self.value_of(each) or each for each in args]
        named = {key: self.value_of(each) or each for key, each in kwargs.items()}
        value = result_of(target, given, named, self.dtype)
        node = self.graph.create_node(kind, target)  # it needs no operands, since the terms have them
        self.values[node] = value
        return self.proxy(node)

    def to_bool(self, proxy: fx.Proxy) -> bool:
        if (value := self.values[proxy.node]).is_tensor:
            raise Untraceable(
                "branches on a tensor, whose elements may need different sides. Use torch.where, "
                "torch.maximum or clamp, and & or | for `and` or `or`."
            )
        return bool(self.ask(value, bool))

    def iter(self, proxy: fx.Proxy) -> NoReturn:
        raise Untraceable(f"loops over a tensor. {ELEMENTWISE}")

    # While it traces, torch.fx also shows it the modules that other threads run.

    def call_module(self, module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def getattr(self, name: str, value: Any, cache: Any) -> Any:
        return value


class _MakingTensors(TorchFunctionMode):
    """It sees the calls that have no proxy to announce them, such as `torch.tensor(eps)` and `torch.rand`."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor, torch.scalar_tensor):
            return self._tracer.create_proxy("call_function", func, args, kwargs or {})
        if func is torch.is_complex:
            return False
        for argument in args:
            self._tracer.value_of(argument)  # refuses a real tensor
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            raise Untraceable(
                f"makes a tensor with `{func.__name__}`, which a kernel would keep for ever. For a constant, "
                f"use a number or full_like. {OTHER_WAY}"
            )
        return result
