"""The attention kernel. The grid is (lanes, workers); a lane is a KV head and a query tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.dependent_launch import let_next_start, wait_for_previous
from .._runtime.fp8 import load_scale
from .pages import Pool, prefetch_keys, tile_ids
from .results import Output, Scratch, finish, partial_pointers, token_and_head, worker_block
from .schedule import (
    Batch,
    Row,
    divide_up,
    find_work,
    first_position,
    invariant_piece_tiles,
    keys_seen,
    part_of,
    queries_in_tile,
    read_row,
    row_cost,
)
from .softmax import LOG2_E, Queries, Span, attend


class QuerySource(NamedTuple):
    query: tl.tensor
    k_scales: tl.tensor
    slopes: tl.tensor
    scale: tl.tensor
    k_scale: tl.tensor
    softcap: tl.tensor
    row_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    slopes_row_stride: tl.tensor


@triton.jit
def _load_channels(rows, FIRST: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    channels = FIRST + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + channels, channels < END, other=0)


@triton.jit
def _load_queries(
    source: QuerySource,
    batch: Batch,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    V: tl.constexpr,
) -> Queries:
    queries = tl.minimum(queries, row.tokens * V.heads.group - 1)  # padding repeats the last query
    tokens, heads = token_and_head(queries, kv_head, V)
    offsets = (row.first_token + tokens).to(tl.int64) * source.token_stride
    offsets += index.to(tl.int64) * source.row_stride + heads.to(tl.int64) * source.head_stride
    main = _load_channels(source.query + offsets, 0, V.heads.main_block, V.heads.head_dim)
    tail = main
    if V.heads.tail_block:
        tail = _load_channels(
            source.query + offsets, V.heads.main_block, V.heads.tail_block, V.heads.head_dim
        )

    scale = source.scale * load_scale(source.k_scales, kv_head * V.k_scale_stride, source.k_scale)
    scale = scale / source.softcap if V.softcap else scale * LOG2_E
    scales = tl.zeros(queries.shape, tl.float32) + scale
    if V.heads.fp8 and main.dtype == tl.bfloat16:
        # FP8 widens to fp16 far faster than to bf16. A power of two moves each query into fp16's
        # range, losing bits only from channels 2 ** 31 times smaller than its largest.
        largest = tl.max(tl.abs(main.to(tl.float32)), 1)
        if V.heads.tail_block:
            largest = tl.maximum(largest, tl.max(tl.abs(tail.to(tl.float32)), 1))
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) & 0xFF, 15)
        up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        main = (main.to(tl.float32) * up).to(tl.float16)
        tail = (tail.to(tl.float32) * up).to(tl.float16)
        scales *= ((exponent - 14) << 23).to(tl.float32, bitcast=True)

    slopes = scales
    if V.alibi:
        row_slopes = source.slopes + index.to(tl.int64) * source.slopes_row_stride
        slopes = tl.load(row_slopes + heads, row.length > 0, other=0).to(tl.float32) * LOG2_E
    positions = first_position(row, V) + tokens
    return Queries(
        main, tail, scales, positions, slopes, batch.window, batch.lookahead, source.softcap
    )


@triton.jit
def _attend_to_range(
    source: QuerySource,
    pool: Pool,
    batch: Batch,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    span: Span,
    V: tl.constexpr,
) -> tl.tuple:
    table = pool.table + row.table_start
    ids = tile_ids(table, span.first, span.end, V)  # in flight together with the queries
    loaded = _load_queries(source, batch, index, row, kv_head, queries, V)
    weighted, maximum, total = attend(loaded, pool, table, ids, span, V)
    return weighted, maximum, tl.where(row.valid, total, float("nan"))


@triton.jit
def _prefetch_first_keys(
    pool: Pool,
    batch: Batch,
    worker: tl.tensor,
    workers: tl.tensor,
    query_tile: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Guess this worker's first keys from lengths and page ids that may still be changing.

    A wrong guess costs time alone. These loads bypass the L1, so that they leave nothing stale.
    """
    share, total, index, row_start = find_work(batch, worker, workers, query_tile, V, ".cg")
    if worker * share < total:
        row = read_row(batch, index, V, ".cg")
        first_tile = tl.maximum(worker * share - row_start, 0)
        span = part_of(keys_seen(batch, row, query_tile, V), first_tile, first_tile + share, V)
        prefetch_keys(pool, pool.table + row.table_start, tl.maximum(span.first, 0), span.end, V)


@triton.jit
def _serve_split_rows(
    source: QuerySource, pool: Pool, batch: Batch, output: Output, scratch: Scratch, V: tl.constexpr
) -> None:
    """Work through an equal run of key tiles, across row boundaries."""
    worker, workers = tl.program_id(1), tl.num_programs(1)
    kv_head, query_tile = scratch.lane % V.heads.kv_heads, scratch.lane // V.heads.kv_heads
    if V.tiling.prefetched_keys:
        _prefetch_first_keys(pool, batch, worker, workers, query_tile, V)
    wait_for_previous(V.dependent_launch)
    let_next_start(V.dependent_launch)
    share, total, index, row_start = find_work(batch, worker, workers, query_tile, V, "")
    position = worker * share
    stop = tl.minimum(position + share, total)

    while position < stop:
        row = read_row(batch, index, V, "")
        cost = row_cost(batch, row, query_tile, V)
        served = queries_in_tile(row, query_tile, V)
        first_tile = position - row_start
        if V.batch_invariant:
            # Each of the row's fixed pieces goes to the worker in whose run it starts.
            piece_tiles = invariant_piece_tiles(cost, row, V)
            piece = divide_up(first_tile, piece_tiles)
            first_tile = tl.minimum(piece * piece_tiles, cost)
            end_tile = tl.minimum(first_tile + piece_tiles, cost)
            end_tile = tl.where(row_start + first_tile < stop, end_tile, first_tile)
            block = index - batch.first_row
            first_partial = piece * row.tokens * V.heads.group + query_tile * V.tiling.queries
        else:
            end_tile = tl.minimum(stop - row_start, cost)
            block, first_partial = worker_block(worker, first_tile == 0), 0

        if (served > 0) & (first_tile < end_tile):
            in_tile = tl.arange(0, V.tiling.queries)
            queries, live = query_tile * V.tiling.queries + in_tile, in_tile < served
            channels = tl.arange(0, V.heads.value_block)
            span = part_of(keys_seen(batch, row, query_tile, V), first_tile, end_tile, V)
            state = _attend_to_range(source, pool, batch, index, row, kv_head, queries, span, V)
            if end_tile - first_tile == cost:
                finish(output, state, index, row.first_token, kv_head, queries, live, channels, V)
            else:
                statistics, values = partial_pointers(scratch, block, first_partial + in_tile, V)
                mask = live[:, None] & (channels < V.heads.value_dim)[None, :]
                tl.store(values[:, None] + channels[None, :], state[0], mask)
                tl.store(statistics, state[1], live)
                tl.store(statistics + 1, state[2], live)

        position = row_start + end_tile
        if end_tile == cost:
            index += 1
            row_start = position


@triton.jit
def _serve_prompts(
    source: QuerySource, pool: Pool, batch: Batch, output: Output, V: tl.constexpr
) -> None:
    """Rows with many tokens fill the card with query tiles, so their keys are not split."""
    wait_for_previous(V.dependent_launch)
    kv_head = tl.program_id(0) % V.heads.kv_heads
    workers = tl.num_programs(0) // V.heads.kv_heads
    # A causal row's last tiles are its longest, so they start first.
    worker = workers - 1 - tl.program_id(0) // V.heads.kv_heads
    share, total, index, row_start = find_work(batch, worker, workers, worker, V, "")
    position = worker * share
    while position < tl.minimum((worker + 1) * share, total):
        row = read_row(batch, index, V, "")
        query_tile = position - row_start
        if query_tile < row_cost(batch, row, query_tile, V):
            span = keys_seen(batch, row, query_tile, V)
            queries = query_tile * V.tiling.queries + tl.arange(0, V.tiling.queries)
            live, channels = queries < row.tokens * V.heads.group, tl.arange(0, V.heads.value_block)
            state = _attend_to_range(source, pool, batch, index, row, kv_head, queries, span, V)
            finish(output, state, index, row.first_token, kv_head, queries, live, channels, V)
            position += 1
        else:
            index += 1
            row_start = position


@triton.jit(
    do_not_specialize=[
        *("rows", "tokens", "first_row", "end_row", "pages", "table_stride", "table_width"),
        *("window", "lookahead", "slopes_row_stride", "crowded", "partials", "block_partials"),
    ],
    do_not_specialize_on_alignment=["block_table", "seq_lens", "cu_seqlens_q", "page_indptr"],
)
def paged_attention(
    scratch,
    query,
    key_cache,
    value_cache,
    block_table,
    seq_lens,
    cu_seqlens_q,
    page_indptr,
    alibi_slopes,
    k_scales,
    out,
    lse,
    sinks,
    v_scales,
    v_scale: float,
    k_scale: float,
    scale: float,
    softcap: float,
    rows: int,
    first_row: int,
    end_row: int,
    pages: int,
    table_stride: int,
    table_width: int,
    window: int,
    lookahead: int,
    crowded: int,
    query_row_stride: int,
    query_token_stride: int,
    query_head_stride: int,
    slopes_row_stride: int,
    tokens: int,
    out_row_stride: int,
    out_token_stride: int,
    out_head_stride: int,
    partials: int,
    block_partials: int,
    V: tl.constexpr,
) -> None:
    """softmax(scale * q . k) . v over paged keys; `V` is a `heuristics.Variant`."""
    lane, lanes = tl.program_id(0), tl.num_programs(0)
    if V.ragged and not V.prompts:
        # Later query tiles are mostly idle, so they wait their turn on the grid's slowest axis.
        lane += lanes * tl.program_id(2)
        lanes *= tl.num_programs(2)
    kv_head = (lane % V.heads.kv_heads).to(tl.int64)
    keys = key_cache + kv_head * V.key_head_stride
    pool = Pool(
        keys,
        value_cache + kv_head * V.value_head_stride,
        block_table,
        pages,
    )
    source = QuerySource(
        query, k_scales, alibi_slopes, scale, k_scale, softcap,
        query_row_stride, query_token_stride, query_head_stride, slopes_row_stride,
    )  # fmt: skip
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, rows, tokens,
        table_stride, table_width, window, lookahead, crowded, first_row, end_row,
    )  # fmt: skip
    output = Output(
        out,
        lse,
        sinks,
        v_scales,
        v_scale,
        out_row_stride,
        out_token_stride,
        out_head_stride,
        tokens,
    )
    if V.prompts:
        _serve_prompts(source, pool, batch, output, V)
    else:
        buffers = Scratch(scratch, partials, block_partials, lane, lanes)
        _serve_split_rows(source, pool, batch, output, buffers, V)
