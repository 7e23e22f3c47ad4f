"""Attention for rows with few tokens. Each program takes an equal run of key tiles."""

import triton
import triton.language as tl

from ...._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ...kernels.masks import Span, keys_seen
from ...kernels.order import last_segment, segment_at
from ...kernels.pool import Pool, current_pool, page_ids, pool_of, prefetch_keys
from ...kernels.queries import SOURCE_INTEGERS, QuerySource
from ...kernels.results import Output, Partials, finish, store_partials
from ...kernels.rows import BATCH_INTEGERS, BATCH_TENSORS, Batch, read_row
from ...kernels.runs import lane_and_lanes, next_piece, own_run, piece_at_segments
from ...kernels.schedule import ROW_BLOCK, part_of, row_cost, scan_places
from ...kernels.selection import EXTRA_INTEGERS, extra_of
from .loop import Slots, attend


@triton.jit
def _prefetch_first_keys(
    pool: Pool,
    batch: Batch,
    sums,
    query_tile: tl.tensor,
    slots: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Guess this worker's first keys from lengths and page ids that may still be changing.

    A wrong guess costs time alone. These loads bypass the L1, so that they leave nothing stale.
    """
    run = own_run(batch, sums, scan_places(), P, W, ".cg")
    if run.position < run.stop:
        row = read_row(batch, run.row_index, P, ".cg")
        if P.batch_invariant:
            span = keys_seen(batch, row, query_tile, P, W)
            cost = row_cost(batch, row, query_tile, P, W)
            own, _, exists, _ = piece_at_segments(run, row, span, cost, slots, P, W)
            span = Span(own.first, own.begin, tl.where(exists, own.end, 0))
        else:
            first_tile = tl.maximum(run.position - run.row_start, 0)
            end_tile = first_tile + run.stop - run.position
            span = part_of(keys_seen(batch, row, query_tile, P, W), first_tile, end_tile, W)
        keys = tl.maximum(span.first, 0) + tl.arange(0, W.tiling.prefetched_keys)
        ids = page_ids(pool.table + row.table_start, keys, span.end, P, ".cg")
        prefetch_keys(pool, ids, keys, span.end, P)


@triton.jit(
    do_not_specialize=[
        *BATCH_INTEGERS,
        *SOURCE_INTEGERS,
        *EXTRA_INTEGERS,
        "partials",
        "block_partials",
    ],
    do_not_specialize_on_alignment=[*BATCH_TENSORS, "block_table", "extra_slots"],
)
def paged_attention(
    scratch, seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    restart_cost: int, extra_counts, extra_width: int,
    query, rope_query, k_scale, alibi_slopes, tree, scale: float, k_factor: float, softcap: float,
    query_strides: tl.tuple, rope_strides: tl.tuple, slopes_row_stride: tl.tensor, tree_row_stride: int,
    q_scale, key_cache, value_cache, key_scales, value_scales, block_table, pages: int, pool_address,
    extra_cache, extra_slots, extra_stride: tl.tensor, all_slots: int,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    partials: int, block_partials: int, costs_start: int,
    P: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """softmax(scale * q . k) . v"""
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys, rows, tokens, table_stride,
        table_width, table_height, window, lookahead, tree_width, fewest_tokens, most_tokens,
        restart_cost, extra_counts, extra_width,
    )  # fmt: skip
    source = QuerySource(
        query, rope_query, k_scale, alibi_slopes, tree, scale, k_factor, softcap, window, lookahead,
        query_strides, rope_strides, slopes_row_stride, tree_row_stride, q_scale,
    )  # fmt: skip
    output = Output(
        out, lse, shared_lse, sinks, v_scale, v_factor, out_row_stride, out_token_stride,
        out_head_stride, tokens,
    )  # fmt: skip
    lane, lanes = lane_and_lanes(P)
    kv_head, query_tile = lane % P.heads.kv_heads, lane // P.heads.kv_heads
    pool = pool_of(
        current_pool(
            key_cache, value_cache, block_table, pages, pool_address, key_scales, value_scales
        ),
        kv_head,
        P,
    )
    sums = (scratch + costs_start).to(tl.pointer_type(tl.int32))
    if W.tiling.prefetched_keys and extra_cache is None:  # noqa: SIM102  # Triton compiles both sides
        if rows <= ROW_BLOCK:
            room = partials // (lanes * block_partials)
            _prefetch_first_keys(pool, batch, sums, query_tile, room, P, W)
    wait_for_previous(W.dependent_launch)
    let_next_start(W.dependent_launch)
    run = own_run(batch, sums, scan_places(), P, W, "")
    while run.position < run.stop:
        starts_row = run.position == run.row_start
        task, exists, run = next_piece(batch, run, (partials, block_partials), P, W)
        if exists:
            index, row, first_query, span, partial = task
            in_tile, channels = tl.arange(0, W.tiling.queries), tl.arange(0, P.heads.value_block)
            queries = first_query + in_tile
            live = queries < row.tokens * P.heads.group
            buffer, step = (
                Partials(scratch, partials),
                tl.where(starts_row, 0, lanes * block_partials),
            )
            slots = Slots(buffer, partial + in_tile, step, live)
            extra = (
                None
                if extra_cache is None
                else extra_of((extra_cache, extra_slots, extra_stride, all_slots), batch, index)
            )
            state = attend(source, pool, index, row, kv_head, first_query, span, slots, P, W, extra)
            if P.batch_invariant:
                partial += (last_segment(row, span, P) - segment_at(row, span.first, P)) * step
            if partial < 0:
                finish(output, state, index, row, kv_head, queries, live, channels, P)
            else:
                store_partials(buffer, state, partial + in_tile, live, channels, P)
