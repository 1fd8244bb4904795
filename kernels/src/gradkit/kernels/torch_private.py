"""The private names of torch that this package uses."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.kernels.nested import leaves_of
from gradkit.kernels.private_names import find, has

P = ParamSpec("P")
T = TypeVar("T")
Subclass = TypeVar("Subclass", bound=Tensor)

_CAN_MARK_CODE = has(
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    "torch._C._dynamo.eval_frame._FrameAction.DEFAULT",
    otherwise="uses torch.compiler.disable, which is slower and breaks a compiled graph at each of its hooks",
)
_SEES_MODES = has(
    "torch._C._len_torch_dispatch_stack",
    "torch._C._get_dispatch_mode",
    "torch._C._TorchDispatchModeKey.FAKE",
    "torch._C._TorchDispatchModeKey.FUNCTIONAL",
    "torch._C._TorchDispatchModeKey.PROXY",
    "torch._C._functorch.get_interpreter_stack",
    "torch._C._functorch.TransformType.Functionalize",
    otherwise="makes a tensor before each kernel, to see that it gets memory",
)
_FAKE_TENSOR = "torch._subclasses.fake_tensor.FakeTensor"
_FAKE: tuple[type, ...] = (find(_FAKE_TENSOR),) if has(_FAKE_TENSOR, otherwise="refuses fake tensors") else ()


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """As `torch.compiler.disable`, without the seconds that importing Dynamo takes.

    A compiled caller breaks its graph at the call, and nothing below it is traced. Make it the outermost
    decorator, or Dynamo traces the others.
    """

    def run_untraced(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return functools.wraps(function)(never_traced(run_untraced))


def never_traced(function: Callable[P, T]) -> Callable[P, T]:
    """As `untraced`, by marking the function's own code, which saves a call.

    Not for a decorated function, whose code all others with that decorator share. Use the result in the
    function's place, since it may be a wrapper.
    """
    if not _CAN_MARK_CODE:
        return cast("Callable[P, T]", torch.compiler.disable(function))
    _skip_frames_of(function, below="SKIP")
    vars(function)["_torchdynamo_disable"] = True  # nor is it inlined into a traced caller
    return function


def not_compiled_alone(function: Callable[P, T]) -> Callable[P, T]:
    """It runs eagerly, unless a traced function calls it."""
    if not _CAN_MARK_CODE:
        return never_traced(function)
    _skip_frames_of(function, below="DEFAULT")
    return function


def _skip_frames_of(function: Callable[..., object], below: str) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, getattr(frames._FrameAction, below))
    frames.set_code_exec_strategy(function.__code__, strategy)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _FAKE)


def makes_stand_ins() -> bool:
    """Whether new tensors, and so a kernel's temporaries, get no memory: they are fake or functional.

    A trace by `make_fx` counts too, since it would leave the kernels out.
    """
    if not _SEES_MODES:
        return _is_traced_by_make_fx() or not _gets_memory()
    native: Any = torch._C
    if native._len_torch_dispatch_stack():
        keys = native._TorchDispatchModeKey
        if any(map(native._get_dispatch_mode, (keys.FAKE, keys.FUNCTIONAL, keys.PROXY))):
            return True
    transforms = native._functorch.get_interpreter_stack()
    return bool(transforms) and any(
        t.key() == native._functorch.TransformType.Functionalize for t in transforms
    )


def _is_traced_by_make_fx() -> bool:
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracing is not None and tracing.get_proxy_mode() is not None


def _gets_memory() -> bool:
    new = torch.empty(1, device="cpu")
    return type(new) is Tensor and not is_transformed(new) and bool(new.data_ptr())


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` has wrapped it. Its class does not tell, and it has no address."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def holds_own_elements(kind: type[Tensor]) -> bool:
    """False for wrappers such as DTensor, whose address says nothing about their values."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or issubclass(kind, _FAKE)


def form_check(tensors: Sequence[Tensor]) -> Callable[[Sequence[object]], bool]:
    """Tells whether others have the classes, dtypes, devices, shapes and strides of these. It holds none.

    It takes a sixth of the time that reading those attributes does. One tensor listed twice fails it.
    """
    if not has(
        "torch._C._dynamo.guards.TensorGuards", otherwise="compares tensors in Python, which is slower"
    ):
        forms = list(map(_form_of, tensors))
        return lambda others: len(set(map(id, others))) == len(forms) and list(map(_form_of, others)) == forms
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    count = len(tensors)
    return lambda others: len(others) == count and check(*others)


def _form_of(value: object) -> object:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    flags = value.requires_grad, value.is_inference(), value.is_conj(), value.is_neg(), is_transformed(value)
    return type(value), value.dtype, value.device, value.shape, value.stride(), flags


# For tensors that answer each operation themselves. The buffers, which alone make those, `require` the names.

_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# A parameter's is the one that tells torch not to call it.
NO_OVERRIDES = vars(nn.Parameter)["__torch_function__"]


class Dispatched(Tensor):
    """Its `__torch_dispatch__` gives its values. Where torch would read its memory instead, it is cloned."""

    __torch_function__ = NO_OVERRIDES

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)


def without_memory(
    kind: type[Subclass], form: Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Subclass:
    """Laid out as `form`. Native code that asks for its address gets an error, and not a null pointer."""
    make: Any = Tensor._make_wrapper_subclass
    layout = form.shape, form.stride(), form.storage_offset()
    tensor: Subclass = make(kind, *layout, dtype=dtype or form.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_view_operation(operation: Any) -> bool:
    is_view = operation.is_view or operation.overloadpacket.__name__ in _UNDECLARED_VIEWS
    return bool(is_view or torch.Tag.inplace_view in operation.tags)


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if operation.namespace == "c10d":  # whose schemas do not say
        return leaves_of(args[0]) if operation.overloadpacket.__name__.endswith("_") else []
    arguments = operation._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return leaves_of([given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write])


def wait_if_collective(operation: Any, result: Any) -> None:
    """It would go on using a temporary tensor after the call."""
    if "c10d" not in operation.namespace:
        return
    for each in leaves_of(result):
        if isinstance(each, torch.ScriptObject):
            dist.Work.unbox(each).wait()
        elif isinstance(each, Tensor) and operation.namespace == "_c10d_functional":
            torch.ops._c10d_functional.wait_tensor(each)
