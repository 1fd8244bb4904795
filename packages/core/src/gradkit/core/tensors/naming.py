"""Names of a model's parts that do not change when it is wrapped."""

from collections.abc import Iterator

from torch import nn

from gradkit.core.torch_private import WRAPPED_MODULE_NAMES


def named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module and its prefix ("" or "blocks.0."), without what DDP, compile and checkpointing add."""
    yield prefix, model
    for name, child in model.named_children():
        yield from named_modules(child, prefix if _is_wrapped(model, name) else f"{prefix}{name}.")


def unwrapped_key(model: nn.Module, key: str) -> str:
    """A key of the model's state dict, without the same."""
    kept, module = [], model
    for name in key.split("."):
        if not _is_wrapped(module, name):
            kept.append(name)
        module = getattr(module, name, module) if isinstance(module, nn.Module) else module
    return ".".join(kept)


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """As torch's, with the names of `named_modules`. A shared parameter has its first name."""
    first: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in named_modules(model):
        for name, parameter in nn.Module.named_parameters(module, recurse=False):
            first.setdefault(id(parameter), (prefix + name, parameter))
    return dict(first.values())


def _is_wrapped(parent: object, name: str) -> bool:
    is_parallel = isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return name in WRAPPED_MODULE_NAMES or (is_parallel and name == "module")
