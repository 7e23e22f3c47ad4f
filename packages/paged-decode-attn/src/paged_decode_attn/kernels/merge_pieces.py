"""The second launch: join the pieces of split rows, in a fixed order."""

import triton
import triton.language as tl

from .._runtime.dependent_launch import let_next_start, wait_for_previous
from .results import Output, Scratch, finish, load_record, partial_pointers
from .softmax import MINUS_INFINITY, finite_or_zero


@triton.jit(do_not_specialize=["tokens", "records", "partials", "block_partials"])
def merge_pieces(
    out,
    lse,
    sinks,
    v_scales,
    scratch,
    v_scale: float,
    tokens: int,
    out_row_stride: int,
    out_token_stride: int,
    out_head_stride: int,
    records: int,
    partials: int,
    block_partials: int,
    V: tl.constexpr,
    PIECES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The grid is (queries x channel blocks, lanes, records of a lane)."""
    BLOCKS: tl.constexpr = V.heads.value_block // CHANNELS
    output = Output(
        out, lse, sinks, v_scales, v_scale, out_row_stride, out_token_stride, out_head_stride, tokens
    )
    buffers = Scratch(scratch, records, partials, block_partials)
    lane, lanes = tl.program_id(1), tl.num_programs(1)
    channels = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    let_next_start(V.dependent_launch)
    wait_for_previous(V.dependent_launch)
    record = load_record(buffers, tl.program_id(2), lane, lanes)
    queries = tl.where(record.pieces > 1, record.queries, 0)

    for query in range(tl.program_id(0) // BLOCKS, queries, tl.num_programs(0) // BLOCKS):
        maximum = tl.full([1], MINUS_INFINITY, tl.float32)
        total = tl.zeros([1], tl.float32)
        sums = tl.zeros([1, CHANNELS], tl.float32)
        for first in range(0, record.pieces, PIECES):
            pieces = first + tl.arange(0, PIECES)[:, None]
            live = pieces < record.pieces
            statistics, values = partial_pointers(buffers, record, pieces, query, lane, lanes, V)
            weighted = tl.load(values + channels[None, :], live & (channels < V.heads.value_dim), other=0)
            maxima = tl.load(statistics, live, other=MINUS_INFINITY)
            piece_totals = tl.load(statistics + 1, live, other=0)
            previous = maximum
            maximum = tl.maximum(previous, tl.max(maxima, 0))
            shift = finite_or_zero(maximum)
            decay, weights = tl.exp2(previous - shift), tl.exp2(maxima - shift)
            total = total * decay + tl.sum(piece_totals * weights, 0)
            sums = sums * decay + tl.sum(weighted * weights, 0, keep_dims=True)
        state = (sums, maximum, total)
        in_row = lane // V.heads.kv_heads * V.tiling.queries + query + tl.arange(0, 1)
        kv_head = lane % V.heads.kv_heads
        finish(output, state, record.row, record.first_token, kv_head, in_row, in_row >= 0, channels, V)
