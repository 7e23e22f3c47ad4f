"""Chooses each pass's rows and tokens, and their pages. It holds no tensor."""

import math
import typing
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .._ops.pages import PAGE
from .._runtime.integers import ceil_div
from .pages import SPARE_PAGE, PagePool
from .sequence import Sequence

# Slots kept before a window. A kernel's first tile starts there, and a step may be taken back.
WINDOW_MARGIN = 128


class Chunk(NamedTuple):
    """Some new slots of a row: a part of its prompt, or a decode step's one."""

    sequence: Sequence
    begin: int
    end: int


class Entry(NamedTuple):
    """A new entry of a pool's page table."""

    pool: int
    row: int
    block: int
    page: int
    holes: int


class Scheduler:
    """Prompts go in the order of their rows, so a shared block is written before another reads it."""

    def __init__(self, windows: typing.Sequence[int | None]) -> None:
        """Each pool keeps so many of a row's latest slots, or all."""
        self._windows, self.pools = windows, [PagePool() for _ in windows]
        self.running: dict[int, Sequence] = {}
        self.entries: list[Entry] = []  # for the caller to take
        self._known: dict[Hashable, int] = {}  # each full block of a prompt, with those before it
        self._latest: list[Chunk] = []

    def add(self, sequence: Sequence, contents: typing.Sequence[Hashable] | None = None) -> None:
        """With all that each slot's keys depend on, it skips the blocks that an earlier row has."""
        length, earlier = len(sequence.is_stored), -1
        for begin in range(0, length, PAGE):
            block: Hashable = sequence.row, begin
            # The last token is always computed, for its logits.
            if contents is not None and begin + PAGE < length:
                chain = earlier, tuple(contents[begin : begin + PAGE])
                if chain in self._known:
                    sequence.cached = begin + PAGE
                block = earlier = self._known.setdefault(chain, len(self._known))
            sequence.blocks.append(block if 1 in sequence.is_stored[begin : begin + PAGE] else None)
        for number, pool in enumerate(self.pools):
            sequence.released.append(first := self._first_needed(sequence, number))
            sequence.pages.append([SPARE_PAGE] * first)
            for held in sequence.blocks[first:]:
                if held is not None:
                    pool.hold(held)
        self.running[sequence.row] = sequence

    def place_cached(self) -> None:
        """Give pages to the slots that the caller has filled."""
        for sequence in self.running.values():
            self._extend(sequence, sequence.cached)

    def next_prompts(self, budget: float = math.inf, longest: float = math.inf) -> list[Chunk]:
        """At most `budget` tokens, and `longest` of a row. None once all prompts are computed."""
        self._slide()
        for sequence in self.running.values():
            room = longest
            while min(budget, room) and (run := sequence.next_run()):
                count = int(min(run[1] - run[0], budget, room))
                self._take(sequence, run[0], run[0] + count)
                budget, room = budget - count, room - count
        return self._latest

    def next_step(self) -> list[Chunk]:
        self._slide()
        for sequence in self.running.values():
            self._take(sequence, sequence.cached, sequence.cached + 1)
        return self._latest

    def drop(self, rows: Iterable[int]) -> None:
        for row in rows:
            if sequence := self.running.pop(row, None):
                for number in range(len(self.pools)):
                    self._release(sequence, number, len(sequence.blocks))

    def _take(self, sequence: Sequence, begin: int, end: int) -> None:
        self._latest.append(Chunk(sequence, begin, end))
        sequence.cached = end
        if end > len(sequence.pages[0]) * PAGE:
            self._extend(sequence, end)

    def _extend(self, sequence: Sequence, end: int) -> None:
        count = ceil_div(end, PAGE)
        while len(sequence.blocks) < count:
            sequence.blocks.append((sequence.row, len(sequence.blocks) * PAGE))
            for pool in self.pools:
                pool.hold(sequence.blocks[-1])
        for number, (pool, pages) in enumerate(zip(self.pools, sequence.pages, strict=True)):
            for index in range(len(pages), count):
                block = sequence.blocks[index]
                pages.append(SPARE_PAGE if block is None else pool.page_of(block))
                if block is not None:
                    holes = sequence.holes(index)
                    self.entries.append(Entry(number, sequence.row, index, pages[-1], holes))

    def _slide(self) -> None:
        """Before a pass takes any page, as all its chunks read what they saw when it was scheduled."""
        for number, window in enumerate(self._windows):
            for sequence, _, _ in self._latest if window else ():
                self._release(sequence, number, self._first_needed(sequence, number))
        self._latest = []

    def _first_needed(self, sequence: Sequence, pool: int) -> int:
        window = self._windows[pool]
        return max(sequence.cached - window - WINDOW_MARGIN, 0) // PAGE if window else 0

    def _release(self, sequence: Sequence, pool: int, end: int) -> None:
        for block in sequence.blocks[sequence.released[pool] : end]:
            if block is not None:
                self.pools[pool].release(block)
        sequence.released[pool] = max(sequence.released[pool], end)
