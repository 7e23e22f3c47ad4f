"""One row of a call. Its slots count from 0, and each `PAGE` of them is a block."""

import dataclasses
import typing
from collections.abc import Hashable

from .._ops.pages import PAGE


@dataclasses.dataclass(eq=False)
class Sequence:
    row: int
    is_token: bytes  # for each slot up to the prompt's end; 0 at padding
    is_stored: bytes  # the same, unless the padding is computed too
    cached: int  # slots that are in the cache, or are scheduled
    sources: typing.Sequence[int] = ()  # each slot's place among the call's prompt tokens
    position_offset: int = 0  # a generated token's position, less its slot
    # Rows that have the same block share its page. A block of padding alone is None.
    blocks: list[Hashable | None] = dataclasses.field(default_factory=list)
    # For each pool: the blocks' pages so far, and how many first blocks it no longer holds.
    pages: list[list[int]] = dataclasses.field(default_factory=list)
    released: list[int] = dataclasses.field(default_factory=list)
    # Names the state after the cached slots, as a block names a page. None is that of no text.
    state: Hashable | None = None

    def __post_init__(self) -> None:
        self.first = max(self.is_token.find(1), 0)

    def holes(self, block: int) -> int:
        """A bit for each of its slots that holds padding."""
        flags = self.is_token[block * PAGE : (block + 1) * PAGE]
        return sum(1 << n for n, flag in enumerate(flags) if not flag) if 0 in flags else 0

    def next_run(self) -> tuple[int, int] | None:
        """The first slots of the prompt that are still to be computed and follow each other."""
        if (begin := self.is_stored.find(1, self.cached)) < 0:
            return None
        end = self.is_stored.find(0, begin)
        return begin, len(self.is_stored) if end < 0 else end
