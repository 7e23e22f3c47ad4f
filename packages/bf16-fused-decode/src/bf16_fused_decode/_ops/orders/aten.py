"""The order in which ATen's CUDA kernels add up a row. Each follows from its launch geometry."""

import struct
from typing import NamedTuple

from ..._runtime.integers import ceil_div, power_of_two_below
from ..._runtime.symbolic import replayed

_REDUCE_THREADS = 512
_WARP = 32


class MeanOrder(NamedTuple):
    """Each thread keeps four sums. Then `width` threads fold by halves, and `height` such totals."""

    width: int
    height: int
    vectorised: bool  # a thread's four sums take neighbours, not elements `width` apart


def mean_order(rows: int, size: int) -> MeanOrder:
    """For `x.mean(-1)` of a contiguous fp32 `[rows, size]`."""
    vectorised = size >= 128
    useful = min(power_of_two_below(size // 4 if vectorised else size), _REDUCE_THREADS)
    height = min(power_of_two_below(rows), _REDUCE_THREADS // min(useful, _WARP))
    width = min(useful, _REDUCE_THREADS // height)
    warps_share_a_row = ceil_div(size, width) >= min(16 * height, 256)
    return MeanOrder(width, height if warps_share_a_row else 1, vectorised)


@replayed
def mean_factor(rows: int, size: int) -> float:
    """1 / size as ATen computes it, from two counts in fp32."""
    outputs, inputs = struct.unpack("2f", struct.pack("2f", rows, rows * size))
    return outputs / inputs


class SoftmaxOrder(NamedTuple):
    """Each lane adds its elements in order. Runs of 32 lanes fold by halves, then their totals."""

    lanes: int
    vector: int  # how many neighbours a lane takes at a time
    scalar_tail: bool  # what does not fill a whole round of vectors is taken one by one


WARP_SOFTMAX = SoftmaxOrder(_WARP, 1, False)  # of short rows


def softmax_order(size: int, element_bytes: int, widening: bool) -> SoftmaxOrder:
    """For `softmax(-1)` of contiguous rows. `widening` is the kernel from fp16 to fp32."""
    if size <= (1024 if widening else 2048):
        return WARP_SOFTMAX
    if size <= 9 * 1024 and not widening:
        return SoftmaxOrder(1024, 1, False)
    vector = 16 // element_bytes
    fits_shared_memory = size < (48 * 1024 - 128) // element_bytes and size % vector == 0
    return SoftmaxOrder(1024, vector, not fits_shared_memory)
