"""The numbers of the pages that one kind of layer has."""

from collections import Counter
from collections.abc import Hashable

SPARE_PAGE = 0  # takes the keys of the tokens that only fill a batch up


class PagePool:
    """A block gets its page when it is first asked for, and loses it with its last holder."""

    def __init__(self) -> None:
        self.size = SPARE_PAGE + 1  # pages that were ever in use at once
        self._free: list[int] = []
        self._pages: dict[Hashable, int] = {}
        self._holders: Counter[Hashable] = Counter()

    @property
    def held(self) -> int:
        return len(self._holders)

    def holds(self, block: Hashable) -> bool:
        return block in self._holders

    def hold(self, block: Hashable) -> None:
        self._holders[block] += 1

    def page_of(self, block: Hashable) -> int:
        if block not in self._pages:
            if not self._free:
                self._free.append(self.size)
                self.size += 1
            self._pages[block] = self._free.pop()
        return self._pages[block]

    def release(self, block: Hashable) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            if block in self._pages:
                self._free.append(self._pages.pop(block))
