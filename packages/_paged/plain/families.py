"""Two families over one main loop: one for rows with few new tokens, and one for any."""

from ..._runtime.formats import SCALED_LAYOUTS
from ..._runtime.hardware import Hardware
from ..._runtime.launch import Kernel
from ..._runtime.plan import Plan
from ..._runtime.spec import Spec
from ..call import Attention
from ..checks import LONGEST_ROW
from ..family import Tiling, TokenRange, Work
from ..hopper.latent import serves_latents
from ..problem import Problem
from ..runs import USUAL_MOST_TOKENS, runs_plan, tokens_in_tiles
from ..schedule import most_partials
from ..task_list import task_list_plan
from .tiling import WIDEST_QUERIES, for_rows, prompt_tiling, split_tiling

_SPLIT = Kernel(".kernels.split", "paged_attention", __package__)
_PROMPT = Kernel(".kernels.prompt", "prompt_attention", __package__)


class SplitFamily:
    """Rows with few new tokens have too few queries to fill the card."""

    name, has_task_list = "split", False

    def serves(self, card: Hardware, problem: Problem) -> int:
        """A worker leaves two pieces of each padded query tile, and one worker's must fit."""
        heads = problem.heads
        by_scratch = most_partials(problem) // (4 * heads.kv_heads * heads.group)
        return max(by_scratch, self.suits(card, problem))

    def suits(self, card: Hardware, problem: Problem) -> int:
        """Eight, or more where their query tiles have room."""
        tile = split_tiling(card, problem, None if problem.ragged else WIDEST_QUERIES).queries
        if serves_latents(card, problem):  # which is quicker than a second query tile
            slow = problem.key_format.layout in SCALED_LAYOUTS or problem.batch_invariant
            slow |= problem.key_format.element.bytes == 2 and problem.heads.main_block > 256
            return 0 if slow else min(tile, 16) // problem.heads.group
        return tokens_in_tiles(problem, USUAL_MOST_TOKENS, tile)

    def overlaps(self, problem: Problem) -> bool:
        return False

    def tiling(self, card: Hardware, problem: Problem, queries: int | None, rows: int) -> Tiling:
        return for_rows(card, problem, split_tiling(card, problem, queries), rows)

    def plan(
        self,
        card: Hardware,
        problem: Problem,
        work: Work,
        token_range: TokenRange,
        call: Attention[Spec],
    ) -> Plan:
        return runs_plan(
            card, problem, work, token_range, call, _SPLIT, maxnreg=work.tiling.registers
        )


class PromptFamily:
    """For every card and every problem but an extra cache, whose rows have one token."""

    name, has_task_list = "prompt", True

    def serves(self, card: Hardware, problem: Problem) -> int:
        return 0 if problem.extra_format else LONGEST_ROW

    suits = serves

    def overlaps(self, problem: Problem) -> bool:
        return False

    def tiling(self, card: Hardware, problem: Problem, queries: int | None, rows: int) -> Tiling:
        return prompt_tiling(card, problem)

    def plan(
        self,
        card: Hardware,
        problem: Problem,
        work: Work,
        token_range: TokenRange,
        call: Attention[Spec],
    ) -> Plan:
        return task_list_plan(
            card, problem, work, token_range, call, _PROMPT, maxnreg=work.tiling.registers
        )
