"""The ops in plain PyTorch, with the same signatures."""

from ._ops.reference import (
    add_rmsnorm,
    decode_attention,
    gated_activation,
    linear,
    rmsnorm,
    rotary_pair,
)

__all__ = [
    "add_rmsnorm",
    "decode_attention",
    "gated_activation",
    "linear",
    "rmsnorm",
    "rotary_pair",
]
