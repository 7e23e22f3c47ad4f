"""`gated_activation`."""

import math

import torch

from . import heuristics, reference
from ._runtime.arguments import require_choice, require_tensor
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, LEADING_AXES, Spec

Tensor = torch.Tensor
ACTIVATIONS = ("silu", "gelu_tanh")
_BLOCK = 1024  # four warps, with 16 bytes for each thread


def gated_activation(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """`r(r(f(gate)) * up)`, where `f` is "silu" or "gelu_tanh" and `r` rounds to the input dtype."""
    require_tensor("gate", gate, *range(1, LEADING_AXES + 2))
    require_choice("activation", activation, ACTIVATIONS)
    out = gate.new_empty(gate.shape)
    _activation_op(gate, up, out, activation)
    return out


def _prepare(card: Hardware | None, gate: Spec, up: Spec, out: Spec, activation: str) -> Runner:
    gate.require_rows(HALF_DTYPES, gate.shape)
    up.require_rows((gate.dtype,), gate.shape)
    if gate.empty:
        return do_nothing

    def run_reference(gate: Tensor, up: Tensor, out: Tensor) -> None:
        out.copy_(reference.gated_activation(gate, up, activation=activation))

    if card is None:
        return run_reference
    from ._runtime.launch import Launch
    from .kernels.activation import gated_activation as kernel

    *leading, size = gate.shape
    sizes, strides = gate.leading(range(len(leading)))
    return Launch(
        kernel,
        (math.prod(leading) * ceil_div(size, _BLOCK),),
        size=size,
        **sizes,
        gate_strides=strides,
        up_strides=up.leading(range(len(leading)))[1],
        ACTIVATION=activation,
        BLOCK=_BLOCK,
        **heuristics.launch_options(card, warps=4),
    )


_activation_op = Operator(
    "bf16_fused_decode::gated_activation",
    "Tensor gate, Tensor up, Tensor(a!) out, str activation",
    _prepare,
)
