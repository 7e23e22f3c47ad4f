"""Fused decode ops with eager PyTorch's exact bits."""

from . import _symlinks, reference  # noqa: F401
from ._ops.activation import gated_activation
from ._ops.decode_attention import decode_attention
from ._ops.linear import find_splits, linear
from ._ops.norm import add_rmsnorm, rmsnorm
from ._ops.rotary import rotary_pair
from .acceleration import Run, accelerate, last_run, restore
from .logprobs import token_logprobs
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
    "token_logprobs",
    "verify",
]
