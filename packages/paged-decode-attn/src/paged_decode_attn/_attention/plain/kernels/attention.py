"""The attention kernel. The grid is (lanes, workers); a lane is a KV head and a query tile."""

import triton
import triton.language as tl

from ...._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ...kernels.masks import Span, keys_seen
from ...kernels.results import Output, Scratch, finish, partial_pointers, worker_block
from ...kernels.rows import Batch, Row, read_row
from ...kernels.schedule import (
    divide_up,
    find_work,
    invariant_piece_tiles,
    part_of,
    queries_in_tile,
    row_cost,
)
from .loop import attend
from .pages import Pool, prefetch_keys, tile_ids
from .queries import QuerySource, load_queries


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
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    table = pool.table + row.table_start
    ids = tile_ids(table, span.first, span.end, P, W)  # in flight together with the queries
    loaded = load_queries(source, batch, index, row, kv_head, queries, P)
    weighted, maximum, total = attend(loaded, pool, table, ids, span, P, W)
    return weighted, maximum, tl.where(row.valid, total, float("nan"))


@triton.jit
def _prefetch_first_keys(
    pool: Pool,
    batch: Batch,
    worker: tl.tensor,
    workers: tl.tensor,
    query_tile: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Guess this worker's first keys from lengths and page ids that may still be changing.

    A wrong guess costs time alone. These loads bypass the L1, so that they leave nothing stale.
    """
    share, total, index, row_start = find_work(batch, worker, workers, query_tile, P, W, ".cg")
    if worker * share < total:
        row = read_row(batch, index, P, ".cg")
        first_tile = tl.maximum(worker * share - row_start, 0)
        span = part_of(keys_seen(batch, row, query_tile, P, W), first_tile, first_tile + share, W)
        prefetch_keys(pool, pool.table + row.table_start, tl.maximum(span.first, 0), span.end, P, W)


@triton.jit
def _serve_split_rows(
    source: QuerySource,
    pool: Pool,
    batch: Batch,
    output: Output,
    scratch: Scratch,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Work through an equal run of key tiles, across row boundaries."""
    worker, workers = tl.program_id(1), tl.num_programs(1)
    kv_head, query_tile = scratch.lane % P.heads.kv_heads, scratch.lane // P.heads.kv_heads
    if W.tiling.prefetched_keys:
        _prefetch_first_keys(pool, batch, worker, workers, query_tile, P, W)
    wait_for_previous(W.dependent_launch)
    let_next_start(W.dependent_launch)
    share, total, index, row_start = find_work(batch, worker, workers, query_tile, P, W, "")
    position = worker * share
    stop = tl.minimum(position + share, total)

    while position < stop:
        row = read_row(batch, index, P, "")
        cost = row_cost(batch, row, query_tile, P, W)
        served = queries_in_tile(row, query_tile, P, W)
        first_tile = position - row_start
        if P.batch_invariant:
            # Each of the row's fixed pieces goes to the worker in whose run it starts.
            piece_tiles = invariant_piece_tiles(cost, row, W)
            piece = divide_up(first_tile, piece_tiles)
            first_tile = tl.minimum(piece * piece_tiles, cost)
            end_tile = tl.minimum(first_tile + piece_tiles, cost)
            end_tile = tl.where(row_start + first_tile < stop, end_tile, first_tile)
            block = index - batch.first_row
            first_partial = piece * row.tokens * P.heads.group + query_tile * W.tiling.queries
        else:
            end_tile = tl.minimum(stop - row_start, cost)
            block, first_partial = worker_block(worker, first_tile == 0), 0

        if (served > 0) & (first_tile < end_tile):
            in_tile = tl.arange(0, W.tiling.queries)
            queries, live = query_tile * W.tiling.queries + in_tile, in_tile < served
            channels = tl.arange(0, P.heads.value_block)
            span = part_of(keys_seen(batch, row, query_tile, P, W), first_tile, end_tile, W)
            state = _attend_to_range(source, pool, batch, index, row, kv_head, queries, span, P, W)
            if end_tile - first_tile == cost:
                finish(output, state, index, row.first_token, kv_head, queries, live, channels, P)
            else:
                statistics, values = partial_pointers(scratch, block, first_partial + in_tile, P)
                mask = live[:, None] & (channels < P.value_format.channels)[None, :]
                tl.store(values[:, None] + channels[None, :], state[0], mask)
                tl.store(statistics, state[1], live)
                tl.store(statistics + 1, state[2], live)

        position = row_start + end_tile
        if end_tile == cost:
            index += 1
            row_start = position


@triton.jit
def _serve_prompts(
    source: QuerySource, pool: Pool, batch: Batch, output: Output, P: tl.constexpr, W: tl.constexpr
) -> None:
    """Take whole query tiles, each over all its keys."""
    wait_for_previous(W.dependent_launch)
    kv_head = tl.program_id(0) % P.heads.kv_heads
    workers = tl.num_programs(0) // P.heads.kv_heads
    # A causal row's last tiles are its longest, so they start first.
    worker = workers - 1 - tl.program_id(0) // P.heads.kv_heads
    share, total, index, row_start = find_work(batch, worker, workers, worker, P, W, "")
    position = worker * share
    while position < tl.minimum((worker + 1) * share, total):
        row = read_row(batch, index, P, "")
        query_tile = position - row_start
        if query_tile < row_cost(batch, row, query_tile, P, W):
            span = keys_seen(batch, row, query_tile, P, W)
            queries = query_tile * W.tiling.queries + tl.arange(0, W.tiling.queries)
            live, channels = queries < row.tokens * P.heads.group, tl.arange(0, P.heads.value_block)
            state = _attend_to_range(source, pool, batch, index, row, kv_head, queries, span, P, W)
            finish(output, state, index, row.first_token, kv_head, queries, live, channels, P)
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
    k_scale,
    out,
    lse,
    sinks,
    v_scale,
    v_factor: float,
    k_factor: float,
    scale: float,
    softcap: float,
    rows: int,
    first_row: int,
    end_row: int,
    pages: int,
    table_stride: tl.tensor,
    table_width: int,
    window: int,
    lookahead: int,
    crowded: int,
    query_row_stride: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    slopes_row_stride: tl.tensor,
    tokens: int,
    out_row_stride: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    partials: int,
    block_partials: int,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """softmax(scale * q . k) . v over paged keys."""
    lane, lanes = tl.program_id(0), tl.num_programs(0)
    if P.ragged and W.splits_keys:
        # Later query tiles are mostly idle, so they wait their turn on the grid's slowest axis.
        lane += lanes * tl.program_id(2)
        lanes *= tl.num_programs(2)
    kv_head = (lane % P.heads.kv_heads).to(tl.int64)
    pool = Pool(
        key_cache=key_cache + kv_head * P.key_format.head_stride,
        value_cache=value_cache + kv_head * P.value_format.head_stride,
        table=block_table,
        pages=pages,
    )
    source = QuerySource(
        query=query, k_scale=k_scale, k_factor=k_factor, scale=scale, softcap=softcap,
        row_stride=query_row_stride, token_stride=query_token_stride, head_stride=query_head_stride,
        slopes=alibi_slopes, slopes_row_stride=slopes_row_stride,
    )  # fmt: skip
    batch = Batch(
        seq_lens=seq_lens, cu_seqlens_q=cu_seqlens_q, page_indptr=page_indptr, rows=rows,
        tokens=tokens, table_stride=table_stride, table_width=table_width, window=window,
        lookahead=lookahead, crowded=crowded, first_row=first_row, end_row=end_row,
    )  # fmt: skip
    output = Output(
        out=out, lse=lse, sinks=sinks, v_scale=v_scale, v_factor=v_factor, row_tokens=tokens,
        row_stride=out_row_stride, token_stride=out_token_stride, head_stride=out_head_stride,
    )  # fmt: skip
    if W.splits_keys:
        buffers = Scratch(scratch, partials, block_partials, lane, lanes)
        _serve_split_rows(source, pool, batch, output, buffers, P, W)
    else:
        _serve_prompts(source, pool, batch, output, P, W)
