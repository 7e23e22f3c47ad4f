"""The second launch: join the pieces of split rows, in a fixed order."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .masks import keys_seen
from .results import Output, Partials, add_partials, empty_state, finish, folded_partials
from .rows import BATCH_INTEGERS, BATCH_TENSORS, Batch, read_row
from .schedule import (
    cut_at_segments,
    divide_up,
    find_work,
    queries_in_tile,
    row_cost,
    scan_places,
    worker_partials,
)
from .unserved import fill_unserved


@triton.jit
def _find_split_row(
    batch: Batch,
    sums,
    workers: tl.tensor,
    slots: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> tl.tuple:
    """This program's row: (index, row, queries, pieces, origin).

    The origin is the worker with the first piece or, if batch-invariant, that piece's slot.
    """
    target, query_tile = tl.program_id(2), tl.program_id(1) // P.heads.kv_heads
    # With more rows than workers, take the row in which the next worker starts.
    goal = target if BY_ROW else target + 1
    share, total, index, row_start = find_work(
        batch, sums, scan_places(), goal, workers, query_tile, P, W, ".cg", BY_ROW
    )
    row = read_row(batch, index, P, ".cg")
    cost = row_cost(batch, row, query_tile, P, W)
    queries = queries_in_tile(batch, row, query_tile, P, W)
    worker = row_start // share
    if P.batch_invariant:
        span, line = keys_seen(batch, row, query_tile, P, W), (row_start, cost, share, total)
        _, pieces, origin = cut_at_segments(row, span, line, slots, P, W)
    else:
        pieces, origin = divide_up(row_start + cost, share) - worker, worker
    if not BY_ROW:
        pieces = tl.where((worker == target) & (index < batch.rows), pieces, 0)
    return index, row, tl.where(pieces > 1, queries, 0), pieces, origin


@triton.jit(
    do_not_specialize=[*BATCH_INTEGERS, "workers", "partials", "block_partials", "fills"],
    do_not_specialize_on_alignment=BATCH_TENSORS,
)
def combine_pieces(
    scratch, seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    restart_cost: int, extra_counts, extra_width: int,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    workers: int, partials: int, block_partials: int, costs_start: int, fills: int,
    P: tl.constexpr, W: tl.constexpr,
    BY_ROW: tl.constexpr, PIECES: tl.constexpr, QUERIES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (blocks of queries and channels, lanes, rows or workers).

    The attention kernel lets this one start only after its own wait, so the lengths are final,
    and each program can repeat the schedule while attention still runs. `fills` is 1 to fill the
    tokens of no row, and 2 to fill those of rows with too many too.
    """
    BLOCKS: tl.constexpr = P.heads.value_block // CHANNELS
    let_next_start(W.dependent_launch)
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys, rows, tokens, table_stride,
        table_width, table_height, window, lookahead, tree_width, fewest_tokens, most_tokens,
        restart_cost, extra_counts, extra_width,
    )  # fmt: skip
    output = Output(
        out, lse, shared_lse, sinks, v_scale, v_factor, out_row_stride, out_token_stride,
        out_head_stride, tokens,
    )  # fmt: skip
    lane, lanes = tl.program_id(1), tl.num_programs(1)
    program = tl.program_id(0) + tl.num_programs(0) * (lane + lanes * tl.program_id(2))
    if P.ragged:  # noqa: SIM102  # Triton compiles both sides of an `and`
        if fills:
            programs = tl.num_programs(0) * lanes * tl.num_programs(2)
            fill_unserved(batch, output, program, programs, fills - 1, P)
    sums = (scratch + costs_start).to(tl.pointer_type(tl.int32))
    slots = partials // (lanes * block_partials)
    index, row, queries, pieces, origin = _find_split_row(batch, sums, workers, slots, P, W, BY_ROW)
    channels = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    kv_head, first_query = lane % P.heads.kv_heads, lane // P.heads.kv_heads * W.tiling.queries
    # Idle programs leave at once. One stays, so that this kernel never ends before attention does.
    if program == 0:
        wait_for_previous(W.dependent_launch)

    step = tl.num_programs(0) // BLOCKS * QUERIES
    for start in range(tl.program_id(0) // BLOCKS * QUERIES, queries, step):
        in_tile, state = start + tl.arange(0, QUERIES), empty_state(QUERIES, CHANNELS)
        if P.batch_invariant:
            first = (origin * lanes + lane) * block_partials + in_tile
            wait_for_previous(W.dependent_launch)
            state = folded_partials(
                Partials(scratch, partials), first, lanes * block_partials, pieces,
                in_tile < queries, channels, PIECES, P,
            )  # fmt: skip
        else:
            for first in range(0, pieces, PIECES):
                piece = first + tl.arange(0, PIECES)[:, None]
                block = worker_partials(origin + piece, piece == 0, lane, lanes, block_partials)
                live = (piece < pieces) & (in_tile < queries)
                wait_for_previous(W.dependent_launch)
                state = add_partials(
                    state, Partials(scratch, partials), block + in_tile, live, channels, P
                )
        finish(
            output,
            state,
            index,
            row,
            kv_head,
            first_query + in_tile,
            in_tile < queries,
            channels,
            P,
        )
