"""The launches of a family whose programs take equal runs of key tiles."""

from typing import Any

import torch

from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.plan import Plan, Scratch
from .._runtime.spec import Spec
from .arguments import batch_arguments, extra_arguments, output_arguments, source_arguments
from .call import Attention, extra_width, rows_of
from .combine import combine_launch
from .family import TokenRange, Work
from .problem import Problem
from .schedule import BLOCK_ROWS, longest_row, row_block_sums, split_schedule, state_words

USUAL_MOST_TOKENS = 8  # of a row that is split; speculation seldom has more


def tokens_in_tiles(problem: Problem, tokens: int, tile: int) -> int:
    """How many fit the query tiles that `tokens` need."""
    return ceil_div(tokens * problem.heads.group, tile) * tile // problem.heads.group


def runs_plan(
    card: Hardware,
    problem: Problem,
    work: Work,
    token_range: TokenRange,
    call: Attention[Spec],
    attention: Kernel,
    **options: Any,
) -> Plan:
    rows, kv_heads, tiling = rows_of(call), problem.heads.kv_heads, work.tiling
    schedule = split_schedule(card, problem, work, token_range, call)
    query_tiles, workers, partials, block_partials, restart_cost = schedule
    grid = (kv_heads, workers, query_tiles) if problem.ragged else (kv_heads * query_tiles, workers)
    costs_start = state_words(problem, work, partials, kv_heads * query_tiles * workers)
    batch = batch_arguments(call, token_range)
    batch.update(restart_cost=restart_cost, extra_width=extra_width(call))
    shared = {**batch, **output_arguments(call), "costs_start": costs_start}
    shared.update(partials=partials, block_partials=block_partials)
    must_fill = problem.ragged and (token_range.fewest == 1 or token_range.broken_beyond)
    fills = 1 + token_range.broken_beyond if must_fill else 0
    steps = [
        *row_block_sums(problem, work, batch, query_tiles, costs_start),
        Launch(
            attention, grid, **shared, **source_arguments(call), **extra_arguments(call),
            P=problem, W=work, num_warps=tiling.warps, num_stages=tiling.stages, **options,
            launch_pdl=work.dependent_launch, enable_fp_fusion=not problem.batch_invariant,
        ),
    ]  # fmt: skip
    if problem.ragged or not problem.order or longest_row(call) > problem.order.segment_keys:
        steps.append(combine_launch(problem, work, schedule, shared, fills))  # else no row is cut
    words = costs_start + (ceil_div(rows, BLOCK_ROWS) or 1) * query_tiles
    return Plan(steps, Scratch(words, torch.float32))
