"""The private names of torch that this package uses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

P = ParamSpec("P")
T = TypeVar("T")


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

    Not for a decorated function, whose code all others with that decorator share.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # nor is it inlined into a traced caller
    return function


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def makes_stand_ins() -> bool:
    """Whether new tensors, and so a kernel's temporaries, get no memory: they are fake or functional.

    A trace by `make_fx` counts too, since it would leave the kernels out.
    """
    native: Any = torch._C
    if native._len_torch_dispatch_stack():
        keys = native._TorchDispatchModeKey
        if any(map(native._get_dispatch_mode, (keys.FAKE, keys.FUNCTIONAL, keys.PROXY))):
            return True
    transforms = native._functorch.get_interpreter_stack()
    return bool(transforms) and any(
        t.key() == native._functorch.TransformType.Functionalize for t in transforms
    )


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` has wrapped it. Its class does not tell, and it has no address."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def holds_own_elements(kind: type[Tensor]) -> bool:
    """False for wrappers such as DTensor, whose address says nothing about their values."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or issubclass(kind, FakeTensor)


def form_check(tensors: Sequence[Tensor]) -> Callable[[Sequence[object]], bool]:
    """Tells whether others have the classes, dtypes, devices, shapes and strides of these. It holds none.

    It takes a sixth of the time that reading those attributes does. One tensor listed twice fails it.
    """
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    count = len(tensors)
    return lambda others: len(others) == count and check(*others)
