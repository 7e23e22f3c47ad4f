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


def graph_time_us(calls: Sequence[Call], least_calls: int = 16) -> float:
    """Microseconds a call, from the median replay of a graph that runs `calls` in rotation."""
    sequence = list(calls) * math.ceil(least_calls / len(calls))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        graph.capture_begin()
        try:
            for call in sequence:
                call()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        graph.replay()
        for event in events:
            graph.replay()
            event.record()
        stream.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    return 1e3 * milliseconds / len(sequence)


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
