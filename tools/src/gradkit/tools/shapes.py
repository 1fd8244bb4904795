"""The parameter shapes of some models, layer by layer."""

import math
from collections.abc import Callable

from gradkit.tools.errors import CommandError

Layer = list[tuple[int, ...]]


def _blocks(count: int, width: int) -> list[Layer]:
    return [[(width, width), (width,), (width,)] for _ in range(count)]


def _gpt2(depth: int, width: int) -> list[Layer]:
    norm: Layer = [(width,), (width,)]
    attention: Layer = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp: Layer = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [[(50257, width), (1024, width)], *(norm + attention + norm + mlp for _ in range(depth)), norm]


def _llama3(depth: int, width: int, hidden: int) -> list[Layer]:
    attention: Layer = [(width, width), (1024, width), (1024, width), (width, width)]
    rest: Layer = [(hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [[(128256, width)], *(attention + rest for _ in range(depth)), [(width,), (128256, width)]]


def _mixtral(depth: int, width: int, hidden: int, experts: int) -> list[Layer]:
    """A shape of three dimensions is a stack of experts."""
    attention: Layer = [(width, width), (1024, width), (1024, width), (width, width)]
    stacks: Layer = [(experts, 2 * hidden, width), (experts, width, hidden)]
    rest: Layer = [(experts, width), (width,), (width,)]
    return [[(32000, width)], *(attention + stacks + rest for _ in range(depth)), [(width,), (32000, width)]]


MODELS: dict[str, Callable[[], list[Layer]]] = {
    "tiny": lambda: _blocks(3, 64),
    "blocks": lambda: _blocks(24, 1024),
    "blocks-100m": lambda: _blocks(24, 2041),
    "blocks-10x-parameters": lambda: _blocks(24, 3238),
    "blocks-10x-tensors": lambda: _blocks(240, 324),
    "distilgpt2": lambda: _gpt2(6, 768),
    "llama3-8b": lambda: _llama3(32, 4096, 14336),
    "llama3-70b": lambda: _llama3(80, 8192, 28672),
    "mixtral-8x7b": lambda: _mixtral(32, 4096, 14336, 8),
}
TIED = {"distilgpt2"}  # their first tensor is the output layer too


def layers_of(model: str) -> list[Layer]:
    if model not in MODELS:
        raise CommandError(f"Unknown model {model!r}. Choose from {', '.join(MODELS)}.")
    return MODELS[model]()


def numel_of(model: str) -> int:
    return sum(math.prod(shape) for layer in layers_of(model) for shape in layer)
