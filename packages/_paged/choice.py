"""Which families serve a problem, and with which tilings."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._runtime.arguments import require_choice
from .._runtime.hardware import Hardware
from .._runtime.operator import forget_plans
from .._runtime.spec import Spec
from .call import Attention, most_tokens_of, rows_of, tokens_of
from .family import Family, Tiling, TokenRange, Work
from .hopper.family import HopperFamily
from .hopper.latent import LatentPrompt, LatentSplit
from .plain.families import PromptFamily, SplitFamily
from .problem import Problem
from .schedule import describe_work

# In order of preference. Each takes the rows that suit it, of those that are left.
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (SplitFamily(), LatentSplit(), LatentPrompt(), HopperFamily(), PromptFamily())
}
_forcing: tuple[str | None, dict[str, Any]] = (None, {})


def choose(
    card: Hardware, problem: Problem, call: Attention[Spec]
) -> list[tuple[Family, Work, TokenRange]]:
    name, changes = _forcing
    known, total = most_tokens_of(call), tokens_of(call)
    tokens = total if known is None else known
    # The longest row's, if the host knows, or else if all others have one.
    reached = known or total - rows_of(call) + 1
    chosen: list[tuple[Family, Work, TokenRange]] = []
    fewest = 1
    for family in [FAMILIES[name]] if name else FAMILIES.values():
        most = family.serves(card, problem) if name else family.suits(card, problem)
        if fewest <= most and (problem.ragged or tokens <= most):
            mixed = problem.ragged and reached >= fewest
            if mixed and family.overlaps(problem):
                chosen, fewest = [], 1
            sized = known is not None and known <= most
            queries = tokens * problem.heads.group if sized else None
            tiling = family.tiling(card, problem, queries, rows_of(call))
            work = describe_work(card, problem, family, tiling._replace(**changes))
            limit = most if family.has_task_list else min(most, tokens)
            chosen.append((family, work, TokenRange(fewest, limit, tokens <= limit < total)))
        fewest = max(fewest, most + 1)
        if tokens < fewest:
            return chosen
    raise ValueError(
        f"query has {tokens} new tokens; expected at most {fewest - 1}, "
        f"which {f'the {name} family serves' if name else 'the kernels serve'} in such a call"
    )


@contextlib.contextmanager
def forced(family: str | None = None, **tiling: Any) -> Iterator[None]:
    """For tests and benchmarks: give every row to one family, and replace fields of the tilings.

    It holds for all threads.
    """
    global _forcing
    require_choice("family", family, [None, *FAMILIES])
    for field in tiling:
        require_choice("a field of the tiling", field, Tiling._fields)
    before, _forcing = _forcing, (family, tiling)
    forget_plans()
    try:
        yield
    finally:
        _forcing = before
        forget_plans()
