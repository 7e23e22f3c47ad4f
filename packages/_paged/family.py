"""What a family of kernels must say and do, for `choice` to give it rows."""

from typing import NamedTuple, Protocol

from .._runtime.hardware import Hardware
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from .call import Attention
from .problem import Problem


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs_per_sm: int
    keys_first: bool  # the dots' long axis holds keys and channels, not queries
    prefetched_keys: int
    parts: int  # so many neighbouring channels, which share a 16-bit word, have a dot each

    @property
    def registers(self) -> int:
        """The most for each thread with which all of a multiprocessor's programs fit at once."""
        return min(65536 // (32 * self.warps * self.programs_per_sm) // 8 * 8, 255)


class TokenRange(NamedTuple):
    """One family's part of a call: the rows with `fewest` to `most` new tokens."""

    fewest: int
    most: int
    broken_beyond: bool  # no family takes rows with more, which break `max_query_len`


class Work(NamedTuple):
    """What a family's kernels are compiled for, besides the problem."""

    tiling: Tiling
    has_task_list: bool  # else workers take equal runs of the rows' keys
    run: int  # keys of a tile that always share a page
    dependent_launch: bool
    fold_words: int = 0  # of scratch for each program, after the pieces' states


class Family(Protocol):
    name: str
    has_task_list: bool

    def serves(self, card: Hardware, problem: Problem) -> int:
        """The most new tokens of a row that it can take; 0 if it cannot take this problem."""

    def suits(self, card: Hardware, problem: Problem) -> int:
        """The most for which it is quicker than the families after it."""

    def overlaps(self, problem: Problem) -> bool:
        """Whether it should take a mixed batch's short rows too, to run them beside the long ones."""

    def tiling(self, card: Hardware, problem: Problem, queries: int | None, rows: int) -> Tiling:
        """For so many rows of `queries`, their tokens times the group; None if that is not known."""

    def plan(
        self,
        card: Hardware,
        problem: Problem,
        work: Work,
        token_range: TokenRange,
        call: Attention[Spec],
    ) -> Plan: ...
