"""ZeRO-1 in plain torch, tuned for CPU ranks on gloo: the strongest peer of the step."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.tools.bench.peers.chunked import Widener
from gradkit.tools.bench.peers.step import StepJob
from gradkit.tools.bench.peers.trainer import Trainer, step_with_clip, views_of


class _Block:
    """One layer's weights and gradients, each laid out flat as a row for every rank."""

    def __init__(self, weights: Sequence[Tensor], job: StepJob) -> None:
        ranks, numel = dist.get_world_size(), sum(weight.numel() for weight in weights)
        self.weights = torch.zeros(ranks, -(-numel // ranks), dtype=torch.bfloat16)
        self.packed = torch.zeros_like(self.weights)
        self.received = {peer: torch.empty_like(self.packed[0]) for peer in _peers()}
        self.tensors, self.arrived = len(weights), 0
        for weight, place in zip(weights, views_of(self.weights, weights), strict=True):
            weight.data = place.view_as(weight).copy_(weight.detach())
        self.master = self.weights[dist.get_rank()].float()
        self.master.grad = self.grad = torch.zeros_like(self.master)
        self.optimizer = torch.optim.AdamW([self.master], fused=True, **job.hyperparameters.adamw)


class _TunedZero1:
    def __init__(self, job: StepJob) -> None:
        self.model, self._job, self._rank = job.model(), job, dist.get_rank()
        self._widener, self._microbatch = Widener(job.device), 0
        # A gloo socket reads and writes under one lock, so each direction gets a group of its own.
        self._up, self._down = dist.new_group(), dist.new_group()
        self._pending: list[Any] = []
        self._blocks: list[_Block] = []
        for tag, layer in enumerate(self.model):
            weights = list(layer.parameters())
            block = _Block(weights, job)
            self._blocks.append(block)
            for weight, packed in zip(weights, views_of(block.packed, weights), strict=True):
                total = torch.empty(weight.numel() if job.microbatches > 1 else 0)
                weight.register_post_accumulate_grad_hook(functools.partial(self._drain, tag, total, packed))

    def step(self) -> Tensor:
        # Posted first, since gloo sends nothing until the receiver has asked for it.
        arrivals = [
            [self._receive(row, peer, tag) for peer, row in block.received.items()]
            for tag, block in enumerate(self._blocks)
        ]
        for microbatch in range(self._job.microbatches):
            self._microbatch = microbatch
            self.model(self._job.signal()).backward()
        squares = torch.zeros((), dtype=torch.float64)
        for block, works in zip(reversed(self._blocks), reversed(arrivals), strict=True):
            for work in works:
                work.wait()
            squares += self._widener.sum_rows_(
                block.grad, [block.packed[self._rank], *block.received.values()]
            )
        dist.all_reduce(squares)
        norm = squares.sqrt().float() / dist.get_world_size()
        self._update(norm)
        return norm

    def _drain(self, tag: int, total: Tensor, packed: Tensor, weight: Tensor) -> None:
        assert weight.grad is not None
        grad, weight.grad = weight.grad.view(-1), None
        is_last = self._microbatch == self._job.microbatches - 1
        if self._microbatch == 0:
            (packed if is_last else total).copy_(grad)
        elif is_last:
            self._widener.add_cast_(packed, total, grad)
        else:
            self._widener.add_(total, grad)
        block = self._blocks[tag]
        block.arrived = (block.arrived + 1) % block.tensors
        if is_last and not block.arrived:
            self._pending += [self._send(block.packed[peer], peer, tag) for peer in _peers()]

    def _update(self, norm: Tensor) -> None:
        """Each block's new weights travel while the next block is updated."""
        tagged = list(enumerate(self._blocks, len(self._blocks)))
        for tag, block in tagged:
            self._pending += [self._receive(block.weights[peer], peer, tag) for peer in _peers()]
        divisor = self._job.hyperparameters.clip_divisor(norm) * dist.get_world_size()
        for tag, block in tagged:
            step_with_clip(block.optimizer, divisor)
            own = block.weights[self._rank].copy_(block.master)
            self._pending += [self._send(own, peer, tag) for peer in _peers()]
        while self._pending:
            self._pending.pop().wait()

    def _send(self, row: Tensor, peer: int, tag: int) -> Any:
        return dist.isend(row, peer, self._up if peer > self._rank else self._down, tag)

    def _receive(self, row: Tensor, peer: int, tag: int) -> Any:
        return dist.irecv(row, peer, self._up if peer < self._rank else self._down, tag)


def _peers() -> list[int]:
    return [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]


def tuned_zero1(job: StepJob) -> Trainer:
    zero1 = _TunedZero1(job)
    return Trainer(zero1.model, zero1.step)
