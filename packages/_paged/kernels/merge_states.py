"""Join attention results over disjoint sets of keys."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ..._runtime.device.strided import row_offset
from .softmax import MINUS_INFINITY, finite_or_zero


@triton.jit
def _add_state(state: tl.tuple, outputs, lses, live: tl.tensor, mask: tl.tensor) -> tl.tuple:
    weighted, previous, total = state
    lse = tl.load(lses, live)
    lse = tl.where(lse == -MINUS_INFINITY, MINUS_INFINITY, lse)  # FlashAttention-2's empty state
    # A state with no keys has no say, even if its output was never written.
    output = tl.where(lse == MINUS_INFINITY, 0.0, tl.load(outputs, mask).to(tl.float32))
    maximum = tl.maximum(previous, lse)
    shift = finite_or_zero(maximum)
    decay, weight = tl.exp(previous - shift), tl.exp(lse - shift)
    return weighted * decay + output * weight, maximum, total * decay + weight


@triton.jit(
    do_not_specialize=[
        *("states", "count", "size_1", "size_2", "size_3"),
        *(f"{stack}lse_stride_{axis}" for stack in ("", "more_") for axis in range(5)),
    ]
)
def merge_states(
    outputs, lses, more_outputs, more_lses, out, merged_lse,
    states: int, count: int, size_1: int, size_2: int, size_3: int,
    lse_stride_0: tl.tensor, lse_stride_1: tl.tensor, lse_stride_2: tl.tensor,
    lse_stride_3: tl.tensor, lse_stride_4: tl.tensor,
    more_lse_stride_0: tl.tensor, more_lse_stride_1: tl.tensor, more_lse_stride_2: tl.tensor,
    more_lse_stride_3: tl.tensor, more_lse_stride_4: tl.tensor,
    strides: tl.tuple, more_strides: tl.tuple, out_strides: tl.tuple,
    DIM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """out = sum(exp(lses - merged_lse) * outputs), for `BLOCK` of the `count` queries.

    The sum is over a stack of `states`, and one more if it is given. Stride 0 is the stack's.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channels = tl.arange(0, CHANNELS)[None, :]
    live, sizes = index < count, (size_1, size_2, size_3)
    mask = live & (channels < DIM)
    outputs += row_offset(index, sizes, strides[1:]) + channels
    lses += row_offset(index, sizes, (lse_stride_1, lse_stride_2, lse_stride_3, lse_stride_4))
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)

    maximum = tl.full([BLOCK, 1], MINUS_INFINITY, tl.float32)
    state = (tl.zeros([BLOCK, CHANNELS], tl.float32), maximum, tl.zeros([BLOCK, 1], tl.float32))
    for _ in range(states):
        state = _add_state(state, outputs, lses, live, mask)
        outputs += strides[0]
        lses += lse_stride_0
    if more_outputs is not None:
        steps = (more_lse_stride_1, more_lse_stride_2, more_lse_stride_3, more_lse_stride_4)
        more_outputs += row_offset(index, sizes, more_strides[1:]) + channels
        state = _add_state(
            state, more_outputs, more_lses + row_offset(index, sizes, steps), live, mask
        )
    weighted, maximum, total = state
    out += row_offset(index, sizes, out_strides) + channels
    tl.store(out, tl.where(total == 0, 0.0, weighted / total), mask)
    tl.store(merged_lse + index, maximum + tl.log(total), live)
