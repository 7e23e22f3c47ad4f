"""The plan step, done on the device: which keys of which rows each program attends to.

A row's queries for one KV head are its (token, head in the group) pairs, in that order. They are
cut into query tiles, and the keys that a query tile sees are cut into key tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..heuristics import INVARIANT_PIECE_KEYS, LONGEST_ROW
from .softmax import Span

_LONGEST_ROW = tl.constexpr(LONGEST_ROW)
_INVARIANT_PIECE_KEYS = tl.constexpr(INVARIANT_PIECE_KEYS)
_RESTART_KEYS = tl.constexpr(128)  # what a program could read while it starts a row
_FEW_ROWS = tl.constexpr(32)  # one warp scans these with no barrier
_MANY_ROWS = tl.constexpr(256)


class Batch(NamedTuple):
    seq_lens: tl.tensor
    cu_seqlens_q: tl.tensor
    page_indptr: tl.tensor
    rows: tl.tensor
    tokens: tl.tensor  # of each row, or of the whole batch if ragged
    table_stride: tl.tensor
    table_width: tl.tensor
    window: tl.tensor
    lookahead: tl.tensor
    crowded: tl.tensor  # 1 if there are enough rows for workers to get several, else 0
    first_row: tl.tensor  # this launch serves the rows from here ...
    end_row: tl.tensor  # ... to here


class Row(NamedTuple):
    length: tl.tensor
    first_token: tl.tensor
    tokens: tl.tensor
    table_start: tl.tensor
    valid: tl.tensor


@triton.jit
def divide_up(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """For numbers that are not negative, where unsigned division takes fewer instructions."""
    return ((dividend + divisor - 1).to(tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)


@triton.jit
def read_row(batch: Batch, index: tl.tensor, V: tl.constexpr, CACHE: tl.constexpr) -> Row:
    """One row or a vector of rows. A row with a bad length or bad bounds has length 0."""
    real = index < batch.rows
    length = tl.load(batch.seq_lens + index, real, other=0, cache_modifier=CACHE)
    if V.flat_table:
        start = tl.load(batch.page_indptr + index, real, other=0, cache_modifier=CACHE)
        end = tl.load(batch.page_indptr + index + 1, real, other=0, cache_modifier=CACHE)
        pages = tl.where((start >= 0) & (start <= end) & (end <= batch.table_width), end - start, 0)
        table_start = start.to(tl.int64)
    else:
        pages = batch.table_width
        table_start = index.to(tl.int64) * batch.table_stride
    valid = length <= tl.minimum(pages.to(tl.int64) * V.page_size, _LONGEST_ROW)
    if V.ragged:
        # Two rows with no keys follow the batch. They own the tokens after and before all others.
        last_index = tl.where(real, index + 1, 0)
        first = tl.load(batch.cu_seqlens_q + index, index <= batch.rows, 0, cache_modifier=CACHE)
        last = tl.load(batch.cu_seqlens_q + last_index, cache_modifier=CACHE)
        last = tl.where(index == batch.rows, batch.tokens, last)
        valid &= (first >= 0) & (last <= batch.tokens)
        first_token = tl.minimum(tl.maximum(first, 0), batch.tokens).to(tl.int32)
        tokens = tl.minimum(tl.maximum(last, first_token), batch.tokens).to(tl.int32) - first_token
    else:
        first_token = tl.zeros_like(index)
        tokens = first_token + (batch.tokens if V.several_tokens else 1)
    length = tl.where(valid, tl.maximum(length, 0), 0).to(tl.int32)
    return Row(length, first_token, tokens, table_start, valid)


@triton.jit
def queries_served(row: Row, V: tl.constexpr) -> tl.tensor:
    """How many of the row's queries are this kernel's: all or, if the other takes them, none."""
    queries = row.tokens * V.heads.group
    if V.ragged:
        queries = tl.where((row.tokens > V.split_tokens) == V.prompts, queries, 0)
    return queries


@triton.jit
def first_position(row: Row, V: tl.constexpr) -> tl.tensor:
    """Where the row's first new token stands among its keys."""
    return row.length - row.tokens if V.new_tokens_cached else row.length


@triton.jit
def keys_seen(batch: Batch, row: Row, query_tile: tl.tensor, V: tl.constexpr) -> Span:
    """The keys that any query of the tile sees."""
    begin, end = tl.zeros_like(row.length), row.length
    first_token = 0
    if V.several_tokens:
        first_query = query_tile * V.tiling.queries
        first_token = first_query // V.heads.group
        end_token = tl.minimum(
            (first_query + V.tiling.queries - 1) // V.heads.group + 1, row.tokens
        )
        end = tl.minimum(first_position(row, V) + end_token + batch.lookahead, end)
        end = tl.where(first_query < queries_served(row, V), end, 0)
    if V.window:
        begin = tl.maximum(first_position(row, V) + first_token + 1 - batch.window, 0)
    end = tl.maximum(begin, end)
    return Span(tl.where(begin < end, begin & -V.run, end), begin, end)


@triton.jit
def row_cost(batch: Batch, row: Row, query_tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Query tiles for prompts. Else key tiles, and at least one, so that each row has an owner."""
    if V.prompts:
        cost = tl.cdiv(queries_served(row, V), V.tiling.queries)
    else:
        span = keys_seen(batch, row, query_tile, V)
        cost = tl.maximum(divide_up(span.end - span.first, V.tiling.keys), 1)
        if not V.batch_invariant:
            # Starting a row drains the pipeline. With few rows, counting that only spoils the spread.
            cost += batch.crowded * (_RESTART_KEYS // V.tiling.keys)
    return cost


@triton.jit
def part_of(span: Span, first_tile: tl.tensor, end_tile: tl.tensor, V: tl.constexpr) -> Span:
    end = tl.minimum(span.first + end_tile * V.tiling.keys, span.end)
    return Span(span.first + first_tile * V.tiling.keys, span.begin, end)


@triton.jit
def queries_in_tile(row: Row, query_tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.minimum(queries_served(row, V) - query_tile * V.tiling.queries, V.tiling.queries)


@triton.jit
def invariant_piece_tiles(cost: tl.tensor, row: Row, V: tl.constexpr) -> tl.tensor:
    """The size of a batch-invariant row's pieces, which nothing but the row decides."""
    most_pieces = divide_up(V.invariant_pieces + tl.zeros_like(cost), tl.maximum(row.tokens, 1))
    return tl.maximum(divide_up(cost, most_pieces), _INVARIANT_PIECE_KEYS // V.tiling.keys)


@triton.jit
def _costs(
    batch: Batch,
    first: tl.tensor,
    query_tile: tl.tensor,
    V: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    indices = first + tl.arange(0, BLOCK)
    costs = row_cost(batch, read_row(batch, indices, V, CACHE), query_tile, V)
    return tl.where(indices < batch.end_row, costs, 0)


@triton.jit
def _rows_before(costs: tl.tensor, target: tl.tensor, BY_ROW: tl.constexpr) -> tl.tuple:
    """How many of these rows come before the target, and their summed cost."""
    if BY_ROW:
        passed = tl.arange(0, costs.shape[0]) < target
    else:
        passed = tl.cumsum(costs, 0) <= target
    return tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, costs, 0))


@triton.jit
def find_work(
    batch: Batch,
    target: tl.tensor,
    workers: tl.tensor,
    query_tile: tl.tensor,
    V: tl.constexpr,
    CACHE: tl.constexpr,
    BY_ROW: tl.constexpr = False,
) -> tl.tuple:
    """Lay the rows' costs end to end and give each worker an equal share.

    Returns the share, the total, and the index and the start of one row: the one in which the
    share of worker `target` starts or, with `BY_ROW`, row `target` of this launch.
    """
    if batch.end_row - batch.first_row <= _FEW_ROWS:
        few = _costs(batch, batch.first_row, query_tile, V, CACHE, _FEW_ROWS)
        total = tl.sum(few)
        share = divide_up(total, workers)
        skipped, row_start = _rows_before(few, target if BY_ROW else target * share, BY_ROW)
    else:
        many = _costs(batch, batch.first_row, query_tile, V, CACHE, _MANY_ROWS)
        sums = many
        for first in tl.range(
            batch.first_row + _MANY_ROWS, batch.end_row, _MANY_ROWS, num_stages=1
        ):
            sums += _costs(batch, first, query_tile, V, CACHE, _MANY_ROWS)
        total = tl.sum(sums)
        share = divide_up(total, workers)
        goal = target if BY_ROW else target * share
        skipped, row_start = _rows_before(many, goal, BY_ROW)
        scanned = _MANY_ROWS
        while (skipped == scanned) & (batch.first_row + scanned < batch.end_row):
            costs = _costs(batch, batch.first_row + scanned, query_tile, V, CACHE, _MANY_ROWS)
            rows, cost = _rows_before(costs, goal - (scanned if BY_ROW else row_start), BY_ROW)
            skipped += rows
            row_start += cost
            scanned += _MANY_ROWS
    return share, total, batch.first_row + skipped, row_start
