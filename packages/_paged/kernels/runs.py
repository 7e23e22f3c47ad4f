"""A program's walk along its equal run of key tiles, across row boundaries.

The grid is (lanes, workers); a lane is a KV head and a query tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .masks import Span, keys_seen
from .order import next_edge, piece_of, segment_at
from .rows import Batch, Row, read_row
from .schedule import (
    cut_at_segments,
    find_work,
    part_of,
    queries_in_tile,
    row_cost,
    worker_partials,
)
from .tasks import Task


class Run(NamedTuple):
    """In key tiles, with all rows' laid end to end."""

    row_index: tl.tensor
    row_start: tl.tensor
    position: tl.tensor
    stop: tl.tensor
    share: tl.tensor  # of each worker
    total: tl.tensor


@triton.jit
def lane_and_lanes(P: tl.constexpr) -> tl.tuple:
    lane, lanes = tl.program_id(0), tl.num_programs(0)
    if P.ragged:
        # Later query tiles are mostly idle, so they wait their turn on the grid's slowest axis.
        lane += lanes * tl.program_id(2)
        lanes *= tl.num_programs(2)
    return lane, lanes


@triton.jit
def own_run(
    batch: Batch, sums, places: tl.tuple, P: tl.constexpr, W: tl.constexpr, CACHE: tl.constexpr
) -> Run:
    worker, query_tile = tl.program_id(1), lane_and_lanes(P)[0] // P.heads.kv_heads
    share, total, index, row_start = find_work(
        batch, sums, places, worker, tl.num_programs(1), query_tile, P, W, CACHE
    )
    start, stop = worker * share, tl.minimum((worker + 1) * share, total)
    return Run(index, row_start, start, stop, share, total)


@triton.jit
def piece_at_segments(
    run: Run,
    row: Row,
    span: Span,
    cost: tl.tensor,
    slots: tl.tensor,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """A batch-invariant row's next piece that starts in the run.

    Returns its keys, its slot or -1 if it is the whole row, whether there is one, and the row's tile
    from which to look for another.
    """
    KEYS: tl.constexpr = W.tiling.keys
    line, passed = (run.row_start, cost, run.share, run.total), run.position - run.row_start
    kept, pieces, slot = cut_at_segments(row, span, line, slots, P, W)
    before = segment_at(row, span.first + tl.maximum(passed - 1, 0) * KEYS, P)
    piece = tl.where(passed > 0, tl.maximum(before - kept, 0) + 1, 0)
    keys = piece_of(row, span, kept, piece, P)
    last_start = span.first + (tl.minimum(run.stop - run.row_start, cost) - 1) * KEYS
    exists = (piece < pieces) & (keys.first <= last_start)
    if W.fold_words:
        end_tile = tl.where(exists & (piece + 1 < pieces), (keys.end - span.first) // KEYS, cost)
    else:  # the plain loop stores each segment's state as it goes, and so takes all at once
        end = tl.maximum(tl.minimum(next_edge(row, last_start, P), span.end), keys.end)
        keys, end_tile = Span(keys.first, keys.begin, end), cost
    return keys, tl.where(pieces > 1, slot + piece, -1), exists, end_tile


@triton.jit
def next_piece(
    batch: Batch, run: Run, room: tl.tuple, P: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """The run's first task, whether it has any work, and the rest of the run.

    `room` is how many states the scratch buffer holds, and how many a piece leaves.
    """
    index, row_start, position, stop, share, total = run
    partials, block_partials = room
    lane, lanes = lane_and_lanes(P)
    query_tile = lane // P.heads.kv_heads
    row = read_row(batch, index, P, "")
    cost = row_cost(batch, row, query_tile, P, W)
    first_tile, first_query = position - row_start, query_tile * W.tiling.queries
    if P.batch_invariant:
        slots, span = partials // (lanes * block_partials), keys_seen(batch, row, query_tile, P, W)
        span, slot, exists, end_tile = piece_at_segments(run, row, span, cost, slots, P, W)
        task = Task(index, row, first_query, span, (slot * lanes + lane) * block_partials)
        exists &= queries_in_tile(batch, row, query_tile, P, W) > 0
    else:
        end_tile = tl.minimum(stop - row_start, cost)
        block = worker_partials(tl.program_id(1), first_tile == 0, lane, lanes, block_partials)
        span = part_of(keys_seen(batch, row, query_tile, P, W), first_tile, end_tile, W)
        block = tl.where(end_tile - first_tile == cost, -1, block)
        task = Task(index, row, first_query, span, block)
        exists = (queries_in_tile(batch, row, query_tile, P, W) > 0) & (first_tile < end_tile)
    position, done = row_start + end_tile, end_tile == cost
    index, row_start = index + done.to(tl.int32), tl.where(done, position, row_start)
    return task, exists, Run(index, row_start, position, stop, share, total)
