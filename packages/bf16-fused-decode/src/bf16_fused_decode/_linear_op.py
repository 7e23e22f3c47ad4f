"""The operator behind `linear`, which also runs several layers of one input in a single launch."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from . import heuristics, reference
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, Spec

Tensor = torch.Tensor
MOST_ROWS = 16
_MOST_LAYERS = 3


def joint_linear(
    states: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    splits: Sequence[int],
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The layers' results side by side or, with an `activation`, gated: `f(first) * second`.

    The weights share one row stride, and all or none have a bias.
    """
    if out is None:
        width = len(weights[0]) if activation else sum(map(len, weights))
        out = states.new_empty((*states.shape[:-1], width))
    absent = (None,) * (_MOST_LAYERS - len(weights))
    all_splits = (*splits, *[1] * len(absent))
    _linear_op(states, *weights, *absent, *biases, *absent, out, *all_splits, activation)
    return out


def check_layer(states: Spec, weight: Spec, bias: Spec | None) -> None:
    states.require_rows(HALF_DTYPES, states.shape)
    weight.require_rows((states.dtype,), ("N", states.shape[-1]))
    if bias:
        bias.require_rows((states.dtype,), weight.shape[:1])
    rows = math.prod(states.shape[:-1])
    if rows > MOST_ROWS:
        raise ValueError(f"states has {rows} rows; expected at most {MOST_ROWS}")


def _prepare(
    card: Hardware | None, states: Spec, out: Spec, activation: str | None, **layers: Any
) -> Runner:
    suffixes = ("", "_1", "_2")
    weights: list[Spec] = [layers[f"weight{n}"] for n in suffixes if layers[f"weight{n}"]]
    for weight, suffix in zip(weights, suffixes, strict=False):
        check_layer(states, weight, layers[f"bias{suffix}"])
    if out.empty:
        return do_nothing

    def run_reference(states: Tensor, *tensors: Any) -> None:
        parts = [reference.linear(states, tensors[n], tensors[3 + n]) for n in range(len(weights))]
        if activation:
            parts = [reference.gated_activation(parts[0], parts[1], activation=activation)]
        torch.cat(parts, dim=-1, out=tensors[-1])

    if card is None:
        return run_reference
    from ._runtime.launch import Launch
    from .kernels.linear import linear

    *leading, depth = states.shape
    rows = math.prod(leading)
    widths = [weight.shape[0] for weight in weights] + [0] * (_MOST_LAYERS - len(weights))
    tiling = heuristics.linear_tiling(card, rows, sum(widths), depth, activation is not None)
    sizes, strides = states.leading(range(len(leading)))
    return Launch(
        linear,
        (sum(ceil_div(width, tiling.outputs) for width in (widths[:1] if activation else widths)),),
        rows=rows,
        **sizes,
        **{
            f"chunk_{layer}": max(ceil_div(depth, 64 * layers[f"splits{suffix}"]), 1)
            for layer, suffix in enumerate(suffixes)
        },
        state_strides=strides,
        weight_stride=max(weight.stride(0) for weight in weights),
        **{f"width_{layer}": width for layer, width in enumerate(widths)},
        depth=depth,
        ACTIVATION=activation,
        T=tiling,
        **heuristics.launch_options(card, tiling.warps, tiling.stages),
    )


_linear_op = Operator(
    "bf16_fused_decode::joint_linear",
    "Tensor states, Tensor weight, Tensor? weight_1, Tensor? weight_2, "
    "Tensor? bias, Tensor? bias_1, Tensor? bias_2, Tensor(a!) out, "
    "int splits, int splits_1, int splits_2, str? activation",
    _prepare,
)
