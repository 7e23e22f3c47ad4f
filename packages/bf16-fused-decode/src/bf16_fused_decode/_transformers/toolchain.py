"""Telling a machine on which Triton cannot run from a fault of ours."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Iterator

from .request import Unserved


@contextlib.contextmanager
def needing_triton() -> Iterator[None]:
    """The machine is examined only after a failure, since a warm cache needs no compiler."""
    try:
        yield
    except subprocess.CalledProcessError as failure:
        cause = f"Triton's call of {failure.cmd[0]} failed; it needs Python's C headers too"
        raise Unserved(cause) from failure
    except (ImportError, OSError, RuntimeError) as failure:
        if importlib.util.find_spec("triton") is None:
            raise Unserved("Triton is not installed") from failure
        if not any(
            map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])
        ):
            raise Unserved("Triton finds no C compiler; install gcc, or set CC") from failure
        raise
