"""Each token's product with each of its experts, whose weights are read where they lie."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .activation import gated
from .exact import rounded


@triton.jit
def _weights(
    weight,
    stride: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        offsets = outputs[:, None] + columns.to(tl.int64)[None, :] * stride
    else:
        offsets = outputs.to(tl.int64)[:, None] * stride + columns[None, :]
    return tl.load(weight + offsets, live, other=0)


@triton.jit(do_not_specialize=["experts", "pairs_per_row"])
def expert_linear(
    states,
    weight,
    bias,
    chosen,
    factors,
    out,
    experts: int,
    pairs_per_row: int,
    width: int,
    depth: int,
    state_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One chain along the depth for each output. `T` is a `heuristics.LinearTiling`."""
    DTYPE: tl.constexpr = states.dtype.element_ty
    OUTPUTS: tl.constexpr = T.outputs
    ROWS: tl.constexpr = T.rows
    blocks = tl.cdiv(width, T.outputs)
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    outputs = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    expert = tl.minimum(tl.maximum(tl.load(chosen + pair), 0), experts - 1).to(tl.int64)
    weight += expert * expert_stride
    states += pair // pairs_per_row * state_stride
    # The tensor cores take several rows at once, of which one is used.
    in_use = tl.arange(0, T.rows) == 0
    first = tl.zeros((OUTPUTS, ROWS), tl.float32)
    second = first
    for start in range(0, depth, T.depth):
        columns = start + tl.arange(0, T.depth)
        places = states + tl.zeros((ROWS, 1), tl.int32) + columns[None, :]
        inputs = tl.trans(tl.load(places, in_use[:, None] & (columns < depth), other=0))
        live = (outputs < width)[:, None] & (columns < depth)[None, :]
        tile = _weights(weight, weight_stride, outputs, columns, live, TRANSPOSED)
        first = tl.dot(tile, inputs, first)
        if ACTIVATION is not None:
            up = _weights(weight, weight_stride, width + outputs, columns, live, TRANSPOSED)
            second = tl.dot(up, inputs, second)
    result = rounded(first, DTYPE)
    if ACTIVATION is not None:
        result = gated(first.to(DTYPE), second.to(DTYPE), ACTIVATION)
    if bias is not None:
        biases = tl.load(bias + expert * width + outputs, outputs < width).to(tl.float32)
        result = rounded(result + biases[:, None], DTYPE)
    if factors is not None:
        result *= tl.load(factors + pair).to(tl.float32)
    targets = out + pair * width + outputs[:, None] + tl.zeros((1, ROWS), tl.int32)
    tl.store(targets, result, (outputs < width)[:, None] & in_use[None, :])
