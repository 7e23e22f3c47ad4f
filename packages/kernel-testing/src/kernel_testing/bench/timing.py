"""Device time from graph replays, and host time from eager calls."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
_ROTATED_BYTES = 400e6  # eight times an H100's L2
_MOST_SETS = 64
_REPLAYS = 11


def input_sets(size: int) -> int:
    """How many inputs of `size` bytes to rotate over, so that large reads miss the L2."""
    return min(_MOST_SETS, math.ceil(_ROTATED_BYTES / max(size, 1)))


class TimedGraph:
    """A CUDA graph that runs `calls` in rotation."""

    def __init__(self, calls: Sequence[Call], least_calls: int = 16) -> None:
        self._sequence = list(calls) * math.ceil(least_calls / len(calls))
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for call in calls:
                call()
            self._stream.synchronize()
            self._graph.capture_begin()
            try:
                for call in self._sequence:
                    call()
            finally:
                self._graph.capture_end()

    def times_us(self, replays: int) -> list[float]:
        """Microseconds a call, in each of so many replays."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        with torch.cuda.stream(self._stream):
            for event in events:
                self._graph.replay()
                event.record()
            self._stream.synchronize()
        return [
            1e3 * a.elapsed_time(b) / len(self._sequence) for a, b in itertools.pairwise(events)
        ]


def graph_time_us(calls: Sequence[Call], least_calls: int = 16, replays: int = _REPLAYS) -> float:
    """Microseconds a call, from the median replay."""
    return statistics.median(TimedGraph(calls, least_calls).times_us(replays))


def host_time_us(call: Call, burst: int = 20) -> float:
    """Microseconds for an eager call to return. Bursts are short, so the queue never fills."""
    times = []
    for _ in range(5):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        times.append((time.perf_counter() - start) / burst)
    return 1e6 * statistics.median(times)
