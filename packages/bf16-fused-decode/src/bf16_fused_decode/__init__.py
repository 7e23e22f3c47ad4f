"""Fused decode ops with eager PyTorch's exact bits."""

from . import reference
from .activation import gated_activation
from .attention import decode_attention
from .cublas_splits import find_splits
from .generation import Run, Verdict, accelerate, last_run, restore, verify
from .linear import linear
from .norm import add_rmsnorm, rmsnorm
from .rotary import rotary_pair

__version__ = "0.1.0"
__all__ = [
    "Run",
    "Verdict",
    "accelerate",
    "add_rmsnorm",
    "decode_attention",
    "find_splits",
    "gated_activation",
    "last_run",
    "linear",
    "reference",
    "restore",
    "rmsnorm",
    "rotary_pair",
    "verify",
]
