"""A gated delta net's module on our operator, for the engine and for the trainer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._ops.chained_linear import DTYPE
from .._ops.delta_net import HEAD_SIZES, TAPS, DeltaNet, delta_net_op
from .._runtime.wrappers import class_of
from .base_ops import norm_eps
from .batch import StateLayer

Tensor = torch.Tensor
_CLASSES = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


class Inputs(NamedTuple):
    """Views of the projections; see `DeltaNet`."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor
    steps: Tensor
    rates: Tensor


def delta_net(
    module: Any, project: Callable[..., Sequence[Tensor]], states: Tensor, layer: StateLayer
) -> Tensor:
    inputs = inputs_of(module, project(states, *projections_of(module)))
    mixed = mix(inputs, weights_of(module), norm_eps(module.norm), layer)
    return project(mixed.unflatten(0, states.shape[:2]), module.out_proj)[0]


def is_delta_net(module: Any) -> bool:
    """One of those that our families have."""
    return class_of(module).__name__ in _CLASSES


def why_net_unsupported(module: Any) -> str | None:
    if not {module.head_k_dim, module.head_v_dim} <= set(HEAD_SIZES):
        return "has a head size that is no multiple of 16 up to 256"
    if module.conv_kernel_size not in TAPS:
        return "has a convolution of less than 2 or more than 8 taps"
    if {module.activation, getattr(module.norm, "activation", "silu")} != {"silu"}:
        return "has another activation than silu"
    if class_of(module.conv1d) is not torch.nn.Conv1d or module.conv1d.bias is not None:
        return "has a bias or an adapter on its convolution"
    return None


def projections_of(module: Any) -> list[Any]:
    names = ("qkvz", "ba") if hasattr(module, "in_proj_qkvz") else ("qkv", "z", "b", "a")
    return [getattr(module, f"in_proj_{name}") for name in names]


def inputs_of(module: Any, projected: Sequence[Tensor]) -> Inputs:
    heads, dim, value_dim = module.num_k_heads, module.head_k_dim, module.head_v_dim
    widths = [dim, dim, module.num_v_heads // heads * value_dim]

    def by_head(part: Tensor) -> Tensor:
        return part.flatten(0, -2).unflatten(1, (heads, -1))

    if len(projected) == 2:  # each key head has its parts side by side
        query, key, value, gate = by_head(projected[0]).split([*widths, widths[2]], 2)
        rates, steps = by_head(projected[1]).chunk(2, 2)
    else:
        parts = *projected[0].split([heads * width for width in widths], -1), *projected[1:]
        query, key, value, gate, rates, steps = map(by_head, parts)
    value, gate = (part.unflatten(2, (-1, value_dim)) for part in (value, gate))
    return Inputs(query, key, value, gate, steps, rates)


def weights_of(module: Any) -> list[Tensor]:
    """In the order of `DeltaNet`."""
    weights = module.conv1d.weight[:, 0], module.A_log, module.dt_bias, module.norm.weight
    return [weight.to(DTYPE) for weight in weights]


def mix(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], eps: float, layer: StateLayer
) -> Tensor:
    """`[tokens, Hv * Dv]`"""
    out = inputs[2].new_empty(len(inputs[2]), inputs[2].shape[1:].numel())
    given: list[Any] = [*inputs, *weights, *layer.states, *layer.moves, out, eps]
    delta_net_op.run(DeltaNet(*given))
    return out
