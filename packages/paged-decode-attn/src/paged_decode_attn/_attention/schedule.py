"""The host's half of the schedule: how many programs there are, and how much scratch they need.

`kernels/schedule.py` is the other half, which reads the lengths and gives each program its keys.
"""

import math
from typing import NamedTuple

from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.spec import Spec
from .call import Attention, tokens_of
from .family import Family, Tiling, Work
from .problem import Problem

SCRATCH_BYTES = 60_000_000
INVARIANT_PIECE_KEYS = 512  # long enough to hide the start of a piece's pipeline
_LARGEST_GRID_AXIS = 65535


class Sizes(NamedTuple):
    rows: int  # with two more if ragged; see `kernels.rows.read_row`
    tokens: int  # of each row, or of the whole batch if ragged
    longest: int  # no row has more keys


class SplitSchedule(NamedTuple):
    query_tiles: int
    workers: int  # programs for each KV head and query tile
    rows_per_launch: int
    partials: int  # results of pieces, one for each query
    block_partials: int


def sizes_of(call: Attention[Spec]) -> Sizes:
    rows = call.seq_lens.shape[0] + (2 if call.cu_seqlens_q else 0)
    return Sizes(rows, tokens_of(call), call.block_table.shape[-1] * call.key_cache.shape[1])


def batch_arguments(call: Attention[Spec], sizes: Sizes) -> dict[str, int]:
    """The integers of `kernels.rows.Batch` and `kernels.results.Output` that a call fixes."""
    table, out = call.block_table, call.out
    return {
        "rows": call.seq_lens.shape[0],
        "tokens": sizes.tokens,
        "table_stride": table.stride(0),
        "table_width": table.shape[-1] if call.key_cache.shape[0] else 0,
        "window": call.window,
        "lookahead": call.lookahead,
        "out_row_stride": 0 if call.cu_seqlens_q else out.stride(0),
        "out_token_stride": out.stride(-3) if sizes.tokens > 1 else 0,
        "out_head_stride": out.stride(-2),
    }


def describe_work(
    card: Hardware, problem: Problem, family: Family, tiling: Tiling, fewest: int, most: int
) -> Work:
    run = math.gcd(problem.key_format.page_size, tiling.keys)
    return Work(
        fewest_tokens=fewest,
        most_tokens=most,
        tiling=tiling,
        splits_keys=family.splits_keys,
        run=run if 8 * run >= tiling.keys else 1,  # more than 8 page lookups a tile go by key
        invariant_pieces=_workers(card, problem, tiling, problem.heads.group),
        dependent_launch=card.dependent_launch,
    )


def partial_words(problem: Problem) -> int:
    return problem.value_format.channels + 2


def most_partials(problem: Problem) -> int:
    return SCRATCH_BYTES // (4 * partial_words(problem))


def split_schedule(card: Hardware, problem: Problem, work: Work, sizes: Sizes) -> SplitSchedule:
    (rows, tokens, longest), heads, tile = sizes, problem.heads, work.tiling.queries
    most_tokens = min(tokens, work.most_tokens)
    most_queries = most_tokens * heads.group
    query_tiles = ceil_div(most_queries, tile)
    # Most rows of a ragged batch have one token, which leaves the later query tiles idle.
    workers = _workers(card, problem, work.tiling, heads.group if problem.ragged else most_queries)

    if problem.batch_invariant:
        # A row of T tokens has at most ceil(invariant_pieces / T) pieces, of T * group partials.
        by_length = max(ceil_div(longest, INVARIANT_PIECE_KEYS), 1) * most_tokens
        block_partials = min(work.invariant_pieces + most_tokens - 1, by_length) * heads.group
        row_partials = heads.kv_heads * block_partials
        launches = ceil_div(rows, max(most_partials(problem) // row_partials, 1))
        rows = min(ceil_div(rows, launches), _LARGEST_GRID_AXIS)
        return SplitSchedule(query_tiles, workers, rows, rows * row_partials, block_partials)
    block_partials = min(most_queries, tile)
    worker_partials = 2 * heads.kv_heads * query_tiles * block_partials
    workers = min(workers, most_partials(problem) // worker_partials or 1)
    return SplitSchedule(query_tiles, workers, rows, workers * worker_partials, block_partials)


def unsplit_workers(problem: Problem, work: Work, sizes: Sizes) -> int:
    """At least as many as a KV head has query tiles."""
    tiles = ceil_div(sizes.tokens * problem.heads.group, work.tiling.queries)
    if problem.ragged:
        return tiles + min(sizes.rows, sizes.tokens // work.fewest_tokens)
    return tiles * sizes.rows


def _workers(card: Hardware, problem: Problem, tiling: Tiling, queries: int) -> int:
    programs = card.multiprocessors * tiling.programs_per_sm
    return programs // (problem.heads.kv_heads * ceil_div(queries, tiling.queries)) or 1
