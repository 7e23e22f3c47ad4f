"""Attention for rows with few tokens. The grid is (lanes, workers); a lane is a KV head and a query tile."""

import triton
import triton.language as tl

from ...._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ...kernels.masks import keys_seen
from ...kernels.pool import Pool, page_ids, pool_of, prefetch_keys
from ...kernels.queries import SOURCE_INTEGERS, QuerySource
from ...kernels.results import Output, Partials, finish, store_partials
from ...kernels.rows import BATCH_INTEGERS, BATCH_TENSORS, Batch, read_row
from ...kernels.schedule import (
    SEGMENT,
    divide_up,
    find_work,
    invariant_piece_tiles,
    part_of,
    queries_in_tile,
    row_cost,
    worker_partials,
)
from .loop import attend


@triton.jit
def _prefetch_first_keys(
    pool: Pool,
    batch: Batch,
    sums,
    worker: tl.tensor,
    workers: tl.tensor,
    query_tile: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Guess this worker's first keys from lengths and page ids that may still be changing.

    A wrong guess costs time alone. These loads bypass the L1, so that they leave nothing stale.
    """
    share, total, index, row_start = find_work(
        batch, sums, worker, workers, query_tile, P, W, ".cg"
    )
    if worker * share < total:
        row = read_row(batch, index, P, ".cg")
        first_tile = tl.maximum(worker * share - row_start, 0)
        span = part_of(keys_seen(batch, row, query_tile, P, W), first_tile, first_tile + share, W)
        keys = tl.maximum(span.first, 0) + tl.arange(0, W.tiling.prefetched_keys)
        ids = page_ids(pool.table + row.table_start, keys, span.end, P, ".cg")
        prefetch_keys(pool, ids, keys, span.end, P)


@triton.jit(
    do_not_specialize=[*BATCH_INTEGERS, *SOURCE_INTEGERS, "partials", "block_partials"],
    do_not_specialize_on_alignment=[*BATCH_TENSORS, "block_table"],
)
def paged_attention(
    scratch, seq_lens, cu_seqlens_q, page_indptr, table_rows, shared_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    first_row: int, end_row: int, restart_cost: int,
    query, k_scale, alibi_slopes, tree, scale: float, k_factor: float, softcap: float,
    query_row_stride: tl.tensor, query_token_stride: tl.tensor, query_head_stride: tl.tensor,
    slopes_row_stride: tl.tensor, tree_row_stride: int,
    key_cache, value_cache, block_table, pages: int,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    partials: int, block_partials: int, costs_start: int,
    P: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """softmax(scale * q . k) . v. A worker takes an equal run of key tiles, across row boundaries."""
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, table_rows, shared_keys, rows, tokens, table_stride,
        table_width, table_height, window, lookahead, tree_width, fewest_tokens, most_tokens,
        first_row, end_row, restart_cost,
    )  # fmt: skip
    source = QuerySource(
        query, k_scale, alibi_slopes, tree, scale, k_factor, softcap, window, lookahead,
        query_row_stride, query_token_stride, query_head_stride, slopes_row_stride, tree_row_stride,
    )  # fmt: skip
    output = Output(
        out, lse, shared_lse, sinks, v_scale, v_factor, out_row_stride, out_token_stride,
        out_head_stride, tokens,
    )  # fmt: skip
    lane, lanes = tl.program_id(0), tl.num_programs(0)
    if P.ragged:
        # Later query tiles are mostly idle, so they wait their turn on the grid's slowest axis.
        lane += lanes * tl.program_id(2)
        lanes *= tl.num_programs(2)
    worker, workers = tl.program_id(1), tl.num_programs(1)
    kv_head, query_tile = lane % P.heads.kv_heads, lane // P.heads.kv_heads
    pool = pool_of(key_cache, value_cache, block_table, pages, kv_head, P)
    sums = (scratch + costs_start).to(tl.pointer_type(tl.int32))
    if W.tiling.prefetched_keys:  # noqa: SIM102  # Triton compiles both sides of an `and`
        if end_row - first_row <= SEGMENT:
            _prefetch_first_keys(pool, batch, sums, worker, workers, query_tile, P, W)
    wait_for_previous(W.dependent_launch)
    let_next_start(W.dependent_launch)
    share, total, index, row_start = find_work(batch, sums, worker, workers, query_tile, P, W, "")
    position = worker * share
    stop = tl.minimum(position + share, total)

    while position < stop:
        row = read_row(batch, index, P, "")
        cost = row_cost(batch, row, query_tile, P, W)
        served = queries_in_tile(batch, row, query_tile, P, W)
        first_tile, first_query = position - row_start, query_tile * W.tiling.queries
        if P.batch_invariant:
            # Each of the row's fixed pieces goes to the worker in whose run it starts.
            piece_tiles = invariant_piece_tiles(cost, row, W)
            piece = divide_up(first_tile, piece_tiles)
            first_tile = tl.minimum(piece * piece_tiles, cost)
            end_tile = tl.minimum(first_tile + piece_tiles, cost)
            end_tile = tl.where(row_start + first_tile < stop, end_tile, first_tile)
            block = ((index - first_row) * P.heads.kv_heads + kv_head) * block_partials
            block += piece * row.tokens * P.heads.group + first_query
        else:
            end_tile = tl.minimum(stop - row_start, cost)
            block = worker_partials(worker, first_tile == 0, lane, lanes, block_partials)

        if (served > 0) & (first_tile < end_tile):
            in_tile = tl.arange(0, W.tiling.queries)
            queries, live = first_query + in_tile, in_tile < served
            channels = tl.arange(0, P.heads.value_block)
            span = part_of(keys_seen(batch, row, query_tile, P, W), first_tile, end_tile, W)
            state = attend(source, pool, index, row, kv_head, first_query, span, P, W)
            if end_tile - first_tile == cost:
                finish(output, state, index, row, kv_head, queries, live, channels, P)
            else:
                store_partials(
                    Partials(scratch, partials), state, block + in_tile, live, channels, P
                )

        position = row_start + end_tile
        if end_tile == cost:
            index += 1
            row_start = position
