"""Sparse gradients for torch's SGD, Adagrad and SparseAdam, which then change only some rows of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.step.rules.rule import Part
from gradkit.step.shards.description import State
from gradkit.step.shards.shard import Shard

_MOMENTUM = "momentum_buffer"  # SGD keeps it sparse if the gradients are


def fitted_to_rows(
    parts: Sequence[Part], state: Mapping[Any, State]
) -> tuple[dict[Shard, Tensor], dict[Shard, Tensor]]:
    """The gradients that the optimizer can take, and for some masters the only rows that will change."""
    grads, rows = dict[Shard, Tensor](), dict[Shard, Tensor]()
    for options, _, given in parts:
        grads.update(given)
        needs_dense = options.get("weight_decay") or options.get("fused")  # torch refuses sparse ones then
        for shard in (shard for shard in given if shard.buffers is None):
            grad, own = given[shard], state.get(shard.parameter, {})
            if grad.is_sparse and needs_dense:
                grad = grads[shard] = grad.to_dense()
            if (momentum := own.get(_MOMENTUM)) is not None and momentum.is_sparse != grad.is_sparse:
                momentum = own[_MOMENTUM] = momentum.to_sparse(1) if grad.is_sparse else momentum.to_dense()
            if grad.is_sparse and shard.needs_master:
                changing = [grad] if momentum is None else [grad, momentum]
                rows[shard] = torch.cat([each.coalesce().indices()[0] for each in changing]).unique()
    return grads, rows


def make_momentum_dense(state: State) -> None:
    """Before a save, so that it loads on any layout and through torch's checkpoints. A step undoes it."""
    if getattr(state.get(_MOMENTUM), "is_sparse", False):
        state[_MOMENTUM] = state[_MOMENTUM].to_dense()
