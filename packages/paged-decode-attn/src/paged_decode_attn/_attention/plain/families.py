"""Two families over one main loop: one splits a row's keys across programs, the other its queries."""

import torch

from ..._checks import LONGEST_ROW
from ..._runtime.hardware import Hardware
from ..._runtime.integers import ceil_div
from ..._runtime.launch import Kernel, Launch
from ..._runtime.plan import Plan, Scratch
from ..._runtime.spec import Spec
from ..call import Attention
from ..combine import combine_launch
from ..family import Tiling, Work
from ..problem import Problem
from ..schedule import (
    batch_arguments,
    most_partials,
    partial_words,
    sizes_of,
    split_schedule,
    unsplit_workers,
)
from .tiling import WIDEST_QUERIES, row_independent_tiling, tiling_for

_ATTENTION = Kernel(".kernels.attention", "paged_attention", __package__)
_SPLIT_TOKENS = 8


class SplitFamily:
    """Rows with few new tokens have too few queries to fill the card."""

    name, splits_keys = "split", True

    def serves(self, card: Hardware, problem: Problem) -> int:
        """A worker leaves two pieces of each padded query tile, and one worker's must fit."""
        heads = problem.heads
        by_scratch = most_partials(problem) // (4 * heads.kv_heads * heads.group)
        return max(by_scratch, self.suits(card, problem))

    def suits(self, card: Hardware, problem: Problem) -> int:
        """Eight, or more where their query tiles have room."""
        known, group = not (problem.ragged or problem.batch_invariant), problem.heads.group
        tile = self.tiling(card, problem, WIDEST_QUERIES if known else None).queries
        return ceil_div(_SPLIT_TOKENS * group, tile) * tile // group

    def tiling(self, card: Hardware, problem: Problem, queries: int | None) -> Tiling:
        if queries is None:
            return row_independent_tiling(card, problem)
        return tiling_for(card, problem, queries)

    def plan(self, card: Hardware, problem: Problem, work: Work, call: Attention[Spec]) -> Plan:
        sizes, kv_heads = sizes_of(call), problem.heads.kv_heads
        schedule = split_schedule(card, problem, work, sizes)
        query_tiles, workers, rows_per_launch, partials, block_partials = schedule
        grid = (
            (kv_heads, workers, query_tiles)
            if problem.ragged
            else (kv_heads * query_tiles, workers)
        )
        arguments = batch_arguments(call, sizes)
        arguments.update(partials=partials, block_partials=block_partials)
        arguments.update(crowded=int(sizes.rows > workers // 2))
        steps = []
        for launch in range(ceil_div(sizes.rows, rows_per_launch)):
            first = launch * rows_per_launch
            shared = {
                **arguments,
                "first_row": first,
                "end_row": min(first + rows_per_launch, sizes.rows),
            }
            steps.append(_attention_launch(problem, work, call, grid, shared))
            steps.append(combine_launch(problem, work, sizes, schedule, shared))
        return Plan(steps, Scratch(partials * partial_words(problem), torch.float32))


class PromptFamily:
    """Rows with many new tokens fill the card with query tiles, so their keys are not split."""

    name, splits_keys = "prompt", False

    def serves(self, card: Hardware, problem: Problem) -> int:
        return LONGEST_ROW

    suits = serves

    def tiling(self, card: Hardware, problem: Problem, queries: int | None) -> Tiling:
        return tiling_for(card, problem, WIDEST_QUERIES)._replace(prefetched_keys=0)

    def plan(self, card: Hardware, problem: Problem, work: Work, call: Attention[Spec]) -> Plan:
        sizes = sizes_of(call)
        programs = problem.heads.kv_heads * unsplit_workers(problem, work, sizes)
        unused = {"scratch": None, "crowded": 0, "partials": 0, "block_partials": 0}
        shared = {**batch_arguments(call, sizes), **unused, "first_row": 0, "end_row": sizes.rows}
        return Plan([_attention_launch(problem, work, call, (programs,), shared)])


def _attention_launch(
    problem: Problem, work: Work, call: Attention[Spec], grid: tuple[int, ...], shared: dict
) -> Launch:
    query, slopes, tiling = call.query, call.alibi_slopes, work.tiling
    return Launch(
        _ATTENTION,
        grid,
        **shared,
        pages=call.key_cache.shape[0] or 1,
        query_row_stride=0 if problem.ragged else query.stride(0),
        query_token_stride=query.stride(-3) if shared["tokens"] > 1 else 0,
        query_head_stride=query.stride(-2),
        slopes_row_stride=slopes.stride(0) if slopes and len(slopes.shape) == 2 else 0,
        P=problem,
        W=work,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
        launch_pdl=work.dependent_launch,
        # The compiler may fuse differently in each variant, and a row may meet several.
        enable_fp_fusion=not problem.batch_invariant,
    )
