"""A last layer that gives fp32 logits from its fp32 weight, and not from that weight's rounding."""

from typing import Any

import torch

from .._ops.chained_linear import DTYPE, linear

Tensor = torch.Tensor


class Fp32Head(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(input.float(), self.weight.float(), bias)


def split_weight(head: Any, name: str = "weight") -> Tensor:
    """`[N, 2K]` in bf16: the rounding, and what it leaves. Together they hold 16 bits."""
    weight = getattr(head, name)
    rounded = weight.to(DTYPE)
    return torch.cat([rounded, (weight - rounded).detach().to(DTYPE)], 1)


def invariant_head(head: Any, input: Tensor) -> Tensor:
    """One chain through both parts. A working copy's weight is split already."""
    parts = split_weight(head) if head.weight.shape[1] == head.in_features else head.weight
    return linear(torch.cat([input, input], -1), parts, head.bias, dtype=torch.float32)
