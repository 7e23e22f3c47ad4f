"""A CUDA graph made by the driver alone.

Before 2.12, torch marks the default generator for the length of a capture, and any other thread's draw
then raises. Swapping that generator's state would still leave a moment in which a draw fails or repeats.
"""

import ctypes
import functools
import weakref

import torch

from .._runtime import internals

_THREAD_LOCAL = 1  # a mode of capture
_AS_TORCH_DOES = ctypes.c_ulonglong(1 | 8)  # free on launch, and keep the streams' priorities


class DriverGraph:
    """The methods of `torch.cuda.CUDAGraph` that we use, for a step that draws no random number."""

    def capture_begin(self, pool: tuple[int, int], capture_error_mode: str) -> None:
        device, _ = self._pool = torch.cuda.current_device(), pool
        _call("cuStreamBeginCapture_v2", _stream(), _THREAD_LOCAL)
        internals.begin_pool(device, pool)
        weakref.finalize(self, internals.release_pool, device, pool).atexit = False

    def capture_end(self) -> None:
        graph, self._executable = ctypes.c_void_p(), ctypes.c_void_p()
        try:
            _call("cuStreamEndCapture", _stream(), ctypes.byref(graph))
        finally:
            internals.end_pool(*self._pool)
        try:
            _call(
                "cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, _AS_TORCH_DOES
            )
        finally:
            _call("cuGraphDestroy", graph)
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._executable).atexit = False

    def replay(self) -> None:
        _call("cuGraphLaunch", self._executable, _stream())


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream(internals.current_cuda_index()).cuda_stream)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        kind = torch.OutOfMemoryError if status == 2 else RuntimeError
        raise kind(f"{name} failed: {(text.value or b'unknown error').decode()}")
