"""A linear layer for any number of rows, whose every sum is one chain along the depth."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous

_BAND = tl.constexpr(8)  # blocks of rows that run together, so that they share weights in the L2


@triton.jit(do_not_specialize=["rows"])
def chained_matmul(
    states,
    weight,
    bias,
    out,
    rows: int,
    width: int,
    depth: int,
    state_stride: tl.tensor,
    weight_strides: tl.tuple,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`T` is a `heuristics.LinearTiling`."""
    ROWS: tl.constexpr = T.rows
    OUTPUTS: tl.constexpr = T.outputs
    band_programs = _BAND * tl.cdiv(width, OUTPUTS)
    first_block, place = tl.program_id(0) // band_programs * _BAND, tl.program_id(0) % band_programs
    height = tl.minimum(tl.cdiv(rows, ROWS) - first_block, _BAND)
    numbers = (first_block + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = (place // height).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    columns = tl.arange(0, T.depth).to(tl.int64)
    inputs = states + numbers * state_stride + columns[None, :]
    weights = weight + outputs * weight_strides[0] + columns[:, None] * weight_strides[1]
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, depth, T.depth):
        inside = tl.arange(0, T.depth) < depth - start
        left = tl.load(inputs, (numbers < rows) & inside[None, :], other=0)
        total = tl.dot(left, tl.load(weights, (outputs < width) & inside[:, None], other=0), total)
        inputs += T.depth
        weights += T.depth * tl.cast(weight_strides[1], tl.int64)
    if bias is not None:
        total += tl.load(bias + outputs, outputs < width).to(tl.float32)
    tl.store(out + numbers * width + outputs, total, (numbers < rows) & (outputs < width))
