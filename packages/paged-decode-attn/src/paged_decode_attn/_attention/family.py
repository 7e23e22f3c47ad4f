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
    parts: int  # 2 if the even and the odd channels go through dots of their own

    @property
    def registers(self) -> int:
        """The most for each thread with which all of a multiprocessor's programs fit at once."""
        return min(65536 // (32 * self.warps * self.programs_per_sm) // 8 * 8, 255)


class Work(NamedTuple):
    """One family's share of a problem: the rows with `fewest_tokens` to `most_tokens` new ones."""

    fewest_tokens: int
    most_tokens: int
    tiling: Tiling
    splits_keys: bool  # else a program takes whole query tiles, and nothing is left to combine
    run: int  # keys of a tile that always share a page
    invariant_pieces: int  # the most that a batch-invariant row of one token is cut into
    dependent_launch: bool


class Family(Protocol):
    name: str
    splits_keys: bool

    def serves(self, card: Hardware, problem: Problem) -> int:
        """The most new tokens of a row that it can take; 0 if it cannot take this problem."""

    def suits(self, card: Hardware, problem: Problem) -> int:
        """The most for which it is quicker than the families after it."""

    def tiling(self, card: Hardware, problem: Problem, queries: int | None) -> Tiling:
        """For rows of `queries`, their tokens times the group; None if that must not matter."""

    def plan(self, card: Hardware, problem: Problem, work: Work, call: Attention[Spec]) -> Plan: ...
