"""Muon as a torch optimizer, and sorting a model's parameters into groups for it and for AdamW."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.core import ArgumentError
from gradkit.step.optimizers.adamw import FusedAdamW
from gradkit.step.optimizers.base import RuleOptimizer
from gradkit.step.rules.muon.options import MATMUL_DTYPE
from gradkit.step.rules.muon.rule import MuonRule
from gradkit.step.shards.description import (
    MASTER_DTYPE,
    MOMENT_DTYPE,
)


class Muon(RuleOptimizer):
    """`torch.optim.Muon`, with its arguments and results, for matrices that are sharded in any way.

    One rank orthogonalises each matrix, and the momentum stays sharded, so all ranks must call `step`. A
    parameter of three dimensions is a stack of matrices. One of more is flattened after its first.

    Args:
        ns_coefficients: Three numbers, or three for each step. The last three repeat.
        matmul_dtype: bf16 as in torch, fp32 or fp64. None is bf16 where the device multiplies it fast.
        parts: Into how many matrices each is cut, or their lengths, as for fused QKV weights.
        parts_dim: -2 cuts between rows, and -1 between columns.
        flatten: Takes three dimensions for a convolution, and not for a stack.
        master_dtype, moment_dtype: As for `FusedAdamW`.

    >>> weight = torch.zeros(2, 2, requires_grad=True)
    >>> weight.grad = torch.tensor([[9.0, 0.0], [0.0, 1.0]])
    >>> Muon([weight], lr=1.0, matmul_dtype=torch.float32).step()
    >>> weight.detach().round().diag()
    tensor([-1., -1.])
    """

    _rule_class = MuonRule

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        matmul_dtype: torch.dtype | None = None,
        *,
        parts: int | Sequence[int] = 1,
        parts_dim: int = -2,
        flatten: bool = False,
        master_dtype: torch.dtype | None = torch.float32,
        moment_dtype: torch.dtype = torch.float32,
    ) -> None:
        update = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        cutting = {"adjust_lr_fn": adjust_lr_fn, "parts": parts, "parts_dim": parts_dim, "flatten": flatten}
        dtypes = {MATMUL_DTYPE: matmul_dtype, MASTER_DTYPE: master_dtype, MOMENT_DTYPE: moment_dtype}
        super().__init__(params, {**update, **iteration, **cutting, **dtypes})


_CONTAINERS = nn.ModuleDict, nn.ModuleList, nn.Sequential
_NO_MATRICES = nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm
_NO_MATRIX_BY_NAME = re.compile("bias|embed|token")


def muon_groups(
    model: nn.Module,
    *,
    muon: Mapping[str, Any] | None = None,
    adamw: Mapping[str, Any] | None = None,
    parts: Mapping[str, int | Sequence[int]] | None = None,
    output: Iterable[nn.Module] | None = None,
) -> list[dict[str, Any]]:
    """Groups for `ComposedOptimizer`: `Muon` for the hidden matrices, and last `FusedAdamW` for the rest.

    The rest are vectors, embeddings, norms, the output layer, and parameters whose own name has "bias",
    "embed" or "token" in it. Frozen parameters are left out.

    Args:
        muon, adamw: Options for those groups.
        parts: For fused weights, a regular expression for their names, and their `parts`. They are cut
            between their outputs, which for Hugging Face's `Conv1D` are columns.
        output: The modules that AdamW keeps too. By default `model.get_output_embeddings()`, or else the
            last `nn.Linear`, unless that lies inside a block of a list or a sequence.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    >>> [[name for name, _ in group["params"]] for group in muon_groups(model)]
    [['1.weight'], ['0.weight', '1.bias', '2.weight']]
    """
    modules, parts = dict(model.named_modules()), parts or {}
    if output is None:
        kept = _output_layers(modules)
    else:
        kept = list(output) if isinstance(output, Iterable) else [output]
    if not all(isinstance(module, nn.Module) for module in kept):
        raise ArgumentError(f"output must list modules, as [model.head] or () does, not {output!r}.")

    def inside(is_chosen: Callable[[nn.Module], bool]) -> set[int]:
        return {id(p) for module in filter(is_chosen, modules.values()) for p in module.parameters()}

    for_adamw = inside(lambda module: module in kept or isinstance(module, _NO_MATRICES))
    convolutions = inside(lambda module: isinstance(module, nn.Conv1d | nn.ConvTranspose1d))
    transposed = inside(lambda module: type(module).__name__ == "Conv1D")  # Hugging Face's, a linear layer
    groups: dict[str, dict[str, Any]] = {}
    rest, unused = [], set(parts)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_vector = sum(size > 1 for size in parameter.shape) < 2
        if is_vector or id(parameter) in for_adamw or _NO_MATRIX_BY_NAME.search(name.rpartition(".")[2]):
            rest.append((name, parameter))
            continue
        options: dict[str, Any] = {"flatten": True} if id(parameter) in convolutions else {}
        if (pattern := next((pattern for pattern in parts if re.search(pattern, name)), None)) is not None:
            options |= {"parts": parts[pattern], **({"parts_dim": -1} if id(parameter) in transposed else {})}
            unused.discard(pattern)
        group = groups.setdefault(
            repr(options), {"params": [], "optimizer_class": Muon, **(muon or {}), **options}
        )
        group["params"].append((name, parameter))
    if groups and unused:
        raise ArgumentError(f"No matrix for Muon has a name that matches {sorted(unused)}. Correct parts.")
    last = [{"params": rest, "optimizer_class": FusedAdamW, **(adamw or {})}] if rest else []
    return [*groups.values(), *last]


def _output_layers(modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    for module in modules.values():  # the model may be wrapped
        if callable(find := getattr(module, "get_output_embeddings", None)) and (found := find()) is not None:
            return [found]
    path = next((name for name in reversed(list(modules)) if isinstance(modules[name], nn.Linear)), None)
    if path is None:
        return []
    steps = path.split(".")
    grandparents = (modules[".".join(steps[:length])] for length in range(len(steps) - 1))
    return [] if any(isinstance(each, _CONTAINERS) for each in grandparents) else [modules[path]]
