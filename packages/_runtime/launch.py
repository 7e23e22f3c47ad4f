"""A kernel launch with everything fixed but its pointers and floats."""

from typing import Any

import torch
import triton
from triton.runtime import driver

from .spec import FP8_DTYPES

# Calling a compiled kernel directly halves the host time, but it is no public interface.
_DIRECT_LAUNCH = triton.__version__.split(".")[:2] in [["3", str(minor)] for minor in range(6, 10)]


class Launch:
    """`fixed` names the kernel's trailing parameters and Triton's launch options.

    A call gives the leading parameters. Their dtypes, alignment and device must be those of the
    first call, which `Operator`'s cache key ensures. FP8 tensors reach the kernel as uint8,
    because sm_80 cannot compile a pointer to e4m3.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], **fixed: Any) -> None:
        self._kernel = kernel
        self._grid = (*grid, 1, 1)[:3]
        self._fixed = {"enable_fp_fusion": True, **fixed}  # Triton's default is changing
        self._trailing = tuple(fixed[name] for name in kernel.arg_names if name in fixed)
        self._direct: tuple[Any, ...] | None = None

    def __call__(self, *leading: Any) -> None:
        if self._direct is None or self._direct[0].calls:
            self._launch_through_triton(leading)
            return
        _, run, current_stream, device, handles = self._direct
        run(*self._grid, current_stream(device), *handles, *leading, *self._trailing)

    def _launch_through_triton(self, leading: tuple[Any, ...]) -> None:
        as_bytes = [
            value.view(torch.uint8) if getattr(value, "dtype", None) in FP8_DTYPES else value
            for value in leading
        ]
        compiled = self._kernel[self._grid](*as_bytes, **self._fixed)
        profiler_hooks = triton.knobs.runtime.launch_enter_hook
        # The interpreter compiles nothing.
        if compiled is not None and _DIRECT_LAUNCH and hasattr(profiler_hooks, "calls"):
            self._direct = (
                profiler_hooks,
                compiled.run,
                driver.active.get_current_stream,
                driver.active.get_current_device(),
                (compiled.function, compiled.packed_metadata, None, None, None),
            )
