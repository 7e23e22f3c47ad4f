"""Which families serve a problem, and with which tilings."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._runtime.arguments import require_choice
from .._runtime.hardware import Hardware
from .._runtime.operator import forget_plans
from .family import Family, Tiling, Work
from .plain.families import PromptFamily, SplitFamily
from .problem import Problem
from .schedule import describe_work

# In order of preference. Each takes the rows that suit it, of those that are left.
FAMILIES: dict[str, Family] = {family.name: family for family in (SplitFamily(), PromptFamily())}
_forcing: tuple[str | None, dict[str, Any]] = (None, {})


def choose(card: Hardware, problem: Problem, tokens: int) -> list[tuple[Family, Work]]:
    """`tokens` is each row's count or, if ragged, the total, so that a row may have any up to it."""
    name, changes = _forcing
    tokens_matter = not (problem.ragged or problem.batch_invariant)
    queries = tokens * problem.heads.group if tokens_matter else None
    chosen, fewest = [], 1
    for family in [FAMILIES[name]] if name else FAMILIES.values():
        most = family.serves(card, problem)
        most = most if name else min(most, family.suits(card, problem))
        if fewest <= most and (problem.ragged or tokens <= most):
            tiling = family.tiling(card, problem, queries)._replace(**changes)
            chosen.append((family, describe_work(card, problem, family, tiling, fewest, most)))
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
