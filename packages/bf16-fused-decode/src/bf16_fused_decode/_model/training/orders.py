"""Fixed orders for the small sums inside a model's own code: in its norms, routers and the like."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from ..._ops.chained_linear import DTYPE, linear
from ..._ops.gradients import with_gradient_of
from ..._ops.row_sum import row_sum
from ..._runtime.hardware import hardware_for

Tensor = torch.Tensor
Axes = int | Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])
# Whose code runs: "ours", the "model's" in fixed orders, or None for any other.
_running: ContextVar[str | None] = ContextVar("running", default=None)


def in_fixed_orders(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """The module's own forward pass, with ours for each op whose order may follow the rows."""
    if _running.get() == "model's":
        return type(module).forward(module, *arguments, **keywords)
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(_FixedOrders())
        return _as("model's", type(module).forward, module, *arguments, **keywords)


def ours(function: Function) -> Function:
    """Marks a function that fixes its own orders, so that its ops are neither replaced nor watched."""

    @functools.wraps(function)
    def marked(*arguments: Any, **keywords: Any) -> Any:
        if _running.get() == "model's":  # a mode is off while it handles a function
            return handle_torch_function(marked, (), *arguments, **keywords)
        return _as("ours", function, *arguments, **keywords)

    vars(marked)["is_ours"] = True
    return cast(Function, marked)


def ours_is_running() -> bool:
    return _running.get() == "ours"


def _as(owner: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    token = _running.set(owner)
    try:
        return function(*arguments, **keywords)
    finally:
        _running.reset(token)


def _axes(terms: Tensor, dim: Axes) -> list[int]:
    axes = range(terms.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    return sorted(axis % terms.dim() for axis in axes)


class _RowSum(torch.autograd.Function):
    """It keeps no terms, which a router goes on to divide in place."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.shape = rows.shape
        return row_sum(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient[..., None].expand(ctx.shape)


def _sum(terms: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    axes = _axes(terms, dim)
    rows = terms.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    total = _RowSum.apply(rows) if torch.is_grad_enabled() else row_sum(rows)
    for axis in axes if keepdim else ():
        total = total.unsqueeze(axis)
    return total.to(dtype or terms.dtype)


def _count(terms: Tensor, dim: Axes) -> int:
    return torch.Size(terms.shape[axis] for axis in _axes(terms, dim)).numel()


def _mean(terms: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = _sum(terms, dim, keepdim, torch.float32)
    return (total / _count(terms, dim)).to(dtype or terms.dtype)


def _var(
    terms: Tensor, dim: Axes, unbiased: bool = True, keepdim: bool = False,
    correction: float | None = None,
) -> Tensor:  # fmt: skip
    squares = (terms - _mean(terms, dim, True, torch.float32)).square()
    count = _count(terms, dim) - (unbiased if correction is None else correction)
    return (_sum(squares, dim, keepdim) / count).to(terms.dtype)


def _length(
    terms: Tensor, p: Any = 2, dim: Axes = None, keepdim: bool = False, **named: Any
) -> Tensor:
    if named.get("ord", p) not in (2, "fro"):
        raise ValueError("the invariant mode met a vector norm that it has no fixed order for")

    def exact(terms: Tensor) -> Tensor:
        return _sum(terms.square(), dim, keepdim).sqrt()

    # A root has no gradient at 0, where PyTorch's norm has.
    plain = functools.partial(torch.linalg.vector_norm, dim=dim, keepdim=keepdim)
    return with_gradient_of(plain, exact, terms.float()).to(named.get("dtype") or terms.dtype)


def _normalize(terms: Tensor, p: float = 2, dim: Axes = 1, eps: float = 1e-12, **_: Any) -> Tensor:
    return terms / _length(terms, p, dim, True).clamp(min=eps)


def _normed(
    centred: bool, states: Tensor, shape: Sequence[int], weight: Tensor | None,
    bias: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    axes = range(-len(shape), 0)

    def normed(mean: Any, states: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        wide = states.float()
        wide = wide - mean(wide, tuple(axes), True) if centred else wide
        wide = wide * (mean(wide.square(), tuple(axes), True) + eps).rsqrt()
        wide = wide if weight is None else wide * weight
        return (wide if bias is None else wide + bias).to(states.dtype)

    plain, exact = (functools.partial(normed, mean) for mean in (torch.mean, _mean))
    return with_gradient_of(plain, exact, states, weight, bias)


def _layer_norm(
    states: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    return _normed(True, states, normalized_shape, weight, bias, eps)


def _rms_norm(
    states: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:  # fmt: skip
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normed(False, states, normalized_shape, weight, None, eps)


def _softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    weights = (scores.float() - scores.detach().amax(dim, keepdim=True)).exp()
    return (weights / _sum(weights, dim, keepdim=True)).to(dtype or scores.dtype)


def _topk(scores: Tensor, k: int, dim: int = -1, largest: bool = True, **_: Any) -> Any:
    """The first of equal scores wins. Routers change the result in place, so it is a copy."""
    order = scores.argsort(dim=dim, descending=largest, stable=True)
    chosen = order.narrow(dim, 0, k).contiguous()
    return torch.return_types.topk((scores.gather(dim, chosen), chosen))


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A router that computes in fp32 keeps 16 bits of its weight."""
    product = functools.partial(linear, states, dtype=states.dtype, try_cublas=False)
    if states.dtype != torch.float32:
        return product(weight, bias)
    rounded_off = weight.detach() - weight.detach().to(DTYPE)
    return product(weight, bias) + product(rounded_off)


def _addmm(bias: Tensor, states: Tensor, weight: Tensor) -> Tensor:
    return _linear(states, weight.T, bias)


def _matmul(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    if left.shape[-1] == 1:  # with TF32 on, cuBLAS would round the factors in some kernels alone
        return left * right
    if right.dim() != 2:
        raise ValueError("the invariant mode met a batched product that it has no fixed order for")
    if left.dtype != DTYPE:
        return _linear(left, right.T)
    return linear(left, right.T, dtype=out_dtype or DTYPE)


def _complex_product(left: Tensor, right: Tensor) -> Tensor:
    """A compiler may fuse either of a part's two products with their sum."""
    real = left.real * right.real - left.imag * right.imag
    return torch.complex(real, left.real * right.imag + left.imag * right.real)


def _dropout(
    states: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if training and p:
        raise ValueError("the model is in training mode with dropout; call model.eval()")
    return states


_OURS: dict[str, Callable[..., Any]] = {
    **{"sum": _sum, "mean": _mean, "var": _var, "softmax": _softmax, "topk": _topk},
    **{"layer_norm": _layer_norm, "rms_norm": _rms_norm, "normalize": _normalize},
    **{"linear": _linear, "addmm": _addmm, "dropout": _dropout},
    **dict.fromkeys(("norm", "linalg_vector_norm"), _length),
    **dict.fromkeys(("matmul", "__matmul__", "mm"), _matmul),
}
_PRODUCTS = ("mul", "__mul__")


def _has_order(terms: Tensor) -> bool:
    """Integers have none, and a hook's statistics on the CPU need none."""
    return terms.is_floating_point() and hardware_for(terms.device) is not None


class _FixedOrders(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if hasattr(func, "is_ours"):
            return _as("ours", func, *args, **kwargs)
        if name in _OURS and args and _has_order(args[0]):
            return _as("ours", _OURS[name], *args, **kwargs)
        if name in _PRODUCTS and all(isinstance(x, Tensor) and x.is_complex() for x in args):
            return _complex_product(*args)
        return func(*args, **kwargs)
