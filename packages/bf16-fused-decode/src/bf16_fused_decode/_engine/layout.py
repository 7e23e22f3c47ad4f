"""A pass's integers, which travel to the card as one tensor."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._model.batch import Batch, Layer
from .._ops.pages import PAGE, Rows
from .._runtime.integers import ceil_div
from .cache import PagedCache
from .pages import SPARE_PAGE
from .scheduler import Chunk

Tensor = torch.Tensor


class Layout(NamedTuple):
    """All that a graph knows of its passes. Rows and tokens past the real ones are idle."""

    shape: tuple[int, int]  # of the tokens
    rows: int
    ragged: bool
    most_slots: int

    def _sizes(self, pools: int) -> list[int]:
        """Each part starts at a multiple of 16 bytes."""
        tokens, rows = ceil_div(self.shape[0] * self.shape[1], 4) * 4, self.rows // 4 * 4 + 4
        return [tokens, pools * tokens, 4 * rows, rows]

    def pack(self, chunks: Sequence[Chunk | None], cache: PagedCache, length: int) -> "array[int]":
        """None is an idle row of one token. `length` is that of eager's static cache."""
        tokens, _, _, rows = self._sizes(len(cache.windows))
        positions, slots = array("i"), [array("i") for _ in cache.windows]
        entries, firsts, ends, bounds = array("i"), array("i"), array("i"), array("i", [0])
        for chunk in chunks:
            sequence, begin, end = chunk or (None, 0, 0)
            entries.append(sequence.row * cache.row_entries if sequence else 0)
            firsts.append(sequence.first if sequence else 0)
            ends.append(end)
            offset = sequence.position_offset if sequence else 0
            positions.extend(range(begin + offset, (end or 1) + offset))
            for pool, numbers in enumerate(slots):
                pages = sequence.pages[pool] if sequence else [SPARE_PAGE]
                _add_slots(numbers, pages, begin, end or 1)
            bounds.append(len(positions))
        packed = array("i")
        for part, size, filler in (
            (positions, tokens, 0),
            *((numbers, tokens, SPARE_PAGE * PAGE) for numbers in slots),
            *((numbers, rows, 0) for numbers in (entries, firsts, ends)),
            (array("i"), rows, length),
            (bounds, rows, bounds[-1]),
        ):
            packed += part + array("i", [filler]) * (size - len(part))
        return packed

    def unpack(self, packed: Tensor, cache: PagedCache) -> tuple[Batch, Tensor]:
        """And the tokens' positions."""
        pools, tokens = len(cache.windows), self.shape[0] * self.shape[1]
        positions, slots, spans, bounds = packed.split(self._sizes(pools))
        shared = spans.view(4, -1)[:, : self.rows], bounds[: self.rows + 1] if self.ragged else None
        rows = [
            Rows(table, holes, shared[0], own[:tokens], shared[1], self.most_slots)
            for (table, holes), own in zip(cache.table, slots.view(pools, -1), strict=True)
        ]
        batch = [
            Layer(cache.layers[layer], rows[pool], cache.windows[pool])
            for layer, pool in enumerate(cache.pool_of)
        ]
        return batch, positions[:tokens].view(self.shape)


def _add_slots(numbers: "array[int]", pages: Sequence[int], begin: int, end: int) -> None:
    while begin < end:
        block, place = divmod(begin, PAGE)
        first, count = pages[block] * PAGE + place, min(PAGE - place, end - begin)
        numbers.extend(range(first, first + count))
        begin += count
