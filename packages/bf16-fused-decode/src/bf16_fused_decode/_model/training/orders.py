"""Fixed orders for the small sums inside a model's routers and rotary tables."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._ops.chained_linear import DTYPE, linear
from ..._runtime.integers import power_of_two_above

Tensor = torch.Tensor


def in_fixed_orders(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """The module's own forward pass, with ours for each op whose order may follow the rows."""
    with _FixedOrders():
        return type(module).forward(module, *arguments, **keywords)


def _sum(terms: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    folded, size = terms.movedim(dim, -1).float(), terms.shape[dim]
    folded = torch.nn.functional.pad(folded, (0, power_of_two_above(size) - size))
    while folded.shape[-1] > 1:
        folded = torch.add(*folded.chunk(2, -1))
    total = folded.movedim(-1, dim).to(terms.dtype)
    return total if keepdim else total.squeeze(dim)


def _softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    weights = (scores.float() - scores.detach().amax(dim, keepdim=True)).exp()
    return (weights / _sum(weights, dim, keepdim=True)).to(dtype or scores.dtype)


def _topk(scores: Tensor, k: int, dim: int = -1, **_: Any) -> Any:
    """The first of equal scores wins. Routers change the result in place, so it is a copy."""
    chosen = scores.argsort(dim=dim, descending=True, stable=True).narrow(dim, 0, k).contiguous()
    return torch.return_types.topk((scores.gather(dim, chosen), chosen))


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A router that computes in fp32 keeps 16 bits of its weight."""
    product = functools.partial(linear, states, dtype=states.dtype, try_cublas=False)
    if states.dtype != torch.float32:
        return product(weight, bias)
    rounded_off = weight.detach() - weight.detach().to(DTYPE)
    return product(weight, bias) + product(rounded_off)


def _outer_product(column: Tensor, row: Tensor) -> Tensor:
    """With TF32 on, cuBLAS would round the factors in some of its kernels alone."""
    if column.shape[-1] != 1:
        raise ValueError("the invariant mode met a product that it has no fixed order for")
    return column * row


_OURS: dict[str, Callable[..., Any]] = {
    **{"sum": _sum, "softmax": _softmax, "topk": _topk, "linear": _linear},
    **dict.fromkeys(("matmul", "__matmul__"), _outer_product),
}


class _FixedOrders(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _OURS.get(func.__name__, func)(*args, **(kwargs or {}))
