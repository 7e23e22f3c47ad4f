"""`rmsnorm` and `add_rmsnorm`."""

import dataclasses
import math

import torch

from .._runtime.arguments import finite, require_choice, require_tensor
from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, LEADING_AXES, Spec
from . import heuristics, reference
from .orders.aten import mean_factor, mean_order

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
    normed = states.new_empty(size=states.shape)
    eps = finite("eps", eps)
    norm_op.run(Norm(states=states, weight=weight, normed=normed, eps=eps, style=style))
    return normed


def add_rmsnorm(
    states: Tensor, residual: Tensor, weight: Tensor, eps: float, *, style: str = "llama"
) -> tuple[Tensor, Tensor]:
    """`(rmsnorm(total), total)`, where `total` is `states + residual` in the input dtype."""
    require_tensor("states", states, *_RANKS)
    require_tensor("residual", residual)
    require_choice("style", style, STYLES)
    normed, summed = states.new_empty(size=states.shape), states.new_empty(size=states.shape)
    norm_op.run(
        Norm(
            states=states, residual=residual, weight=weight, normed=normed, summed=summed,
            eps=finite("eps", eps), style=style,
        )
    )  # fmt: skip
    return normed, summed


@dataclasses.dataclass(slots=True)
class Norm(Call[T]):
    states: T
    weight: T
    normed: Written[T]  # in fp32 it skips the last rounding, which lets a check see the statistic
    eps: float
    style: str
    residual: T | None = None
    summed: Written[T] | None = None
    eager_rows: int | None = None  # whose order it takes, if not its own; 0 for that of a row alone


def _plan(card: Hardware | None, call: Norm[Spec]) -> Plan:
    states = call.states
    *leading, size = states.shape
    states.require_rows(HALF_DTYPES, states.shape)
    call.weight.require_rows((states.dtype,), (size,))
    if call.residual:
        call.residual.require_rows((states.dtype,), states.shape)
    if size > LARGEST_SIZE:
        raise ValueError(f"states has {size} channels; expected at most {LARGEST_SIZE}")
    if states.empty:
        return Plan()
    if card is None:
        return Plan([_run_reference])

    rows, axes = math.prod(leading), range(len(leading))
    summed_rows = rows if call.eager_rows is None else call.eager_rows or 1
    launch = Launch(
        _RMS_NORM,
        (rows,),
        mean_factor=mean_factor(summed_rows, size),
        **states.leading_sizes(axes),
        states_strides=states.leading_strides(axes),
        residual_strides=(call.residual or states).leading_strides(axes),
        SIZE=size,
        BLOCK=power_of_two_above(size),
        STYLE=call.style,
        ORDER=mean_order(summed_rows, size),
        **heuristics.launch_options(card, heuristics.norm_warps(size)),
    )
    return Plan([launch])


def _run_reference(call: Norm[Tensor]) -> None:
    states = call.states
    if call.residual is not None:
        states = torch.add(states, call.residual, out=call.summed)
    call.normed.copy_(reference.rmsnorm(states, call.weight, call.eps, style=call.style))


_RMS_NORM = Kernel(".kernels.norm", "rms_norm", __package__)
norm_op = Operator("rmsnorm", Norm, _plan)
