"""The operator behind `linear`, which also runs several layers of one input in a single launch."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, Spec
from . import heuristics, reference

Tensor = torch.Tensor
MOST_ROWS, MOST_LAYERS = 128, 3


def joint_linear(
    states: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    splits: Sequence[int],
    activation: str | None = None,
    out: Tensor | None = None,
    late_bias: bool = False,
    downs: Sequence[Tensor] = (),
) -> Tensor:
    """Up to three layers' results side by side or, with an `activation`, gated: `f(first) * second`.

    The weights share one row stride, and all or none have a bias. A `late_bias` is added to the
    rounded product. LoRA's `downs` are up to three more layers of one width, with no bias or splits.
    """
    if out is None:
        widths = [weight.shape[0] for weight in (*weights, *downs)]
        out = states.new_empty(size=(*states.shape[:-1], widths[0] if activation else sum(widths)))
    call = _JointLinear(states=states, out=out, activation=activation, late_bias=late_bias)
    call.weight_0, call.bias_0, call.splits_0 = weights[0], biases[0], splits[0]
    if len(weights) > 1:
        call.weight_1, call.bias_1, call.splits_1 = weights[1], biases[1], splits[1]
    if len(weights) > 2:
        call.weight_2, call.bias_2, call.splits_2 = weights[2], biases[2], splits[2]
    if downs:
        call.down_0, call.down_1, call.down_2, *_ = *downs, None, None
    _joint_linear.run(call)
    return out


@dataclasses.dataclass(slots=True)
class _JointLinear(Call[T]):
    states: T
    out: Written[T]
    activation: str | None
    late_bias: bool
    weight_0: T | None = None
    bias_0: T | None = None
    splits_0: int = 1
    weight_1: T | None = None
    bias_1: T | None = None
    splits_1: int = 1
    weight_2: T | None = None
    bias_2: T | None = None
    splits_2: int = 1
    down_0: T | None = None
    down_1: T | None = None
    down_2: T | None = None

    def downs(self) -> list[T]:
        return [down for down in (self.down_0, self.down_1, self.down_2) if down is not None]

    def layers(self) -> list[tuple[T, T | None]]:
        weights = (self.weight_0, self.weight_1, self.weight_2)
        pairs = zip(weights, (self.bias_0, self.bias_1, self.bias_2), strict=True)
        return [(weight, bias) for weight, bias in pairs if weight is not None]


def check_layer(states: Spec, weight: Spec, bias: Spec | None) -> None:
    states.require_rows(HALF_DTYPES, states.shape)
    weight.require_rows((states.dtype,), ("N", states.shape[-1]))
    if bias:
        bias.require_rows((states.dtype,), weight.shape[:1])
    rows = math.prod(states.shape[:-1])
    if rows > MOST_ROWS:
        raise ValueError(f"states has {rows} rows; expected at most {MOST_ROWS}")


def _plan(card: Hardware | None, call: _JointLinear[Spec]) -> Plan:
    states, layers, gated = call.states, call.layers(), call.activation is not None
    for weight, bias in layers:
        check_layer(states, weight, bias)
    if call.out.empty:
        return Plan()
    if card is None:
        return Plan([_run_reference])

    *leading, depth = states.shape
    rows, axes = math.prod(leading), range(len(leading))
    width_0, width_1, width_2, *_ = *[weight.shape[0] for weight, _ in layers], 0, 0
    splits = max(call.splits_0, call.splits_1, call.splits_2)
    outputs = width_0 + width_1 + width_2
    tiling = heuristics.linear_tiling(card, rows, outputs, depth, gated, splits)
    widths = [width_0] if gated else [width_0, width_1, width_2]
    rank = call.down_0.shape[0] if call.down_0 else 0
    for down in call.downs():
        down.require_rows((states.dtype,), (rank, depth))
        widths.append(rank)
    launch = Launch(
        _LINEAR,
        (sum(ceil_div(width, tiling.outputs) for width in widths) * ceil_div(rows, tiling.rows),),
        rows=rows,
        **states.leading_sizes(axes),
        chunk_0=ceil_div(depth, 64 * call.splits_0) or 1,
        chunk_1=ceil_div(depth, 64 * call.splits_1) or 1,
        chunk_2=ceil_div(depth, 64 * call.splits_2) or 1,
        state_strides=states.leading_strides(axes),
        weight_stride=max(x.stride(0) for x in (*[weight for weight, _ in layers], *call.downs())),
        width_0=width_0,
        width_1=width_1,
        width_2=width_2,
        rank=rank,
        depth=depth,
        ACTIVATION=call.activation,
        LATE_BIAS=call.late_bias,
        T=tiling,
        **heuristics.launch_options(card, tiling.warps, tiling.stages),
    )
    return Plan([launch])


def _run_reference(call: _JointLinear[Tensor]) -> None:
    parts = [reference.linear(call.states, weight, bias) for weight, bias in call.layers()]
    if call.activation:
        gate, up = parts
        parts = [reference.gated_activation(gate, up, activation=call.activation)]
    torch.cat(parts, dim=-1, out=call.out)


_LINEAR = Kernel(".kernels.linear", "linear", __package__)
_joint_linear = Operator("joint_linear", _JointLinear, _plan)
