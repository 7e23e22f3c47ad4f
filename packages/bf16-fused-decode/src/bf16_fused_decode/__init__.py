"""Fused decode ops with eager PyTorch's exact bits."""

from . import reference
from .activation import gated_activation
from .attention import decode_attention
from .cublas_splits import find_splits
from .linear import linear
from .norm import add_rmsnorm, rmsnorm
from .rotary import rotary_pair

__all__ = [
    "add_rmsnorm",
    "decode_attention",
    "find_splits",
    "gated_activation",
    "linear",
    "reference",
    "rmsnorm",
    "rotary_pair",
]
