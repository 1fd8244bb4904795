"""A small GPT over bytes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ByteGPT(nn.Module):
    """Maps `[rows, positions]` bytes to the logits of each next byte. The output layer is the embedding."""

    def __init__(self, context: int, width: int = 128, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.04)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return linear(self.norm(self.blocks(hidden)), self.tokens.weight)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), Linear(width, 3 * width))
        self.attention_out = Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            self.attention_in(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.mlp(hidden))


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A bf16 product sums in fp32 and rounds once. Spelled out, that is ten times as fast on AVX2."""
    if not inputs.is_cpu:
        return F.linear(inputs, weight, bias)
    return F.linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)
