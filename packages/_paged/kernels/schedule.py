"""The plan step, done on the device: what rows cost, and which of their keys a worker takes.

A row's queries are cut into query tiles, and the keys that a query tile sees into key tiles.
"""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ..schedule import BLOCK_ROWS
from ..task_list import HEADER_WORDS
from .masks import Span, keys_seen
from .order import last_segment, segment_at
from .rows import BATCH_INTEGERS, BATCH_TENSORS, Batch, Row, queries_served, read_row
from .tasks import task_list_in

FEW_ROWS = tl.constexpr(32)  # one warp scans these with no barrier
ROW_BLOCK = tl.constexpr(BLOCK_ROWS)
_HEADER_WORDS = tl.constexpr(HEADER_WORDS)


@triton.jit
def divide_up(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """For numbers that are not negative, where unsigned division takes fewer instructions."""
    return ((dividend + divisor - 1).to(tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)


@triton.jit
def key_tiles(span: Span, W: tl.constexpr) -> tl.tensor:
    """At least one, so that every query has an owner.

    The maximum comes first: ptxas may fuse `max(a - b, c)` of uniform registers and drop the minus.
    """
    return divide_up(tl.maximum(span.end, span.first + 1) - span.first, W.tiling.keys)


@triton.jit
def row_cost(
    batch: Batch, row: Row, query_tile: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """In key tiles: of one query tile or, for a task list, about that of all."""
    if W.has_task_list:
        tiles = divide_up(queries_served(batch, row, P), W.tiling.queries)
        middle = key_tiles(keys_seen(batch, row, tiles // 2, P, W), W)
        cost = tl.minimum(tiles.to(tl.int64) * middle, 1 << 22).to(tl.int32)
    else:
        span = keys_seen(batch, row, query_tile, P, W)
        cost = tl.maximum(divide_up(span.end - span.first, W.tiling.keys), 1) + batch.restart_cost
    return cost


@triton.jit
def part_of(span: Span, first_tile: tl.tensor, end_tile: tl.tensor, W: tl.constexpr) -> Span:
    end = tl.minimum(span.first + end_tile * W.tiling.keys, span.end)
    return Span(span.first + first_tile * W.tiling.keys, span.begin, end)


@triton.jit
def queries_in_tile(
    batch: Batch, row: Row, query_tile: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    left = queries_served(batch, row, P) - query_tile * W.tiling.queries
    return tl.minimum(left, W.tiling.queries)


@triton.jit
def worker_partials(
    worker: tl.tensor, starts_row: tl.tensor, lane: tl.tensor, lanes: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """A worker leaves at most two pieces of `size` states: a row's end, and another's start."""
    return ((2 * worker + starts_row.to(tl.int32)) * lanes + lane) * size


@triton.jit
def cut_at_segments(
    row: Row,
    span: Span,
    line: tl.tuple,
    slots: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """The last segment of a batch-invariant row's first piece, its pieces, and their first slot.

    `line` has the row's start and cost, a worker's share, and the total. The worker in whose run the
    row starts folds the segments that start there too, and those for whose states there is no slot.
    """
    row_start, cost, share, total = line
    in_run = tl.minimum(divide_up(row_start + 1, share) * share - row_start, cost)
    grain, last = divide_up(total, slots), last_segment(row, span, P)
    slot = divide_up(row_start, grain)
    room = divide_up(row_start + cost, grain) - slot
    reached = segment_at(row, span.first + (in_run - 1) * W.tiling.keys, P)
    kept = tl.minimum(tl.maximum(reached, last + 1 - room), last)
    return kept, last + 1 - kept, slot


@triton.jit
def _costs(
    batch: Batch,
    indices: tl.tensor,
    query_tile: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    costs = row_cost(batch, read_row(batch, indices, P, CACHE), query_tile, P, W)
    return tl.where(indices < batch.rows, costs, 0)


@triton.jit
def _rows_before(
    costs: tl.tensor, places: tl.tensor, target: tl.tensor, BY_ROW: tl.constexpr
) -> tl.tuple:
    """How many of these rows come before the target, and their summed cost."""
    if BY_ROW:
        passed = places < target
    else:
        passed = tl.cumsum(costs, 0) <= target
    return tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, costs, 0))


@triton.jit(do_not_specialize=BATCH_INTEGERS, do_not_specialize_on_alignment=BATCH_TENSORS)
def sum_row_blocks(
    scratch, seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    restart_cost: int, extra_counts, extra_width: int,
    costs_start: int, P: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """Each block's cost, so that no program need read all rows. The grid is (blocks, query tiles)."""
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys, rows, tokens, table_stride,
        table_width, table_height, window, lookahead, tree_width, fewest_tokens, most_tokens,
        restart_cost, extra_counts, extra_width,
    )  # fmt: skip
    block, query_tile = tl.program_id(0), tl.program_id(1)
    let_next_start(W.dependent_launch)
    wait_for_previous(W.dependent_launch)
    costs = _costs(batch, block * ROW_BLOCK + tl.arange(0, ROW_BLOCK), query_tile, P, W, "")
    sums = (scratch + costs_start).to(tl.pointer_type(tl.int32))
    tl.store(sums + query_tile * tl.num_programs(0) + block, tl.sum(costs))
    if W.has_task_list:
        tl.store(task_list_in(scratch, 0).header + tl.arange(0, _HEADER_WORDS), 0, block == 0)


@triton.jit
def _block_costs(sums, indices: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    return tl.load(sums + indices, indices < blocks, other=0, cache_modifier=".cg")


@triton.jit
def scan_places() -> tl.tuple:
    """For scans of few rows and of a block. Gluon must make its own, with a layout."""
    return tl.arange(0, FEW_ROWS), tl.arange(0, ROW_BLOCK)


@triton.jit
def summed_costs(sums, blocks: tl.tensor, places: tl.tensor) -> tl.tensor:
    costs = places.to(tl.int64) * 0
    for first in tl.range(0, blocks, ROW_BLOCK, num_stages=1):
        costs += _block_costs(sums, first + places, blocks)
    return tl.sum(costs)


@triton.jit
def find_work(
    batch: Batch,
    sums,
    places: tl.tuple,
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
    share of worker `target` starts or, with `BY_ROW`, row `target` of this launch. With more than
    a block of rows, `sums` must hold what `sum_row_blocks` gave.
    """
    rows = batch.rows
    if rows <= FEW_ROWS:
        few = _costs(batch, places[0], query_tile, P, W, CACHE)
        total = tl.sum(few)
        share = divide_up(total, workers)
        skipped, row_start = _rows_before(
            few, places[0], target if BY_ROW else target * share, BY_ROW
        )
    else:
        blocks, passed, before, total = tl.cdiv(rows, ROW_BLOCK), 0, 0, 0
        if blocks > 1:
            sums += query_tile * blocks
            total = summed_costs(sums, blocks, places[1]).to(tl.int32)
            goal = target // ROW_BLOCK if BY_ROW else target * divide_up(total, workers)
            scanned = 0
            while (passed == scanned) & (scanned < blocks):
                costs = _block_costs(sums, scanned + places[1], blocks)
                count, cost = _rows_before(
                    costs, places[1], goal - (scanned if BY_ROW else before), BY_ROW
                )
                passed, before, scanned = passed + count, before + cost, scanned + ROW_BLOCK
        many = _costs(batch, places[1] + passed * ROW_BLOCK, query_tile, P, W, CACHE)
        total = tl.where(blocks > 1, total, tl.sum(many))
        share = divide_up(total, workers)
        left = target - passed * ROW_BLOCK if BY_ROW else target * share - before
        skipped, row_start = _rows_before(many, places[1], left, BY_ROW)
        skipped, row_start = skipped + passed * ROW_BLOCK, row_start + before
    return share, total, skipped, row_start
