"""Two families over one main loop: one for rows with few new tokens, and one for any."""

import torch

from ..._checks import LONGEST_ROW
from ..._runtime.hardware import Hardware
from ..._runtime.integers import ceil_div
from ..._runtime.launch import Kernel, Launch
from ..._runtime.plan import Plan, Scratch, Step
from ..._runtime.spec import Spec
from ..agenda import agenda_plan
from ..arguments import batch_arguments, output_arguments, source_arguments
from ..call import Attention
from ..combine import combine_launch
from ..family import Share, Tiling, Work
from ..problem import Problem
from ..schedule import (
    SEGMENT_ROWS,
    aligned,
    most_partials,
    partial_words,
    segment_sums,
    split_schedule,
)
from .tiling import WIDEST_QUERIES, prompt_tiling, row_independent_tiling, tiling_for

_SPLIT = Kernel(".kernels.split", "paged_attention", __package__)
_PROMPT = Kernel(".kernels.prompt", "prompt_attention", __package__)
_RESTART_KEYS = 128  # what a program could read while it starts a row
_SPLIT_TOKENS = 8


class SplitFamily:
    """Rows with few new tokens have too few queries to fill the card."""

    name, has_agenda = "split", False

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

    def overlaps(self, problem: Problem) -> bool:
        return False

    def tiling(self, card: Hardware, problem: Problem, queries: int | None) -> Tiling:
        if queries is None:
            return row_independent_tiling(card, problem)
        return tiling_for(card, problem, queries)

    def plan(
        self, card: Hardware, problem: Problem, work: Work, share: Share, call: Attention[Spec]
    ) -> Plan:
        rows, kv_heads, tiling = call.seq_lens.shape[0], problem.heads.kv_heads, work.tiling
        schedule = split_schedule(card, problem, work, share, call)
        query_tiles, workers, rows_per_launch, partials, block_partials = schedule
        grid = (
            (kv_heads, workers, query_tiles)
            if problem.ragged
            else (kv_heads * query_tiles, workers)
        )
        costs_start, batch = (
            aligned(partials * partial_words(problem)),
            batch_arguments(call, share),
        )
        # Starting a row drains the pipeline. With few rows, counting that only spoils the spread.
        if rows > workers // 2 and not problem.batch_invariant:
            batch["restart_cost"] = _RESTART_KEYS // tiling.keys
        steps: list[Step] = []
        for launch in range(ceil_div(rows, rows_per_launch) or 1):
            first = launch * rows_per_launch
            batch.update(first_row=first, end_row=min(first + rows_per_launch, rows))
            steps += segment_sums(problem, work, batch, query_tiles, costs_start)
            shared = {**batch, **output_arguments(call), "costs_start": costs_start}
            shared.update(partials=partials, block_partials=block_partials)
            steps.append(
                Launch(
                    _SPLIT, grid, **shared, **source_arguments(call), P=problem, W=work,
                    num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
                    launch_pdl=work.dependent_launch,
                    # The compiler may fuse differently in each variant, and a row may meet several.
                    enable_fp_fusion=not problem.batch_invariant,
                )
            )  # fmt: skip
            fills = 1 + share.broken_beyond if problem.ragged and launch == 0 else 0
            steps.append(combine_launch(problem, work, schedule, shared, fills))
        words = costs_start + ceil_div(rows_per_launch, SEGMENT_ROWS) * query_tiles
        return Plan(steps, Scratch(words, torch.float32))


class PromptFamily:
    """For every card and every problem."""

    name, has_agenda = "prompt", True

    def serves(self, card: Hardware, problem: Problem) -> int:
        return LONGEST_ROW

    suits = serves

    def overlaps(self, problem: Problem) -> bool:
        return False

    def tiling(self, card: Hardware, problem: Problem, queries: int | None) -> Tiling:
        return prompt_tiling(card, problem)

    def plan(
        self, card: Hardware, problem: Problem, work: Work, share: Share, call: Attention[Spec]
    ) -> Plan:
        return agenda_plan(card, problem, work, share, call, _PROMPT, maxnreg=work.tiling.registers)
