"""Gradients for a kernel, from PyTorch code that computes the same up to rounding."""

from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor
Function = Callable[..., Tensor]


def with_gradient_of(plain: Function, exact: Function, *tensors: Tensor | None) -> Tensor:
    """`exact(*tensors)`. It keeps only the inputs; the backward pass runs `plain` on them."""
    if torch.is_grad_enabled():
        return _Recomputed.apply(plain, exact, *tensors)
    return exact(*tensors)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Function, exact: Function, *tensors: Any) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*tensors)
        return exact(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        inputs = [
            x.detach().requires_grad_() if needed else x
            for x, needed in zip(ctx.saved_tensors, needs, strict=True)
        ]
        wanted = [x for x, needed in zip(inputs, needs, strict=True) if needed]
        with torch.enable_grad():
            found = iter(torch.autograd.grad(ctx.plain(*inputs), wanted, gradient))
        return None, None, *[next(found) if needed else None for needed in needs]
