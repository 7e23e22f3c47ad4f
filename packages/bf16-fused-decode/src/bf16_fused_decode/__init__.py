"""Fused decode ops with eager PyTorch's exact bits."""

from . import _symlinks, reference  # noqa: F401
from .acceleration import Run, accelerate, last_run, restore
from .activation import gated_activation
from .attention import decode_attention
from .linear import find_splits, linear
from .norm import add_rmsnorm, rmsnorm
from .rotary import rotary_pair
from .verification import Verdict, verify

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
