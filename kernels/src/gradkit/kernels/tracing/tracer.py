"""One run of a rule under torch.fx, which turns each operation into terms as it is recorded.

So an operation that no kernel has raises inside the user's own line.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from gradkit.kernels.tracing import operations
from gradkit.kernels.tracing.terms import Term, constant

OnHost = Callable[[Sequence[Any]], Any]  # gets the numbers among the options

_OTHER_WAY = "Or write a torch.optim.Optimizer, which compose() also takes."
_ELEMENTWISE = (
    "A fused rule treats each element on its own, with arithmetic, powers and roots, sign, abs, lerp, clamp, "
    f"minimum, maximum, comparisons, where, exp, log, tanh and atan2. Use those. {_OTHER_WAY}"
)
_HAS_NO_SHAPE = (
    "but it sees single elements of flat shards. Put parameters that differ in groups with different "
    f"options. {_OTHER_WAY}"
)
_FROM_OUTSIDE = "Pass a number as an option, and list a tensor with the weight's shape in `state`."
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.half, "bfloat16": torch.bfloat16}
_CASTS |= {"int": torch.int32, "long": torch.int64}
_OF_SHAPE = {"shape", "size", "ndim", "dim", "numel", "nelement"}
_DEVICE = torch.device("meta")  # one trace serves every device


class Untraceable(BaseException):
    """It says what the rule did, and the way out. The rule's own `except Exception` must not catch it."""


@dataclass(eq=False)
class Value:
    """What a name in the rule stands for. An operation in place changes its `term`, for all its names."""

    term: Term
    is_tensor: bool = False  # or a number, the same for all elements
    is_mask: bool = False
    on_host: OnHost | None = None  # computes it, if it is a number that the host knows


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
        known = {
            "dtype": self.tracer.dtype,
            "device": _DEVICE,
            "is_sparse": False,
            "is_complex": lambda: False,
        }
        if name == "data":
            return self.detach()
        if name in known:
            return known[name]
        if not callable(getattr(Tensor, name, None)):
            raise Untraceable(f"reads `{name}`. {_ELEMENTWISE}")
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
        value = self._result(target, list(args), dict(kwargs))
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
        raise Untraceable(f"loops over a tensor. {_ELEMENTWISE}")

    # While it traces, torch.fx also shows it the modules that other threads run.

    def call_module(self, module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def getattr(self, name: str, value: Any, cache: Any) -> Any:
        return value

    def _result(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Value:
        spelled = target if isinstance(target, str) else target.__name__
        module = getattr(target, "__module__", None)
        name, is_pythons = spelled.rstrip("_"), module in ("_operator", "math")
        out = kwargs.pop("out", None)
        if kwargs.pop("inplace", False) or (spelled != name and not is_pythons):
            out = args[0]
        if name in (*_CASTS, "to", "type", "type_as", "detach", "contiguous", "conj", "pos"):
            return self._cast(name, args, kwargs)
        if name == "where" and isinstance(target, str):
            args[:2] = args[1::-1]
        dtype = kwargs.pop("dtype", None)
        for ignored in ("device", "memory_format"):
            kwargs.pop(ignored, None)
        kwargs = {key: each for key, each in kwargs.items() if each is not None}
        result = self._applied(name, list(map(self.value_of, args)), kwargs, is_math=module == "math")
        if dtype is not None:
            result = self._in_dtype(result, dtype)
        hosts = [value.on_host if value else None for value in map(self.value_of, args)]
        if is_pythons and all(hosts):
            result.on_host = lambda numbers: target(*(host(numbers) for host in filter(None, hosts)))
        if (written := self.value_of(out)) is None:
            return result
        written.term = operations.TESTS["bool"](result.term) if written.is_mask else result.term
        written.on_host = None
        return written

    def _applied(self, name: str, args: list[Value | None], kwargs: dict[str, Any], is_math: bool) -> Value:
        named = {key: self.value_of(each) for key, each in kwargs.items()}
        given = [value for value in (*args, *named.values()) if value is not None]
        is_tensor, are_masks = any(each.is_tensor for each in given), all(each.is_mask for each in given)
        if is_math and is_tensor:
            raise Untraceable(f"gives math.{name} a tensor. Use torch's function.")
        if name == "add" and is_tensor and are_masks:
            name = "or"  # though Python's booleans do add up
        tables = [operations.TESTS, operations.ON_MASKS if are_masks else {}]
        is_mask = any(name in table for table in tables)
        tables += [operations.arithmetic_in(self.dtype), {} if is_tensor else operations.ON_NUMBERS]
        function = next((table[name] for table in tables if name in table), None)
        if function is None:
            way_out = (
                "Let a scheduler compute that, and set an option."
                if given and not is_tensor
                else _ELEMENTWISE
            )
            raise Untraceable(f"uses `{'indexing' if name == 'getitem' else name}`. {way_out}")
        # With a number, `max` is a reduction along that dimension.
        is_reduction = name in ("max", "min") and is_tensor and not all(each.is_tensor for each in given)
        terms, keywords = [each and each.term for each in args], {k: v and v.term for k, v in named.items()}
        if is_reduction or not _takes(function, terms, keywords):
            hint = "Pass a factor as alpha= or value=." if name.startswith(("add", "sub")) else _ELEMENTWISE
            raise Untraceable(f"uses a form of `{name}` that no kernel has. {hint}")
        return Value(function(*terms, **keywords), is_tensor, is_mask)

    def _cast(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Value:
        value, others = self.values[args[0].node], [*args[1:], *kwargs.values()]
        dtypes = [each for each in (_CASTS.get(name), *others) if type(each) is torch.dtype]
        dtypes += [
            torch.bool if self.values[p.node].is_mask else self.dtype for p in others if type(p) is Proxy
        ]
        if any(type(each) is str for each in others) or kwargs.get("copy"):
            raise Untraceable(f"uses a form of `{name}` that no kernel has. Give it a dtype, or use clone().")
        return self._in_dtype(value, dtypes[0]) if dtypes else value

    def _in_dtype(self, value: Value, dtype: torch.dtype) -> Value:
        if dtype is torch.bool:
            return (
                value if value.is_mask else Value(operations.TESTS["bool"](value.term), value.is_tensor, True)
            )
        is_exact = value.is_mask or (dtype is torch.float64 and not value.is_tensor)
        if dtype not in (torch.float32, self.dtype) and not is_exact:
            raise Untraceable(
                f"casts to {dtype}, but a fused rule computes in {self.dtype} alone. Leave the cast out: "
                "master_dtype and moment_dtype choose what is stored."
            )
        return Value(value.term, value.is_tensor) if value.is_mask else value


def _takes(function: Callable[..., Term], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """An argument that is no number or tensor is None here, which only a bound of `clamp` may be."""
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return False
    return all(value is not None or signature.parameters[key].default is None for key, value in given.items())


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
                f"use a number or full_like. {_OTHER_WAY}"
            )
        return result
