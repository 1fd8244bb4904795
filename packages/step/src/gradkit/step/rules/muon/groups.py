"""Sorting a model's parameters into groups for Muon and for AdamW."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gradkit.core import ArgumentError
from gradkit.step.rules.adamw import FusedAdamW
from gradkit.step.rules.muon.rule import Muon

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
        parts: For fused weights, a regular expression for their names, and their `parts`.
        output: The modules that AdamW keeps too. By default `model.get_output_embeddings()`, or else the
            last `nn.Linear`, unless that lies inside a block of a list or a sequence.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    >>> [[name for name, _ in group["params"]] for group in muon_groups(model)]
    [['1.weight'], ['0.weight', '1.bias', '2.weight']]
    """
    modules, parts = dict(model.named_modules()), parts or {}
    kept = [*(_output_layers(modules) if output is None else output)]
    kept += [module for module in modules.values() if isinstance(module, _NO_MATRICES)]
    for_adamw = {id(parameter) for module in kept for parameter in module.parameters()}
    convolutions = {id(m.weight) for m in modules.values() if isinstance(m, nn.Conv1d | nn.ConvTranspose1d)}
    by_kind: dict[tuple[str | None, bool], list[tuple[str, Tensor]]] = {}
    rest = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if (
            parameter.dim() < 2
            or id(parameter) in for_adamw
            or _NO_MATRIX_BY_NAME.search(name.rpartition(".")[2])
        ):
            rest.append((name, parameter))
        else:
            pattern = next((pattern for pattern in parts if re.search(pattern, name)), None)
            by_kind.setdefault((pattern, id(parameter) in convolutions), []).append((name, parameter))
    if by_kind and (unused := parts.keys() - {pattern for pattern, _ in by_kind}):
        raise ArgumentError(f"No matrix for Muon has a name that matches {sorted(unused)}. Correct parts.")
    groups = [
        {"params": named, "optimizer_class": Muon, **(muon or {})}
        | ({"flatten": True} if is_flat else {})
        | ({} if pattern is None else {"parts": parts[pattern]})
        for (pattern, is_flat), named in by_kind.items()
    ]
    return groups + [{"params": rest, "optimizer_class": FusedAdamW, **(adamw or {})}] * bool(rest)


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
