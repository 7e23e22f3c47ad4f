"""Linear layers in one chain of bf16 products: through our kernels, or cuBLAS where it has that."""

import functools
from typing import Any

import torch

from .._joint_linear import MOST_ROWS, joint_linear
from .._matmul_op import chained_matmul
from .._orders.cancelling import cancel_along, seeded_normal
from .._orders.cublas import blas_settings

Tensor = torch.Tensor
DTYPE = torch.bfloat16
_COMPARED_OUTPUTS = 1 << 26  # at once


def linear(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = DTYPE,
    try_cublas: bool = True,
) -> Tensor:
    """An fp32 adapter is rounded first, as autocast would, so that autocast changes nothing.

    Trying cuBLAS costs two products and a sync for each new number of rows.
    """
    rows = states.to(DTYPE).reshape(-1, states.shape[-1]).contiguous()
    given = rows, weight.to(DTYPE), None if bias is None else bias.to(DTYPE), dtype, try_cublas
    out = _Linear.apply(*given) if torch.is_grad_enabled() else _product(*given)
    return out.view(*states.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, *others: Any) -> Tensor:
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return _product(states, weight, *others)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), gradient = ctx.saved_tensors, gradient.to(DTYPE)
        of_states, of_weight, of_bias = ctx.needs_input_grad[:3]
        return (
            gradient @ weight if of_states else None,
            gradient.T @ states if of_weight else None,
            gradient.sum(0) if of_bias else None,
            None,
            None,
        )


def _product(
    states: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, try_cublas: bool
) -> Tensor:
    if dtype == DTYPE and weight.is_contiguous():
        if len(states) <= MOST_ROWS:
            return joint_linear(states, [weight], [bias], [1])
        # Alignment chooses among cuBLAS's kernels, and the trial's tensors have the best.
        aligned = not any(x.data_ptr() % 256 for x in (states, weight, bias) if x is not None)
        if try_cublas and aligned and states.is_cuda:
            problem = len(states), *weight.shape, bias is not None, states.device
            if _cublas_has_one_chain(*problem, blas_settings(DTYPE)):
                return torch.nn.functional.linear(states, weight, bias)
    return chained_matmul(states, weight, bias, dtype)


@functools.lru_cache(4096)
def _cublas_has_one_chain(
    rows: int, width: int, depth: int, biased: bool, device: torch.device, _settings: object
) -> bool:
    """Every output is compared, as cuBLAS may split the sums of only some tiles."""
    normal = seeded_normal(DTYPE, device)
    states, weight = normal(rows, depth), normal(width, depth)
    cancel_along(-1, states, weight)
    bias = 1e-4 * normal(width) if biased else None
    block = max(_COMPARED_OUTPUTS // width, 1)
    theirs = torch.nn.functional.linear(states, weight, bias).split(block)
    ours = (chained_matmul(part, weight, bias, DTYPE) for part in states.split(block))
    return all(map(torch.equal, ours, theirs))
