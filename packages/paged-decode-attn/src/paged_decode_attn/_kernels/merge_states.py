"""Join attention results over disjoint sets of keys."""

import triton
import triton.language as tl

from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .._runtime.device.strided import row_offset
from .softmax import MINUS_INFINITY, finite_or_zero


@triton.jit(
    do_not_specialize=[
        *("states", "count", "size_1", "size_2", "size_3"),
        *("lse_state_stride", "lse_stride_0", "lse_stride_1", "lse_stride_2", "lse_stride_3"),
    ]
)
def merge_states(
    outputs,
    lses,
    merged,
    merged_lse,
    states: int,
    count: int,
    size_1: int,
    size_2: int,
    size_3: int,
    lse_state_stride: tl.tensor,
    lse_stride_0: tl.tensor,
    lse_stride_1: tl.tensor,
    lse_stride_2: tl.tensor,
    lse_stride_3: tl.tensor,
    state_stride: tl.tensor,
    strides: tl.tuple,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """merged = sum(exp(lses - merged_lse) * outputs), for `BLOCK` of the `count` queries."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channels = tl.arange(0, CHANNELS)[None, :]
    live, sizes = index < count, (size_1, size_2, size_3)
    mask = live & (channels < DIM)
    outputs += row_offset(index, sizes, strides) + channels
    lses += row_offset(index, sizes, (lse_stride_0, lse_stride_1, lse_stride_2, lse_stride_3))
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)

    maximum = tl.full([BLOCK, 1], MINUS_INFINITY, tl.float32)
    total = tl.zeros([BLOCK, 1], tl.float32)
    weighted = tl.zeros([BLOCK, CHANNELS], tl.float32)
    for _ in range(states):
        lse = tl.load(lses, live)
        lse = tl.where(
            lse == -MINUS_INFINITY, MINUS_INFINITY, lse
        )  # FlashAttention-2's empty state
        # A state with no keys has no say, even if its output was never written.
        output = tl.where(lse == MINUS_INFINITY, 0.0, tl.load(outputs, mask).to(tl.float32))
        previous = maximum
        maximum = tl.maximum(previous, lse)
        shift = finite_or_zero(maximum)
        decay, weight = tl.exp(previous - shift), tl.exp(lse - shift)
        total = total * decay + weight
        weighted = weighted * decay + output * weight
        outputs += state_stride
        lses += lse_state_stride
    tl.store(merged + index * DIM + channels, tl.where(total == 0, 0.0, weighted / total), mask)
    tl.store(merged_lse + index, maximum + tl.log(total), live)
