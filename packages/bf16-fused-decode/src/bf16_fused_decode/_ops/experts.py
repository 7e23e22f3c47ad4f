"""The operator for a mixture of experts' two products."""

import dataclasses

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec
from . import heuristics

Tensor = torch.Tensor
_EXPERT_LINEAR = Kernel(".kernels.experts", "expert_linear", __package__)


def expert_linear(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    chosen: Tensor,
    *,
    activation: str | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """`[pairs, N]` from `weight [experts, N, K]`, for the experts in `chosen [pairs]`.

    Consecutive pairs share a row of `states`. With an `activation`, the two halves of N are gate
    and up. `bias [experts, N]` and then `factors [pairs]` each apply to a rounded result.
    """
    dtype = states.dtype if factors is None else torch.promote_types(states.dtype, factors.dtype)
    width = weight.shape[1] // 2 if activation else weight.shape[1]
    out = states.new_empty(size=(len(chosen), width), dtype=dtype)
    _expert_linear.run(_ExpertLinear(states, weight, bias, chosen, factors, out, activation))
    return out


@dataclasses.dataclass(slots=True)
class _ExpertLinear(Call[T]):
    states: T
    weight: T
    bias: T | None
    chosen: T
    factors: T | None
    out: Written[T]
    activation: str | None


def _plan(card: Hardware | None, call: _ExpertLinear[Spec]) -> Plan:
    card = heuristics.needed(card)
    states, weight, (pairs, width) = call.states, call.weight, call.out.shape
    weight.require_dtype(*HALF_DTYPES)
    experts, _, depth = weight.shape
    states.require_rows((weight.dtype,), ("rows", depth))
    call.chosen.require_rows(INDEX_DTYPES, (pairs,))
    if call.factors:
        call.factors.require_rows((weight.dtype, torch.float32), (pairs,))
    if call.bias:
        call.bias.require_rows((weight.dtype,), (experts, width))
    transposed = weight.strides[2] != 1
    if (transposed and weight.strides[1] != 1) or (call.bias and call.bias.strides[0] != width):
        raise ValueError("the experts' weights or biases are not dense")
    tiling = heuristics.expert_tiling(card, transposed, call.activation is not None)
    launch = Launch(
        _EXPERT_LINEAR,
        (pairs * ceil_div(width, tiling.outputs),),
        experts=experts,
        pairs_per_row=pairs // states.shape[0],
        width=width,
        depth=depth,
        state_stride=states.stride(0),
        expert_stride=weight.stride(0),
        weight_stride=weight.strides[2 if transposed else 1],
        ACTIVATION=call.activation,
        TRANSPOSED=transposed,
        T=tiling,
        **heuristics.launch_options(card, tiling.warps, tiling.stages),
    )
    return Plan([launch])


_expert_linear = Operator("expert_linear", _ExpertLinear, _plan)
