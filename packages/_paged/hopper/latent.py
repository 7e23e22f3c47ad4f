"""MLA with many heads on Hopper: two families, which differ only in where their tasks come from."""

from typing import Any

from ..._runtime.hardware import Hardware
from ..._runtime.launch import Kernel
from ..._runtime.plan import Plan
from ..._runtime.spec import Spec
from ..call import Attention
from ..checks import LATENTS, LONGEST_ROW
from ..family import Tiling, TokenRange, Work
from ..problem import Problem
from ..runs import USUAL_MOST_TOKENS, runs_plan, tokens_in_tiles
from ..schedule import most_partials
from ..task_list import task_list_plan
from .boxes import PageBoxes
from .family import LINE_CHANNELS, THREAD_REGISTERS, for_gluon, runs_gluon

_IN_RUNS = Kernel(".kernels.latent.attention", "latent_attention_in_runs", __package__)
_FROM_TASK_LIST = Kernel(
    ".kernels.latent.attention", "latent_attention_from_task_list", __package__
)
# The queries and two stages of keys fill the shared memory, and the sums two groups' registers.
LATENT_TILING = Tiling(64, 64, 4, 2, 1, False, 0, 1)


def has_latents(problem: Problem) -> bool:
    heads = problem.heads
    return heads.values_in_keys and heads.kv_heads == 1 and heads.main_block in LATENTS


def serves_latents(card: Hardware, problem: Problem) -> bool:
    return has_latents(problem) and runs_gluon(card, problem)


def _for_kernel(
    problem: Problem, work: Work, call: Attention[Spec]
) -> tuple[Problem, Work, dict[str, Any]]:
    """And the launch's options. Where a page holds whole tiles of 16 bits, they come as boxes."""
    keys = work.tiling.keys
    whole = work.run == keys and problem.key_format.element.bytes == 2 and not call.key_cache.empty
    problem, work = for_gluon(problem, work)
    boxes = PageBoxes("key_cache", (1, 1, keys, LINE_CHANNELS)) if whole else None
    options = {"boxes": boxes, "maxnreg": THREAD_REGISTERS}
    return problem, work._replace(run=keys if whole else 1), options


class LatentSplit:
    name, has_task_list = "latent-split", False

    def serves(self, card: Hardware, problem: Problem) -> int:
        by_scratch = most_partials(problem) // (4 * problem.heads.group)
        return by_scratch if serves_latents(card, problem) else 0

    def suits(self, card: Hardware, problem: Problem) -> int:
        """An idle query tile takes a whole multiprocessor, so none is launched on a guess."""
        usual = 1 if problem.ragged else USUAL_MOST_TOKENS
        tokens = tokens_in_tiles(problem, usual, LATENT_TILING.queries)
        return min(tokens, self.serves(card, problem))

    def overlaps(self, problem: Problem) -> bool:
        return True

    def tiling(self, card: Hardware, problem: Problem, queries: int | None, rows: int) -> Tiling:
        return LATENT_TILING

    def plan(
        self,
        card: Hardware,
        problem: Problem,
        work: Work,
        token_range: TokenRange,
        call: Attention[Spec],
    ) -> Plan:
        problem, work, options = _for_kernel(problem, work, call)
        return runs_plan(card, problem, work, token_range, call, _IN_RUNS, **options)


class LatentPrompt:
    name, has_task_list = "latent-prompt", True

    def serves(self, card: Hardware, problem: Problem) -> int:
        return LONGEST_ROW if serves_latents(card, problem) and not problem.extra_format else 0

    suits = serves

    def overlaps(self, problem: Problem) -> bool:
        return False

    def tiling(self, card: Hardware, problem: Problem, queries: int | None, rows: int) -> Tiling:
        return LATENT_TILING

    def plan(
        self,
        card: Hardware,
        problem: Problem,
        work: Work,
        token_range: TokenRange,
        call: Attention[Spec],
    ) -> Plan:
        problem, work, options = _for_kernel(problem, work, call)
        return task_list_plan(card, problem, work, token_range, call, _FROM_TASK_LIST, **options)
