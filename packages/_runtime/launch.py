"""A kernel launch with everything fixed but its pointers and floats."""

import functools
from typing import Any

import torch
import triton
from triton.runtime import driver

from .spec import FP8_DTYPES

# Calling a compiled kernel directly halves the host time, but it is no public interface.
_VERSION = ".".join(triton.__version__.split(".")[:2])
_DIRECT_LAUNCH = _VERSION in ("3.6", "3.7", "3.8", "3.9")


def _entry(compiled: Any) -> tuple[Any, tuple[Any, ...]]:
    """What to call, and its arguments between the stream and the kernel's own."""
    launcher, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    bare = _VERSION == "3.6" and hasattr(launcher, "launch")
    if bare and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        # The Python around this function only allocates Triton's own scratch.
        flags = (launcher.launch_cooperative_grid, launcher.launch_pdl)
        return launcher.launch, (compiled.function, *flags, None, None, *metadata)
    return launcher, (compiled.function, *metadata)


class Launch:
    """`fixed` names the kernel's trailing parameters and Triton's launch options.

    A call gives the leading parameters. Their dtypes, alignment and device must be those of the
    first call, which `Operator`'s cache key ensures. FP8 tensors reach the kernel as uint8,
    because sm_80 cannot compile a pointer to e4m3. Once `takes_addresses` is true, an address may
    stand for a tensor.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], /, **fixed: Any) -> None:
        self._kernel = kernel
        self._grid = (*grid, 1, 1)[:3]
        self._fixed = {"enable_fp_fusion": True, **fixed}  # Triton's default is changing
        self._trailing = tuple(fixed[name] for name in kernel.arg_names if name in fixed)
        self.takes_addresses = False

    def __call__(self, *leading: Any) -> None:
        if self.takes_addresses:
            self.repeat(self.current_stream(), leading)
        else:
            self._compile_and_launch(leading)

    def repeat(self, stream: int, leading: tuple[Any, ...]) -> None:
        """A call once `takes_addresses` is true, for a caller that has asked `current_stream`."""
        if self._profiler_hooks:
            self._compiled[self._grid](*leading, *self._trailing)
        else:
            self._run(*self._grid, stream, *self._handles, *leading, *self._trailing)

    def _compile_and_launch(self, leading: tuple[Any, ...]) -> None:
        as_bytes = [
            value.view(torch.uint8) if getattr(value, "dtype", None) in FP8_DTYPES else value
            for value in leading
        ]
        compiled = self._kernel[self._grid](*as_bytes, **self._fixed)
        hooks = getattr(triton.knobs.runtime.launch_enter_hook, "calls", None)
        # The interpreter compiles nothing.
        if compiled is not None and _DIRECT_LAUNCH and hooks is not None:
            self._compiled, self._profiler_hooks = compiled, hooks
            self._run, self._handles = _entry(compiled)
            device = driver.active.get_current_device()
            self.current_stream = functools.partial(driver.active.get_current_stream, device)
            self.takes_addresses = True
