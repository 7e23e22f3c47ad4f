"""Telling a machine on which Triton cannot run from a fault of ours."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Iterator

from .._compat.request import Unsupported


@contextlib.contextmanager
def needing_triton() -> Iterator[None]:
    """The machine is examined only after a failure, since a warm cache needs no compiler."""
    try:
        yield
    except subprocess.CalledProcessError as failure:
        cause = f"Triton's call of {failure.cmd[0]} failed; it needs Python's C headers too"
        raise Unsupported(cause) from failure
    except (ImportError, OSError, RuntimeError) as failure:
        if importlib.util.find_spec("triton") is None:
            raise Unsupported("Triton is not installed") from failure
        if not any(
            map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])
        ):
            raise Unsupported("Triton finds no C compiler; install gcc, or set CC") from failure
        raise
