"""The time that this card needs merely to read a number of bytes."""

import functools

import torch

from .kernels.stream import read_words
from .timing import graph_time_us, input_sets


@functools.cache
def floor_us(size: int) -> float:
    """The best of a few block sizes, timed like any contender."""
    count = -(-size // 64) * 16
    buffers = torch.randint(2**31 - 1, (input_sets(size), count), dtype=torch.int32, device="cuda")
    sink = buffers.new_zeros(1)
    dependent = torch.cuda.get_device_capability()[0] >= 9

    def read(words: torch.Tensor, block: int) -> None:
        grid = (-(-count // block),)
        read_words[grid](words, sink, count, block, dependent, launch_pdl=dependent)

    return min(
        graph_time_us([functools.partial(read, words, block) for words in buffers])
        for block in (2048, 8192)
    )
