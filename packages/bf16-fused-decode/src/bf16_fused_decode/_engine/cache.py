"""The pages and states, which last for one call, and the pages' table, which graphs are bound to."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from .._model.batch import HeadSizes, StateSizes, stored_by_layer
from .._ops.delta_net import States
from .._ops.pages import NO_PAGE, PAGE, Pages
from .._runtime.integers import power_of_two_above
from .pages import SPARE_PAGE
from .scheduler import Entry

Tensor = torch.Tensor
_LEAST_ENTRIES = 1 << 17  # so that the table seldom grows, which takes new graphs


def upload(numbers: "array[int]", device: torch.device) -> Tensor:
    """It does not wait for the card."""
    dtype = torch.int32 if numbers.typecode == "i" else torch.int64
    on_host = torch.frombuffer(numbers, dtype=dtype)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host


class PagedCache:
    """Layers with the same window share a pool's page numbers."""

    def __init__(self, model: Any, windows: Sequence[int | None]) -> None:
        stored, self._dtype, self._device = stored_by_layer(model), model.dtype, model.device
        self.paged = {n: x for n, x in enumerate(stored) if isinstance(x, HeadSizes)}
        self._state_sizes = {n: x for n, x in enumerate(stored) if isinstance(x, StateSizes)}
        self.owners = [x if isinstance(x, int) else n for n, x in enumerate(stored)]  # of its pages
        self.has_states = bool(self._state_sizes)
        self.windows = list(dict.fromkeys(windows))
        self.pool_of = [self.windows.index(window) for window in windows]
        self._addresses = self._lasting(len(windows), 2, dtype=torch.int64)
        # [pools, pages and holes, entries]. The second half is never used; see `InvariantOps`.
        self.table = self._lasting(len(self.windows), 2, 0)
        self.row_entries = 0
        self.close()

    def _lasting(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        with torch.inference_mode(False):  # or a later call outside that mode could not write it
            return torch.zeros(shape, dtype=dtype, device=self._device)

    def has_room(self, entries: int) -> bool:
        """Else `open` makes a new table."""
        return 2 * entries <= self.table.shape[2]

    def open(self, rows: int, row_entries: int) -> None:
        self.close()
        self.row_entries, used = row_entries, rows * row_entries
        if not self.has_room(used):
            size = max(power_of_two_above(used), _LEAST_ENTRIES)
            self.table = self._lasting(len(self.windows), 2, 2 * size)
        self.table[:, 0, :used], self.table[:, 1, :used] = SPARE_PAGE, NO_PAGE
        count = SPARE_PAGE + 1 + 2 * rows  # a pass reads one of each row, and writes another
        for layer, sizes in self._state_sizes.items():
            recent = torch.empty(count, *sizes.recent, dtype=self._dtype, device=self._device)
            memory = torch.empty(count, *sizes.memory, dtype=torch.float32, device=self._device)
            recent[SPARE_PAGE], memory[SPARE_PAGE] = 0, 0
            self.states[layer] = States(recent, memory, self._addresses[layer])

    def close(self) -> None:
        self._memory: dict[int, Tensor] = {}
        self.layers: dict[int, Pages] = {}
        self.states: dict[int, States] = {}
        self.sizes = [0] * len(self.windows)

    def grow(self, pool: int, pages: int) -> None:
        """A layer at a time, so that little is held twice."""
        for layer, (heads, *dims) in self.paged.items():
            if self.pool_of[layer] == pool:
                widths = [heads * PAGE * dim for dim in dims]
                memory = torch.empty(pages, sum(widths), dtype=self._dtype, device=self._device)
                if layer in self._memory:
                    memory[: self.sizes[pool]] = self._memory[layer]
                keys, values = (x.view(pages, heads, PAGE, -1) for x in memory.split(widths, 1))
                self._memory[layer] = memory
                self.layers[layer] = Pages(keys, values, self._addresses[layer])
        self.sizes[pool], addresses = pages, array("q", bytes(self._addresses.nbytes))
        for layer, memory in self._memory.items():
            addresses[2 * layer], addresses[2 * layer + 1] = memory.data_ptr(), len(memory)
        for layer, (recent, memory, _) in self.states.items():
            addresses[2 * layer], addresses[2 * layer + 1] = recent.data_ptr(), memory.data_ptr()
        self._addresses.view(-1).copy_(upload(addresses, self._device))

    def take(self, entries: list[Entry]) -> None:
        """Move them from the list into the table."""
        if not entries:
            return
        plane, numbers = self.table.shape[2], array("i")
        for pool, row, block, page, holes in entries:
            place = 2 * pool * plane + row * self.row_entries + block
            numbers.extend((place, page, place + plane, holes))
        places, values = upload(numbers, self._device).view(-1, 2).unbind(1)
        self.table.view(-1)[places] = values
        entries.clear()

    def locate(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The pages of `slots [rows, n]`, and their places there. -1 gives the spare page."""
        starts = torch.arange(len(slots), device=slots.device)[:, None] * self.row_entries
        pages = self.table[self.pool_of[layer], 0][starts + slots.clamp(min=0) // PAGE]
        return pages.masked_fill_(slots < 0, SPARE_PAGE), slots % PAGE
