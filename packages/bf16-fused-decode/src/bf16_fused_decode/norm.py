"""`rmsnorm` and `add_rmsnorm`."""

import math
import struct
from typing import Any

import torch

from . import heuristics, reference
from ._runtime.arguments import finite, require_choice, require_tensor
from ._runtime.hardware import Hardware
from ._runtime.integers import power_of_two_above
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, LEADING_AXES, Spec
from .aten_orders import mean_order

Tensor = torch.Tensor
STYLES = ("llama", "olmo", "gemma")
LARGEST_SIZE = 32768  # a row stays in one program's registers
_RANKS = range(1, LEADING_AXES + 2)


def rmsnorm(states: Tensor, weight: Tensor, eps: float, *, style: str = "llama") -> Tensor:
    """Normalise the last axis: `n = x * rsqrt(mean(x * x) + eps)`, in fp32.

    With `r` a rounding to the input dtype, "llama" gives `r(w * r(n))`, "olmo" `r(w * n)` and
    "gemma" `r(n * (1 + w))`.
    """
    require_tensor("states", states, *_RANKS)
    require_choice("style", style, STYLES)
    normed = states.new_empty(states.shape)
    norm_op(states, None, weight, normed, None, finite("eps", eps), style)
    return normed


def add_rmsnorm(
    states: Tensor, residual: Tensor, weight: Tensor, eps: float, *, style: str = "llama"
) -> tuple[Tensor, Tensor]:
    """`(rmsnorm(total), total)`, where `total` is `states + residual` in the input dtype."""
    require_tensor("states", states, *_RANKS)
    require_tensor("residual", residual)
    require_choice("style", style, STYLES)
    normed, summed = states.new_empty(states.shape), states.new_empty(states.shape)
    norm_op(states, residual, weight, normed, summed, finite("eps", eps), style)
    return normed, summed


def _fp32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _prepare(
    card: Hardware | None,
    states: Spec,
    residual: Spec | None,
    weight: Spec,
    normed: Spec,
    summed: Spec | None,
    style: str,
) -> Runner:
    *leading, size = states.shape
    states.require_rows(HALF_DTYPES, states.shape)
    weight.require_rows((states.dtype,), (size,))
    if residual:
        residual.require_rows((states.dtype,), states.shape)
    if size > LARGEST_SIZE:
        raise ValueError(f"states has {size} channels; expected at most {LARGEST_SIZE}")
    if states.empty:
        return do_nothing

    def run_reference(
        states: Any, residual: Any, weight: Any, normed: Any, summed: Any, eps: float
    ) -> None:
        if residual is not None:
            states = torch.add(states, residual, out=summed)
        normed.copy_(reference.rmsnorm(states, weight, eps, style=style))

    if card is None:
        return run_reference
    from ._runtime.launch import Launch
    from .kernels.norm import rms_norm

    rows, axes = math.prod(leading), range(len(leading))
    sizes, strides = states.leading(axes)
    order = mean_order(rows, size)
    return Launch(
        rms_norm,
        (rows,),
        mean_factor=_fp32(rows) / _fp32(rows * size),  # as ATen computes 1 / size
        **sizes,
        states_strides=strides,
        residual_strides=(residual or states).leading(axes)[1],
        SIZE=size,
        BLOCK=power_of_two_above(size),
        STYLE=style,
        WIDTH=order.width,
        HEIGHT=order.height,
        VECTORISED=order.vectorised,
        **heuristics.launch_options(card, heuristics.norm_warps(size)),
    )


# An fp32 `normed` skips the last rounding, which lets a check see the row's statistic.
norm_op = Operator(
    "bf16_fused_decode::rmsnorm",
    "Tensor states, Tensor? residual, Tensor weight, Tensor(a!) normed, Tensor(b!)? summed, "
    "float eps, str style",
    _prepare,
)
