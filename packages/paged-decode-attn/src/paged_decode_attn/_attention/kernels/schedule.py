"""The plan step, done on the device: which keys of which rows each program attends to.

A row's queries are cut into query tiles, and the keys that a query tile sees into key tiles.
"""

import triton
import triton.language as tl

from ..schedule import INVARIANT_PIECE_KEYS
from .masks import Span, keys_seen
from .rows import Batch, Row, queries_served, read_row

_INVARIANT_PIECE_KEYS = tl.constexpr(INVARIANT_PIECE_KEYS)
_RESTART_KEYS = tl.constexpr(128)  # what a program could read while it starts a row
_FEW_ROWS = tl.constexpr(32)  # one warp scans these with no barrier
_MANY_ROWS = tl.constexpr(256)


@triton.jit
def divide_up(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """For numbers that are not negative, where unsigned division takes fewer instructions."""
    return ((dividend + divisor - 1).to(tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)


@triton.jit
def row_cost(
    batch: Batch, row: Row, query_tile: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """Query tiles if keys are not split. Else key tiles, at least one so that a row has an owner."""
    if not W.splits_keys:
        cost = tl.cdiv(queries_served(row, P, W), W.tiling.queries)
    else:
        span = keys_seen(batch, row, query_tile, P, W)
        cost = tl.maximum(divide_up(span.end - span.first, W.tiling.keys), 1)
        if not P.batch_invariant:
            # Starting a row drains the pipeline. With few rows, counting that only spoils the spread.
            cost += batch.crowded * (_RESTART_KEYS // W.tiling.keys)
    return cost


@triton.jit
def part_of(span: Span, first_tile: tl.tensor, end_tile: tl.tensor, W: tl.constexpr) -> Span:
    end = tl.minimum(span.first + end_tile * W.tiling.keys, span.end)
    return Span(span.first + first_tile * W.tiling.keys, span.begin, end)


@triton.jit
def queries_in_tile(row: Row, query_tile: tl.tensor, P: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    return tl.minimum(queries_served(row, P, W) - query_tile * W.tiling.queries, W.tiling.queries)


@triton.jit
def invariant_piece_tiles(cost: tl.tensor, row: Row, W: tl.constexpr) -> tl.tensor:
    """The size of a batch-invariant row's pieces, which nothing but the row decides."""
    most_pieces = divide_up(W.invariant_pieces + tl.zeros_like(cost), tl.maximum(row.tokens, 1))
    return tl.maximum(divide_up(cost, most_pieces), _INVARIANT_PIECE_KEYS // W.tiling.keys)


@triton.jit
def _costs(
    batch: Batch,
    first: tl.tensor,
    query_tile: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    indices = first + tl.arange(0, BLOCK)
    costs = row_cost(batch, read_row(batch, indices, P, CACHE), query_tile, P, W)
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
    P: tl.constexpr,
    W: tl.constexpr,
    CACHE: tl.constexpr,
    BY_ROW: tl.constexpr = False,
) -> tl.tuple:
    """Lay the rows' costs end to end and give each worker an equal share.

    Returns the share, the total, and the index and the start of one row: the one in which the
    share of worker `target` starts or, with `BY_ROW`, row `target` of this launch.
    """
    if batch.end_row - batch.first_row <= _FEW_ROWS:
        few = _costs(batch, batch.first_row, query_tile, P, W, CACHE, _FEW_ROWS)
        total = tl.sum(few)
        share = divide_up(total, workers)
        skipped, row_start = _rows_before(few, target if BY_ROW else target * share, BY_ROW)
    else:
        many = _costs(batch, batch.first_row, query_tile, P, W, CACHE, _MANY_ROWS)
        sums = many
        for first in tl.range(
            batch.first_row + _MANY_ROWS, batch.end_row, _MANY_ROWS, num_stages=1
        ):
            sums += _costs(batch, first, query_tile, P, W, CACHE, _MANY_ROWS)
        total = tl.sum(sums)
        share = divide_up(total, workers)
        goal = target if BY_ROW else target * share
        skipped, row_start = _rows_before(many, goal, BY_ROW)
        scanned = _MANY_ROWS
        while (skipped == scanned) & (batch.first_row + scanned < batch.end_row):
            costs = _costs(batch, batch.first_row + scanned, query_tile, P, W, CACHE, _MANY_ROWS)
            rows, cost = _rows_before(costs, goal - (scanned if BY_ROW else row_start), BY_ROW)
            skipped += rows
            row_start += cost
            scanned += _MANY_ROWS
    return share, total, batch.first_row + skipped, row_start
