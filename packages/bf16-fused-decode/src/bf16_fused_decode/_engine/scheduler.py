"""Chooses each pass's rows and tokens, and their pages. It holds no tensor."""

import math
import typing
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .._ops.delta_net import NO_STATE
from .._ops.pages import PAGE
from .._runtime.integers import ceil_div
from .pages import SPARE_PAGE, PagePool
from .sequence import Sequence

CHUNK_TOKENS = 8192  # of prompts in a pass; enough to hide the host's time for it
# Slots kept before a window. A kernel's first tile starts there, and a step may be taken back.
WINDOW_MARGIN = 128


class Chunk(NamedTuple):
    """Some new slots of a row: a part of its prompt, or a decode step's one."""

    sequence: Sequence
    begin: int
    end: int
    # The numbers of the row's states before and after them.
    source: int = NO_STATE
    target: int = NO_STATE


class Entry(NamedTuple):
    """A new entry of a pool's page table."""

    pool: int
    row: int
    block: int
    page: int
    holes: int


class Scheduler:
    """Prompts go in the order of their rows, so a shared block is written before another reads it.

    A chunk leaves its row's state as it is and writes a new one. So a step can be taken back, and rows
    that share blocks can all go on from the state after them.
    """

    def __init__(self, windows: typing.Sequence[int | None], has_states: bool = False) -> None:
        """Each pool keeps so many of a row's latest slots, or all."""
        self._windows, self.pools = windows, [PagePool() for _ in windows]
        self.running: dict[int, Sequence] = {}
        self.entries: list[Entry] = []  # for the caller to take
        self._known: dict[Hashable, int] = {}  # each full block of a prompt, with those before it
        self._numbered = self._forgotten = 0  # blocks; the first ones may have lost their pages
        self._latest: list[Chunk] = []
        self.states, self._has_states = PagePool(), has_states
        # Last shared blocks, whose states are still to be written.
        self._forks: set[Hashable] = set()
        self._read: list[Hashable] = []  # the states that the latest pass goes on from
        self._written: list[Hashable] = []

    def add(self, sequence: Sequence, contents: typing.Sequence[Hashable] | None = None) -> None:
        """With all that each slot's keys depend on, it skips the blocks that an earlier row has."""
        length, earlier = len(sequence.is_stored), -1
        for begin in range(0, length, PAGE):
            block: Hashable = sequence.row, begin
            # The last token is always computed, for its logits.
            if contents is not None and begin + PAGE < length:
                chain = earlier, tuple(contents[begin : begin + PAGE])
                earlier = self._known.get(chain, -1)
                if earlier >= self._forgotten or self.pools[0].holds(earlier):
                    sequence.cached = begin + PAGE
                else:
                    earlier = self._known[chain] = self._numbered
                    self._numbered += 1
                block = earlier
            sequence.blocks.append(block if 1 in sequence.is_stored[begin : begin + PAGE] else None)
        for number, pool in enumerate(self.pools):
            sequence.released.append(first := self._first_needed(sequence, number))
            sequence.pages.append([SPARE_PAGE] * first)
            for held in sequence.blocks[first:]:
                if held is not None:
                    pool.hold(held)
        if self._has_states and sequence.cached:
            shared = contents is not None
            sequence.state = (
                sequence.blocks[sequence.cached // PAGE - 1]
                if shared
                else (sequence.row, sequence.cached)
            )
            self.states.hold(sequence.state)
            if shared:
                self._forks.add(sequence.state)
        self.running[sequence.row] = sequence

    def forget_prompts(self) -> None:
        """Once they are computed. Later rows share only blocks that a running row still holds."""
        self._forgotten = self._numbered
        if self._has_states or any(self._windows):  # which keep too little to go on from
            self._known.clear()

    def place_cached(self) -> None:
        """Give pages to the slots that the caller has filled."""
        for sequence in self.running.values():
            self._extend(sequence, sequence.cached)

    def next_prompts(self, budget: float = math.inf, longest: float = math.inf) -> list[Chunk]:
        """At most `budget` tokens, and `longest` of a row. None once all prompts are computed."""
        self._slide()
        for sequence in self.running.values():
            room = min(longest, self._to_next_fork(sequence))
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

    def next_spans(self, spans: Iterable[tuple[Sequence, int, int]]) -> list[Chunk]:
        """A step whose tokens lie somewhere between these slots, of which none counts as cached."""
        self._slide()
        for sequence, begin, end in spans:
            self._take(sequence, begin, end)
            sequence.cached = begin
        return self._latest

    def hold(self, sequence: Sequence, end: int) -> None:
        """The blocks up to this slot, which get their pages when a pass needs them."""
        while len(sequence.blocks) * PAGE < end:
            sequence.blocks.append((sequence.row, len(sequence.blocks) * PAGE))
            for pool in self.pools:
                pool.hold(sequence.blocks[-1])

    def drop(self, rows: Iterable[int]) -> None:
        for row in rows:
            if sequence := self.running.pop(row, None):
                for number in range(len(self.pools)):
                    self._release(sequence, number, len(sequence.blocks))
                if sequence.state is not None:
                    self.states.release(sequence.state)

    def state_of(self, sequence: Sequence) -> int:
        return NO_STATE if sequence.state is None else self.states.page_of(sequence.state)

    def _to_next_fork(self, sequence: Sequence) -> float:
        """How many tokens the row may take before others need its state. 0 if it waits for one."""
        if sequence.state in self._forks:
            return 0
        for index in range(sequence.cached // PAGE, len(sequence.blocks)) if self._forks else ():
            if sequence.blocks[index] in self._forks:
                return (index + 1) * PAGE - sequence.cached
        return math.inf

    def _move_state(self, sequence: Sequence, end: int) -> tuple[int, int]:
        source, state = self.state_of(sequence), typing.cast(Hashable, (sequence.row, end))
        if sequence.state is not None:
            self._read.append(sequence.state)
        if self._forks and end % PAGE == 0 and sequence.blocks[end // PAGE - 1] in self._forks:
            self._written.append(state := sequence.blocks[end // PAGE - 1])
        self.states.hold(state)
        sequence.state = state
        return source, self.state_of(sequence)

    def _take(self, sequence: Sequence, begin: int, end: int) -> None:
        states = self._move_state(sequence, end) if self._has_states else ()
        self._latest.append(Chunk(sequence, begin, end, *states))
        sequence.cached = end
        if end > len(sequence.pages[0]) * PAGE:
            self._extend(sequence, end)

    def _extend(self, sequence: Sequence, end: int) -> None:
        count = ceil_div(end, PAGE)
        self.hold(sequence, end)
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
            for sequence, *_ in self._latest if window else ():
                self._release(sequence, number, self._first_needed(sequence, number))
        for state in self._read:
            self.states.release(state)
        self._forks.difference_update(self._written)
        self._latest, self._read, self._written = [], [], []

    def _first_needed(self, sequence: Sequence, pool: int) -> int:
        window = self._windows[pool]
        return max(sequence.cached - window - WINDOW_MARGIN, 0) // PAGE if window else 0

    def _release(self, sequence: Sequence, pool: int, end: int) -> None:
        for block in sequence.blocks[sequence.released[pool] : end]:
            if block is not None:
                self.pools[pool].release(block)
        sequence.released[pool] = max(sequence.released[pool], end)
