"""Linear layers for a few rows, with cuBLAS's order of summation."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from ..._runtime.device.strided import row_offset
from .activation import gated
from .exact import add_in_order, rounded


@triton.jit
def _prefetch_weights(rows, lengths: tl.tensor, T: tl.constexpr) -> None:
    columns = tl.arange(0, T.prefetched_depth // 64)[None, :] * 64  # one for each 128-byte line
    prefetch(rows + columns, tl.broadcast_to(columns < lengths, rows.shape[0], columns.shape[1]))


@triton.jit
def _in_turn(
    inputs, live: tl.tensor, first, second, chunk: tl.tensor, depth: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """`[outputs, rows]` sums for one block of weight rows, or two.

    Each `chunk` of the depth is summed in order from zero, and then the chunks are, in order.
    """
    steps = tl.cdiv(chunk * 64, T.depth)
    zeros = tl.zeros((first.shape[0], inputs.shape[0]), tl.float32)
    first_total, first_part, second_total, second_part = zeros, zeros, zeros, zeros
    start, within = 0, 0
    for _ in range(tl.cdiv(depth, chunk * 64) * steps):
        columns = start * 64 + within * T.depth + tl.arange(0, T.depth)[None, :]
        inside = columns < tl.minimum((start + chunk) * 64, depth)
        states = tl.trans(tl.load(inputs + columns, live & inside, other=0))
        ends_chunk = within == steps - 1
        start, within = (
            tl.where(ends_chunk, start + chunk, start),
            tl.where(ends_chunk, 0, within + 1),
        )
        first_part = tl.dot(tl.load(first + columns, inside, other=0), states, first_part)
        first_total += tl.where(ends_chunk, first_part, 0.0)
        first_part = tl.where(ends_chunk, 0.0, first_part)
        if second is not None:
            second_part = tl.dot(tl.load(second + columns, inside, other=0), states, second_part)
            second_total += tl.where(ends_chunk, second_part, 0.0)
            second_part = tl.where(ends_chunk, 0.0, second_part)
    return first_total, second_total


@triton.jit
def _chunk_of_each(
    PER_CHUNK: tl.constexpr, chunk: tl.tensor, depth: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """Where each row of a tile starts, and its length."""
    if T.side_by_side > 1:
        starts = tl.arange(0, T.side_by_side * PER_CHUNK)[:, None] // PER_CHUNK * chunk * 64
        return starts, tl.minimum(depth - starts, chunk * 64)
    else:
        return 0, depth


@triton.jit
def _add_chunks(products: tl.tensor, T: tl.constexpr) -> tl.tensor:
    CHUNKS: tl.constexpr = T.side_by_side
    OUTPUTS: tl.constexpr = T.outputs
    ROWS: tl.constexpr = T.rows
    chunks = tl.arange(0, CHUNKS)
    own = chunks[:, None, None, None] == chunks[None, None, :, None]
    parts = tl.sum(tl.where(own, products.reshape(CHUNKS, OUTPUTS, CHUNKS, ROWS), 0.0), 2)
    parts = parts.reshape(CHUNKS, OUTPUTS * ROWS).trans()
    return add_in_order(tl.zeros([OUTPUTS * ROWS], tl.float32), parts).reshape(OUTPUTS, ROWS)


@triton.jit
def _side_by_side(
    inputs, live: tl.tensor, first, second, chunk: tl.tensor, ends: tl.tuple, T: tl.constexpr
) -> tl.tuple:
    """The same sums in a shorter chain, from weight rows and states that repeat for each chunk.

    One dot multiplies every chunk of the weights by every chunk of the states. Only the matching
    pairs count, but few rows leave the tensor cores idle anyway.
    """
    input_lengths, lengths = ends
    first_sums = tl.zeros((first.shape[0], inputs.shape[0]), tl.float32)
    second_sums = first_sums
    for start in range(0, chunk * 64, T.depth):
        columns = start + tl.arange(0, T.depth)[None, :]
        states = tl.trans(tl.load(inputs + columns, live & (columns < input_lengths), other=0))
        inside = columns < lengths
        first_sums = tl.dot(tl.load(first + columns, inside, other=0), states, first_sums)
        if second is not None:
            second_sums = tl.dot(tl.load(second + columns, inside, other=0), states, second_sums)
    return first_sums, second_sums


@triton.jit
def _of_part(part: tl.tensor, first: tl.tensor, second, third) -> tl.tensor:
    chosen = first
    if second is not None:
        chosen = tl.where(part == 1, second, chosen)
    if third is not None:
        chosen = tl.where(part == 2, third, chosen)
    return chosen


@triton.jit(
    do_not_specialize=[
        "rows",
        "size_1",
        "size_2",
        "size_3",
        "chunk_0",
        "chunk_1",
        "chunk_2",
        "width_0",
        "width_1",
        "width_2",
        "rank",
    ]
)
def linear(
    states,
    weight_0,
    weight_1,
    weight_2,
    bias_0,
    bias_1,
    bias_2,
    down_0,
    down_1,
    down_2,
    out,
    rows: int,
    size_1: int,
    size_2: int,
    size_3: int,
    chunk_0: int,
    chunk_1: int,
    chunk_2: int,
    state_strides: tl.tuple,
    weight_stride: tl.tensor,
    width_0: int,
    width_1: int,
    width_2: int,
    rank: int,
    depth: int,
    ACTIVATION: tl.constexpr,
    LATE_BIAS: tl.constexpr,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Up to three layers side by side or, with an `ACTIVATION`, two as gate and up.

    LoRA's `down` weights, of `rank` rows each, are further layers with no bias, after the others.
    Chunks count 64 columns. `T` is a `heuristics.FewRowsTiling`.
    """
    OUTPUTS: tl.constexpr = T.outputs
    ROWS: tl.constexpr = T.rows
    COPIES: tl.constexpr = max(T.side_by_side, 1)
    blocks_0, blocks_1 = tl.cdiv(width_0, OUTPUTS), tl.cdiv(width_1, OUTPUTS)
    out_width = width_0 + width_1 + width_2 if ACTIVATION is None else width_0
    row_blocks = tl.cdiv(rows, ROWS)
    block, first_row = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks * ROWS
    part = (block >= blocks_0).to(tl.int32) + (block >= blocks_0 + blocks_1).to(tl.int32)
    block -= _of_part(part, 0, blocks_0, blocks_0 + blocks_1)
    width = _of_part(part, width_0, width_1, width_2)
    weight = _of_part(part, weight_0, weight_1, weight_2)
    first_column, biased = _of_part(part, 0, width_0, width_0 + width_1), True
    if down_0 is not None:
        further, blocks = block - tl.cdiv(width, OUTPUTS), tl.cdiv(rank, OUTPUTS)
        biased, adapter = further < 0, further // blocks
        weight = tl.where(biased, weight, _of_part(adapter, down_0, down_1, down_2))
        first_column = tl.where(biased, first_column, out_width + adapter * rank)
        block, width = tl.where(biased, block, further % blocks), tl.where(biased, width, rank)
        out_width += rank * (1 + (down_1 is not None) + (down_2 is not None))
    weight_rows = block * OUTPUTS + tl.arange(0, COPIES * OUTPUTS)[:, None] % OUTPUTS
    chunk = _of_part(part, chunk_0, chunk_1, chunk_2)
    starts, lengths = _chunk_of_each(OUTPUTS, chunk, depth, T)
    offsets = tl.minimum(weight_rows, width - 1).to(tl.int64) * weight_stride + starts
    first = weight + offsets
    second = None if ACTIVATION is None else weight_1 + offsets
    state_rows = (first_row + tl.arange(0, COPIES * ROWS) % ROWS).to(tl.int64)
    input_starts, input_lengths = _chunk_of_each(ROWS, chunk, depth, T)
    inputs = states + row_offset(state_rows, (size_1, size_2, size_3), state_strides)[:, None]
    inputs, live = inputs + input_starts, (state_rows < rows)[:, None]

    if DEPENDENT:
        _prefetch_weights(first, lengths, T)
        if second is not None:
            _prefetch_weights(second, lengths, T)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT and T.short)
    if T.side_by_side:
        result, up = _side_by_side(inputs, live, first, second, chunk, (input_lengths, lengths), T)
    else:
        result, up = _in_turn(inputs, live, first, second, chunk, depth, T)
    let_next_start(DEPENDENT and not T.short)
    if T.side_by_side > 1:  # which a gated pair never is
        result = _add_chunks(result, T)

    outputs = block * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    existing = tl.minimum(outputs, width - 1)
    if LATE_BIAS:
        result = rounded(result, out.dtype.element_ty)
    if bias_0 is not None:
        biases = _of_part(part, bias_0, bias_1, bias_2) + existing
        result += tl.load(biases, biased, other=0).to(tl.float32)
    if second is not None:
        if bias_1 is not None:
            up += tl.load(bias_1 + existing).to(tl.float32)
        result = gated(result.to(out.dtype.element_ty), up.to(out.dtype.element_ty), ACTIVATION)
    # Not from `outputs`: Triton 3.9 would hold those through the loop, and spill.
    columns = first_column + block * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    numbers = (first_row + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    tl.store(out + numbers * out_width + columns, result, (outputs < width) & (numbers < rows))
