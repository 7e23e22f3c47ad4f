"""transformers' `generate` on the fused kernels. transformers is imported only when used."""

from .acceleration import Run, accelerate, last_run, restore
from .verification import Verdict, verify

__all__ = ["Run", "Verdict", "accelerate", "last_run", "restore", "verify"]
