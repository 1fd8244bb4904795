"""The tensors that a kernel runs over, and how its result is checked on fresh values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradkit.tools.bench.harness.memory_limit import Traffic, memory_yardstick
from gradkit.tools.bench.harness.workload import Run, Workload, relative_error, worst

PEER_TOLERANCE = 1e-5  # where no norm is taken
CHUNKED, COMPILED = "chunked torch", "torch.compile"
MAGNITUDES = (0.5, 1.0)  # of the values in each checked run, so that their norms differ too


@dataclass(frozen=True)
class Case:
    """The tensors that a kernel runs over. `dtype` is that of gradients and weights; the rest is fp32."""

    label: str
    shapes: Sequence[tuple[int, ...]]
    dtype: torch.dtype
    device: torch.device
    compile: bool = False

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype_name(self) -> str:
        return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]

    @property
    def gains_from_chunks(self) -> bool:
        """Whether torch would make a whole fp32 copy of the narrow operand."""
        return self.device.type == "cpu" and self.dtype != torch.float32

    @property
    def norm_tolerance(self) -> float:
        """For peers. torch's fp32 norm drifts with the length: it is 3% off at 192M elements on a CPU."""
        return min(0.2, 1e-4 + 1e-9 * self.numel)

    def random(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [torch.empty(shape, device=self.device).uniform_(-1, 1).to(dtype) for shape in self.shapes]

    def workload(
        self,
        name: str,
        contenders: dict[str, Run],
        error_of: Callable[[Run], float],
        tolerance: float,
        traffic: Traffic,
        peer_tolerance: float = PEER_TOLERANCE,
    ) -> Workload:
        if self.compile and "eager torch" in contenders and COMPILED not in contenders:
            contenders = {**contenders, COMPILED: torch.compile(contenders["eager torch"], dynamic=False)}
        return Workload(
            f"{name}, {self.label}",
            contenders,
            lambda contender: error_of(contenders[contender]),
            tolerance,
            peer_tolerance=peer_tolerance,
            nbytes=int(self.numel * traffic.total),
            yardstick=memory_yardstick(self.numel, traffic, self.device),
        )


def refill(tensors: Sequence[Tensor], magnitude: float = 1.0) -> None:
    for tensor in tensors:
        tensor.uniform_(-magnitude, magnitude)


def on_fresh(tensors: Sequence[Tensor], error_of: Callable[[Run], float]) -> Callable[[Run], float]:
    """Checks several runs, each with new values in `tensors`, so that no earlier result passes."""

    def once(run: Run, magnitude: float) -> float:
        refill(tensors, magnitude)
        return error_of(run)

    return lambda run: worst(*(once(run, magnitude) for magnitude in MAGNITUDES))


def error_in(outputs: Sequence[Tensor], exact: Callable[[], Sequence[Tensor]]) -> Callable[[Run], float]:
    """For a run that writes `outputs`. `exact` is called before it, and says what it should write."""

    def error_of(run: Run) -> float:
        expected = exact()
        run()
        return relative_error(outputs, expected)

    return error_of
