"""A program's walk along its equal run of key tiles, across row boundaries.

The grid is (lanes, workers); a lane is a KV head and a query tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .masks import keys_seen
from .rows import Batch, read_row
from .schedule import (
    divide_up,
    find_work,
    invariant_piece_tiles,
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
    return Run(index, row_start, worker * share, tl.minimum((worker + 1) * share, total))


@triton.jit
def next_piece(
    batch: Batch, run: Run, block_partials: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """The run's first task, whether it has any work, and the rest of the run."""
    index, row_start, position, stop = run
    lane, lanes = lane_and_lanes(P)
    kv_head, query_tile = lane % P.heads.kv_heads, lane // P.heads.kv_heads
    row = read_row(batch, index, P, "")
    cost = row_cost(batch, row, query_tile, P, W)
    first_tile, first_query = position - row_start, query_tile * W.tiling.queries
    if P.batch_invariant:
        # Each of the row's fixed pieces goes to the worker in whose run it starts.
        piece_tiles = invariant_piece_tiles(cost, row, W)
        piece = divide_up(first_tile, piece_tiles)
        first_tile = tl.minimum(piece * piece_tiles, cost)
        end_tile = tl.minimum(first_tile + piece_tiles, cost)
        end_tile = tl.where(row_start + first_tile < stop, end_tile, first_tile)
        block = ((index - batch.first_row) * P.heads.kv_heads + kv_head) * block_partials
        block += piece * row.tokens * P.heads.group + first_query
    else:
        end_tile = tl.minimum(stop - row_start, cost)
        block = worker_partials(tl.program_id(1), first_tile == 0, lane, lanes, block_partials)
    span = part_of(keys_seen(batch, row, query_tile, P, W), first_tile, end_tile, W)
    task = Task(index, row, first_query, span, tl.where(end_tile - first_tile == cost, -1, block))
    exists = (queries_in_tile(batch, row, query_tile, P, W) > 0) & (first_tile < end_tile)
    position, done = row_start + end_tile, end_tile == cost
    rest = Run(index + done.to(tl.int32), tl.where(done, position, row_start), position, stop)
    return task, exists, rest
