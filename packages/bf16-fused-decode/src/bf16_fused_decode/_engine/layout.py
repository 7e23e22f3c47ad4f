"""A pass's integers, which travel to the card as one tensor."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._model.batch import Batch, Layer, StateLayer
from .._ops.delta_net import NO_STATE, Moves
from .._ops.pages import PAGE, Rows
from .._runtime.integers import ceil_div
from .cache import PagedCache
from .pages import SPARE_PAGE
from .scheduler import Chunk

Tensor = torch.Tensor
_NO_PAGES, _IDLE = [SPARE_PAGE], (None, 0, 1, NO_STATE, NO_STATE)


class Layout(NamedTuple):
    """All that a graph knows of its passes. Rows and tokens past the real ones are idle."""

    shape: tuple[int, int]  # of the tokens
    rows: int
    ragged: bool
    most_slots: int

    def _sizes(self, pools: int) -> list[int]:
        """Each part starts at a multiple of 16 bytes."""
        tokens, rows = ceil_div(self.shape[0] * self.shape[1], 4) * 4, self.rows // 4 * 4 + 4
        return [tokens, pools * tokens, 4 * rows, rows, 2 * rows]

    def size(self, pools: int) -> int:
        return sum(self._sizes(pools))

    def parts(self, packed: Tensor, pools: int) -> Sequence[Tensor]:
        """The tokens' positions and slots, and the rows' spans, bounds and states."""
        return packed.split_with_sizes(self._sizes(pools))

    def pack(self, chunks: Sequence[Chunk | None], cache: PagedCache, length: int) -> "array[int]":
        """None is an idle row of one token. `length` is that of eager's static cache."""
        tokens, _, _, rows, _ = self._sizes(len(cache.windows))
        entries, firsts, ends, bounds = [0] * rows, [0] * rows, [0] * rows, [0]
        sources, targets = [NO_STATE] * rows, [NO_STATE] * rows
        positions: list[int] = []
        slots: list[list[int]] = [[] for _ in cache.windows]
        for place, chunk in enumerate(chunks):
            sequence, begin, end, sources[place], targets[place] = chunk or _IDLE
            if sequence:
                entries[place], firsts[place] = sequence.row * cache.row_entries, sequence.first
                ends[place] = end
            offset = sequence.position_offset if sequence else 0
            positions += range(begin + offset, end + offset)
            for pool, numbers in enumerate(slots):
                pages = sequence.pages[pool] if sequence else _NO_PAGES
                if end == begin + 1:  # as for each row of each step
                    numbers.append(pages[begin // PAGE] * PAGE + begin % PAGE)
                else:
                    _add_slots(numbers, pages, begin, end)
            bounds.append(len(positions))
        packed = positions + [0] * (tokens - len(positions))
        for numbers in slots:
            packed += numbers + [SPARE_PAGE * PAGE] * (tokens - len(numbers))
        packed += entries + firsts + ends + [length] * rows
        return array("i", packed + bounds + bounds[-1:] * (rows - len(bounds)) + sources + targets)

    def unpack(self, packed: Tensor, cache: PagedCache) -> tuple[Batch, Tensor]:
        """And the tokens' positions."""
        pools, tokens = len(cache.windows), self.shape[0] * self.shape[1]
        positions, slots, spans, bounds, states = self.parts(packed, pools)
        shared = spans.view(4, -1)[:, : self.rows], bounds[: self.rows + 1] if self.ragged else None
        rows = [
            Rows(table, holes, shared[0], own[:tokens], shared[1], self.most_slots)
            for (table, holes), own in zip(cache.table, slots.view(pools, -1), strict=True)
        ]
        sources, targets = states.view(2, -1)[:, : self.rows]
        moves = Moves(sources, targets, shared[1])
        batch = [
            StateLayer(cache.states[layer], moves)
            if layer in cache.states
            else Layer(cache.layers[cache.owners[layer]], rows[pool], cache.windows[pool])
            for layer, pool in enumerate(cache.pool_of)
        ]
        return batch, positions[:tokens].view(self.shape)


def _add_slots(numbers: list[int], pages: Sequence[int], begin: int, end: int) -> None:
    while begin < end:
        block, place = divmod(begin, PAGE)
        first, count = pages[block] * PAGE + place, min(PAGE - place, end - begin)
        numbers.extend(range(first, first + count))
        begin += count
