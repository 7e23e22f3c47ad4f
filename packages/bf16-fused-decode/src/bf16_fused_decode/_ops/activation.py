"""`gated_activation`."""

import dataclasses
import math

import torch

from .._runtime.arguments import require_choice, require_tensor
from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, LEADING_AXES, Spec
from . import heuristics, reference

Tensor = torch.Tensor
ACTIVATIONS = ("silu", "gelu_tanh")
_BLOCK = 1024  # four warps, with 16 bytes for each thread


def gated_activation(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """`r(r(f(gate)) * up)`, where `f` is "silu" or "gelu_tanh" and `r` rounds to the input dtype."""
    require_tensor("gate", gate, *range(1, LEADING_AXES + 2))
    require_choice("activation", activation, ACTIVATIONS)
    out = gate.new_empty(size=gate.shape)
    _activation.run(_Activation(gate=gate, up=up, out=out, activation=activation))
    return out


@dataclasses.dataclass(slots=True)
class _Activation(Call[T]):
    gate: T
    up: T
    out: Written[T]
    activation: str


def _plan(card: Hardware | None, call: _Activation[Spec]) -> Plan:
    gate = call.gate
    gate.require_rows(HALF_DTYPES, gate.shape)
    call.up.require_rows((gate.dtype,), gate.shape)
    if gate.empty:
        return Plan()
    if card is None:
        return Plan([_run_reference])

    *leading, size = gate.shape
    axes = range(len(leading))
    launch = Launch(
        _GATED_ACTIVATION,
        (math.prod(leading) * ceil_div(size, _BLOCK),),
        size=size,
        **gate.leading_sizes(axes),
        gate_strides=gate.leading_strides(axes),
        up_strides=call.up.leading_strides(axes),
        ACTIVATION=call.activation,
        BLOCK=_BLOCK,
        **heuristics.launch_options(card, warps=4),
    )
    return Plan([launch])


def _run_reference(call: _Activation[Tensor]) -> None:
    call.out.copy_(reference.gated_activation(call.gate, call.up, activation=call.activation))


_GATED_ACTIVATION = Kernel(".kernels.activation", "gated_activation", __package__)
_activation = Operator("gated_activation", _Activation, _plan)
