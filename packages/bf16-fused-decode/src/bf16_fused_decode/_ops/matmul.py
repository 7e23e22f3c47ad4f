"""The operator for a linear layer of any number of rows, summed in one chain."""

import dataclasses

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, Spec
from . import heuristics

Tensor = torch.Tensor
_MATMUL = Kernel(".kernels.matmul", "chained_matmul", __package__)


def chained_matmul(
    states: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`[rows, N]` in `dtype`, from `states [rows, K]` and `weight [N, K]` with any strides."""
    out = states.new_empty(size=(len(states), len(weight)), dtype=dtype)
    _matmul.run(_Matmul(states, weight, bias, out))
    return out


@dataclasses.dataclass(slots=True)
class _Matmul(Call[T]):
    states: T
    weight: T
    bias: T | None
    out: Written[T]


def _plan(card: Hardware | None, call: _Matmul[Spec]) -> Plan:
    card, (width, depth) = heuristics.needed(card), call.weight.shape
    call.weight.require_dtype(*HALF_DTYPES)
    call.states.require_rows((call.weight.dtype,), ("rows", depth))
    if call.bias:
        call.bias.require_rows((call.weight.dtype,), (width,))
    if call.out.empty:
        return Plan()
    rows = call.states.shape[0]
    tiling = heuristics.matmul_tiling(card, rows, width)
    launch = Launch(
        _MATMUL, (ceil_div(rows, tiling.rows) * ceil_div(width, tiling.outputs),), rows=rows,
        width=width, depth=depth, state_stride=call.states.stride(0),
        weight_strides=call.weight.strides, T=tiling,
        **heuristics.launch_options(card, tiling.warps, tiling.stages),
    )  # fmt: skip
    return Plan([launch])


_matmul = Operator("chained_matmul", _Matmul, _plan)
