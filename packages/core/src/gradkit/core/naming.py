"""Names of a model's parts that do not change when it is wrapped."""

from collections.abc import Iterator

from torch import nn

from gradkit.core.torch_private import WRAPPED_MODULE_NAMES


def named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module and its prefix ("" or "blocks.0."), without what DDP, compile and checkpointing add."""
    yield prefix, model
    is_parallel = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in model.named_children():
        wrapped = name in WRAPPED_MODULE_NAMES or (is_parallel and name == "module")
        yield from named_modules(child, prefix if wrapped else f"{prefix}{name}.")


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """As torch's, with the names of `named_modules`. A shared parameter has its first name."""
    first: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in named_modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            first.setdefault(id(parameter), (prefix + name, parameter))
    return dict(first.values())
