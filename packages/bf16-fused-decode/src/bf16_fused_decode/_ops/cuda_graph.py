"""A step as a CUDA graph, which replays on a side stream so that the host can sync meanwhile."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

from .._runtime.internals import DRIVER_GRAPHS
from .driver_graph import DriverGraph

Result = TypeVar("Result")
_new_graph: Callable[[], Any] = DriverGraph if DRIVER_GRAPHS else torch.cuda.CUDAGraph
_capturing = threading.RLock()  # whatever reaches a side stream during a capture would join it


class CudaGraph(Generic[Result]):
    """`step` must have run before. Each replay overwrites `result`.

    A graph may share the memory of a `sibling`. A replay of either then overwrites both results.
    """

    def __init__(
        self,
        step: Callable[[], Result],
        device: torch.device,
        sibling: "CudaGraph[Any] | None" = None,
    ) -> None:
        self._sibling_pool: Any = sibling and sibling.pool
        stream = self._stream = _side_stream(device, 0)
        self._ready, self._finished = torch.cuda.Event(), torch.cuda.Event()
        current, self._launched = torch.cuda.current_stream(), False
        # `torch.cuda.graph` would always collect garbage and empty the allocator, which takes longer.
        with _capturing, torch.cuda.stream(stream), _without_garbage_collection():
            stream.wait_stream(current)
            torch.cuda.current_blas_handle()  # else the workspace would pin this graph's pool
            try:
                self._record(step)
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()  # a capture cannot take back the allocator's cached blocks
                self._record(step)

    def _record(self, step: Callable[[], Result]) -> None:
        self._graph = _new_graph()
        torch.clear_autocast_cache()  # a cast weight must be made inside the graph, and stay there
        self.pool: Any = self._sibling_pool or torch.cuda.graph_pool_handle()
        self._graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            self.result = step()
        finally:
            torch.clear_autocast_cache()
            try:
                self._graph.capture_end()
            except RuntimeError:
                _leave_capture_mode()
                raise

    def launch(self) -> None:
        """Always on one stream, since all graphs share its cuBLAS workspace."""
        stream, current = self._stream, torch.cuda.current_stream(self._stream.device_index)
        with _capturing:
            self._ready.record(current)
            self._ready.wait(stream)
            try:
                torch.cuda.set_stream(stream)  # the context manager's time would show in a step
                self._graph.replay()
            finally:
                torch.cuda.set_stream(current)
            self._finished.record(stream)
        self._launched = True

    def join(self) -> bool:
        """Order the current stream after a launch; say whether there was one."""
        launched, self._launched = self._launched, False
        if launched:
            self._finished.wait(torch.cuda.current_stream(self._stream.device_index))
        return launched


def _leave_capture_mode() -> None:
    """After a capture that CUDA gave up, torch draws no random number until one succeeds."""
    graph = _new_graph()
    graph.capture_begin(torch.cuda.graph_pool_handle(), capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    graph.capture_end()


@contextlib.contextmanager
def forked(device: torch.device, branch: int) -> Iterator[Callable[[], None]]:
    """Run the block beside what follows it. It gives the function that waits for the block's work."""
    if device.type != "cuda":
        yield lambda: None
        return
    stream, finished = _side_stream(device, branch), torch.cuda.Event()
    with _capturing:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield finished.wait
            finished.record()


def wait_for_graphs(device: torch.device) -> None:
    """Order the current stream after every replay, even one whose launch was interrupted."""
    if device.type == "cuda":
        with _capturing:
            torch.cuda.current_stream().wait_stream(_side_stream(device, 0))


@functools.cache
def _side_stream(device: torch.device, branch: int) -> torch.cuda.Stream:
    """Few for all graphs: cuBLAS keeps a workspace for each stream that it has seen, for good.

    Branches have small kernels, which should not queue behind the trunk's.
    """
    return torch.cuda.Stream(device, priority=-1 if branch else 0)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection may destroy another graph, which ends a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
