"""The operators around a mixture of experts' products. Their tensors are contiguous."""

import dataclasses

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from . import heuristics

Tensor = torch.Tensor
_CHOOSE = Kernel(".kernels.routing", "choose_experts", __package__)
_SUM = Kernel(".kernels.routing", "sum_experts", __package__)
_MOST_EXPERTS, _MOST_CHOSEN, _SUMMED_COLUMNS = 1024, 32, 256


def choose_experts(
    logits: Tensor, top: int, normalised: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The weights and the indices `[rows, top]` of the largest entries of an fp32 softmax."""
    weights = logits.new_empty(size=(len(logits), top), dtype=dtype)
    chosen = torch.empty_like(weights, dtype=torch.int64)
    _choose.run(_Choose(logits.contiguous(), weights, chosen, normalised))
    return weights, chosen


def sum_experts(results: Tensor, dtype: torch.dtype) -> Tensor:
    """`results.sum(1)`, added in fp32."""
    out = results.new_empty(size=results.shape[::2], dtype=dtype)
    _sum.run(_Sum(results.contiguous(), out))
    return out


@dataclasses.dataclass(slots=True)
class _Choose(Call[T]):
    logits: T
    weights: Written[T]
    chosen: Written[T]
    normalised: bool


@dataclasses.dataclass(slots=True)
class _Sum(Call[T]):
    results: T
    out: Written[T]


def _plan_choice(card: Hardware | None, call: _Choose[Spec]) -> Plan:
    (rows, experts), top = call.logits.shape, call.chosen.shape[1]
    if not (experts <= _MOST_EXPERTS and 1 <= top <= min(_MOST_CHOSEN, experts)):
        raise ValueError(
            f"{top} of {experts} experts; expected up to {_MOST_CHOSEN} of {_MOST_EXPERTS}"
        )
    launch = Launch(
        _CHOOSE, (rows,), EXPERTS=experts, BLOCK=max(power_of_two_above(experts), 32), TOP=top,
        NORMALISED=call.normalised, **heuristics.launch_options(heuristics.needed(card), warps=1),
    )  # fmt: skip
    return Plan([launch])


def _plan_sum(card: Hardware | None, call: _Sum[Spec]) -> Plan:
    rows, top, width = call.results.shape
    launch = Launch(
        _SUM, (rows * ceil_div(width, _SUMMED_COLUMNS),), width=width, TOP=top,
        BLOCK=_SUMMED_COLUMNS, **heuristics.launch_options(heuristics.needed(card), warps=2),
    )  # fmt: skip
    return Plan([launch])


_choose = Operator("choose_experts", _Choose, _plan_choice)
_sum = Operator("sum_experts", _Sum, _plan_sum)
