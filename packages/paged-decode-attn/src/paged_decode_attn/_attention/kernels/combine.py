"""The second launch: join the pieces of split rows, in a fixed order."""

import triton
import triton.language as tl

from ..._kernels.softmax import MINUS_INFINITY, finite_or_zero
from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .results import Output, Scratch, finish, partial_pointers, worker_block
from .rows import Batch, read_row
from .schedule import divide_up, find_work, invariant_piece_tiles, queries_in_tile, row_cost


@triton.jit
def _find_split_row(
    batch: Batch,
    scratch: Scratch,
    workers: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> tl.tuple:
    """This program's row: (index, row, queries, pieces, origin).

    The origin is the worker with the first piece or, if batch-invariant, the row's block.
    """
    target, query_tile = tl.program_id(2), scratch.lane // P.heads.kv_heads
    if P.batch_invariant:
        index = batch.first_row + target
    else:
        # With more rows than workers, take the row in which the next worker starts.
        goal = target if BY_ROW else target + 1
        share, _, index, row_start = find_work(
            batch, goal, workers, query_tile, P, W, ".cg", BY_ROW
        )
    row = read_row(batch, index, P, ".cg")
    cost = row_cost(batch, row, query_tile, P, W)
    queries = queries_in_tile(row, query_tile, P, W)
    if P.batch_invariant:
        origin = target
        pieces = divide_up(cost, invariant_piece_tiles(cost, row, W))
    else:
        origin = row_start // share
        pieces = divide_up(row_start + cost, share) - origin
        if not BY_ROW:
            pieces = tl.where((origin == target) & (index < batch.end_row), pieces, 0)
    return index, row, tl.where(pieces > 1, queries, 0), pieces, origin


@triton.jit(
    do_not_specialize=[
        *("rows", "tokens", "first_row", "end_row", "table_stride", "table_width", "window"),
        *("lookahead", "crowded", "workers", "partials", "block_partials"),
    ],
    do_not_specialize_on_alignment=["seq_lens", "cu_seqlens_q", "page_indptr"],
)
def combine_pieces(
    scratch,
    seq_lens,
    cu_seqlens_q,
    page_indptr,
    out,
    lse,
    sinks,
    v_scale,
    v_factor: float,
    rows: int,
    first_row: int,
    end_row: int,
    table_stride: tl.tensor,
    table_width: int,
    window: int,
    lookahead: int,
    crowded: int,
    tokens: int,
    out_row_stride: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    workers: int,
    partials: int,
    block_partials: int,
    P: tl.constexpr,
    W: tl.constexpr,
    BY_ROW: tl.constexpr,
    PIECES: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The grid is (blocks of queries and channels, lanes, rows or workers).

    The attention kernel lets this one start only after its own wait, so the lengths are final,
    and each program can repeat the schedule while attention still runs.
    """
    BLOCKS: tl.constexpr = P.heads.value_block // CHANNELS
    let_next_start(W.dependent_launch)
    batch = Batch(
        seq_lens=seq_lens, cu_seqlens_q=cu_seqlens_q, page_indptr=page_indptr, rows=rows,
        tokens=tokens, table_stride=table_stride, table_width=table_width, window=window,
        lookahead=lookahead, crowded=crowded, first_row=first_row, end_row=end_row,
    )  # fmt: skip
    output = Output(
        out=out, lse=lse, sinks=sinks, v_scale=v_scale, v_factor=v_factor, row_tokens=tokens,
        row_stride=out_row_stride, token_stride=out_token_stride, head_stride=out_head_stride,
    )  # fmt: skip
    lane = tl.program_id(1)
    buffers = Scratch(scratch, partials, block_partials, lane, tl.num_programs(1))
    index, row, queries, pieces, origin = _find_split_row(batch, buffers, workers, P, W, BY_ROW)
    channels = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    kv_head, first_query = lane % P.heads.kv_heads, lane // P.heads.kv_heads * W.tiling.queries
    # Idle programs leave at once. One stays, so that this kernel never ends before attention does.
    if tl.program_id(0) + lane + tl.program_id(2) == 0:
        wait_for_previous(W.dependent_launch)

    step = tl.num_programs(0) // BLOCKS * QUERIES
    for start in range(tl.program_id(0) // BLOCKS * QUERIES, queries, step):
        in_tile = start + tl.arange(0, QUERIES)
        maximum = tl.full([QUERIES], MINUS_INFINITY, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        sums = tl.zeros([QUERIES, CHANNELS], tl.float32)
        for first in range(0, pieces, PIECES):
            piece = first + tl.arange(0, PIECES)[:, None]
            if P.batch_invariant:
                block, within = origin, piece * row.tokens * P.heads.group + first_query + in_tile
            else:
                block, within = worker_block(origin + piece, piece == 0), in_tile[None, :]
            statistics, values = partial_pointers(buffers, block, within, P)
            live = (piece < pieces) & (in_tile < queries)
            wait_for_previous(W.dependent_launch)
            maxima = tl.load(statistics, live, other=MINUS_INFINITY)
            totals = tl.load(statistics + 1, live, other=0)
            mask = live[:, :, None] & (channels < P.value_format.channels)
            weighted = tl.load(values[:, :, None] + channels, mask, other=0)
            previous = maximum
            maximum = tl.maximum(previous, tl.max(maxima, 0))
            shift = finite_or_zero(maximum)
            decay, weights = tl.exp2(previous - shift), tl.exp2(maxima - shift)
            total = total * decay + tl.sum(totals * weights, 0)
            sums = sums * decay[:, None] + tl.sum(weighted * weights[:, :, None], 0)
        state, in_row = (sums, maximum, total), first_query + in_tile
        finish(
            output, state, index, row.first_token, kv_head, in_row, in_tile < queries, channels, P
        )
