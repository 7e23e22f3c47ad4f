"""The host's half of the schedule: how many programs there are, and how much scratch they need.

`kernels/schedule.py` is the other half, which reads the lengths and gives each program its keys.
"""

import math
from typing import NamedTuple

from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.plan import Step
from .._runtime.spec import Spec
from .call import Attention, extra_width, rows_of
from .family import Family, Tiling, TokenRange, Work
from .problem import Problem, rows_alone

SCRATCH_BYTES = 60_000_000
_RESTART_KEYS = 128  # what a program could read while it starts a row
BLOCK_ROWS = 256  # the most whose lengths one program reads
_SUM_ROW_BLOCKS = Kernel(".kernels.schedule", "sum_row_blocks", __package__)


class SplitSchedule(NamedTuple):
    query_tiles: int
    workers: int  # programs for each KV head and query tile
    partials: int  # results of pieces, one for each query
    block_partials: int
    restart_cost: int  # what starting a row counts as, in key tiles


def longest_row(call: Attention[Spec]) -> int:
    listed = call.block_table.shape[-1] * (1 if call.sparse else call.key_cache.shape[1])
    return listed + extra_width(call)


def aligned(words: int) -> int:
    """Triton compiles anew for an offset that is no multiple of 16."""
    return ceil_div(words, 16) * 16


def describe_work(card: Hardware, problem: Problem, family: Family, tiling: Tiling) -> Work:
    anywhere = problem.sparse or (problem.batch_invariant and problem.first_keys)  # a tile starts
    run = 1 if anywhere else math.gcd(problem.key_format.page_size, tiling.keys)
    return Work(
        tiling=tiling,
        has_task_list=family.has_task_list,
        run=run if 8 * run >= tiling.keys else 1,  # more than 8 page lookups a tile go by key
        dependent_launch=card.dependent_launch,
    )


def row_block_sums(
    problem: Problem, work: Work, batch: dict[str, int], query_tiles: int, costs_start: int
) -> list[Step]:
    """The launch that a batch of several blocks needs first."""
    blocks = ceil_div(batch["rows"], BLOCK_ROWS)
    if blocks <= 1:
        return []
    options = {"P": rows_alone(problem), "W": work, "launch_pdl": work.dependent_launch}
    batch = {"extra_width": 0, **batch}
    return [
        Launch(_SUM_ROW_BLOCKS, (blocks, query_tiles), **batch, costs_start=costs_start, **options)
    ]


def partial_words(problem: Problem) -> int:
    return problem.value_format.channels + 2


def state_words(problem: Problem, work: Work, partials: int, programs: int) -> int:
    return aligned(partials * partial_words(problem)) + programs * work.fold_words


def most_partials(problem: Problem, other_words: int = 0) -> int:
    return max(SCRATCH_BYTES // 4 - other_words, 0) // partial_words(problem)


def split_schedule(
    card: Hardware, problem: Problem, work: Work, token_range: TokenRange, call: Attention[Spec]
) -> SplitSchedule:
    heads, tile, most_tokens = problem.heads, work.tiling.queries, token_range.most
    rows, most_queries = rows_of(call) or 1, most_tokens * heads.group
    query_tiles = ceil_div(most_queries, tile)
    # Most rows of a ragged batch have one token, which leaves the later query tiles idle.
    workers = _workers(card, problem, work.tiling, heads.group if problem.ragged else most_queries)

    block_partials = min(most_queries, tile)
    slot_partials = heads.kv_heads * query_tiles * block_partials
    folds = heads.kv_heads * query_tiles * workers * work.fold_words
    most_slots = most_partials(problem, folds) // slot_partials
    workers = min(workers, most_slots // 2 or 1)
    if heads.values_in_keys:
        workers = _in_step_with(rows, workers)
    # Starting a row drains the pipeline. With few rows, counting that only spoils the spread.
    restart_cost = _RESTART_KEYS // work.tiling.keys if rows > workers // 2 else 0
    if call.sparse and not (restart_cost or problem.order):
        tiles = ceil_div(longest_row(call), work.tiling.keys) or 1
        workers, restart_cost = _in_step_with_lists(rows, workers, tiles)
    slots = 2 * workers
    if problem.order:  # a row's share of the slots follows its keys, and it may need one a segment
        segments = longest_row(call) // problem.order.segment_keys + 2
        slots = max(min(most_slots, 2 * rows * segments), 1)
    return SplitSchedule(query_tiles, workers, slots * slot_partials, block_partials, restart_cost)


def _in_step_with(rows: int, workers: int) -> int:
    """Up to 5% fewer workers, if then none would cut rows of one length needlessly.

    An MLA piece's states are as large as two tiles of keys.
    """
    even = workers // rows * rows if rows <= workers else ceil_div(rows, ceil_div(rows, workers))
    return even if 20 * even >= 19 * workers else workers


def _in_step_with_lists(rows: int, workers: int, tiles: int) -> tuple[int, int]:
    """Workers and a row's padding with which no run would cross the end of a full list.

    Lists are mostly full, and so short that a second piece costs a worker more than another tile.
    """
    share = ceil_div(tiles, workers // rows)
    if share > ceil_div(rows * tiles, workers) + 1:
        return workers, 0
    return rows * ceil_div(tiles, share), ceil_div(tiles, share) * share - tiles


def _workers(card: Hardware, problem: Problem, tiling: Tiling, queries: int) -> int:
    programs = card.multiprocessors * tiling.programs_per_sm
    return programs // (problem.heads.kv_heads * ceil_div(queries, tiling.queries)) or 1
