"""Linear layers in one chain of bf16 products: through our kernels, or cuBLAS where it has that."""

from typing import Any

import torch

from .joint_linear import MOST_ROWS, joint_linear
from .matmul import chained_matmul
from .orders.cublas import BEST_ALIGNMENT, cublas_has_one_chain

Tensor = torch.Tensor
DTYPE = torch.bfloat16


def linear(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = DTYPE,
    try_cublas: bool = True,
) -> Tensor:
    """An fp32 weight is rounded first, and autocast changes nothing.

    Trying cuBLAS costs a product and a sync for each new number of rows.
    """
    given = (
        states.to(DTYPE).contiguous(),
        weight.to(DTYPE),
        None if bias is None else bias.to(DTYPE),
    )
    return (_Linear.apply if torch.is_grad_enabled() else _of_any_axes)(*given, dtype, try_cublas)


def _of_any_axes(states: Tensor, weight: Tensor, *others: Any) -> Tensor:
    """It returns no view, on which a change in place would drop FSDP's hook."""
    out = chained_product(states.view(-1, states.shape[-1]), weight, *others)
    return out.resize_(*states.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, *others: Any) -> Tensor:
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return _of_any_axes(states, weight, *others)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), gradient = ctx.saved_tensors, gradient.to(DTYPE)
        of_states, of_weight, of_bias = ctx.needs_input_grad[:3]
        rows = gradient.reshape(-1, len(weight))
        return (
            gradient @ weight if of_states else None,
            rows.T @ states.view(-1, weight.shape[1]) if of_weight else None,
            rows.sum(0) if of_bias else None,
            None,
            None,
        )


def chained_product(
    states: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, try_cublas: bool = True
) -> Tensor:
    """Of contiguous `states [rows, K]`."""
    if dtype == weight.dtype and weight.is_contiguous():
        if len(states) <= MOST_ROWS:
            return joint_linear(states, [weight], [bias], [1])
        tried = try_cublas and states.is_cuda and states.data_ptr() % BEST_ALIGNMENT == 0
        if tried and cublas_has_one_chain(len(states), weight, bias):
            with torch.autocast("cuda", enabled=False):
                return torch.nn.functional.linear(states, weight, bias)
    return chained_matmul(states, weight, bias, dtype)
