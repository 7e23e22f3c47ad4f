"""How many drafts pay in a step. Time is counted as the bytes that the card could read meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

from .._ops.pages import PAGE
from .memory import MOST_WIDTH, Footprint
from .rows import Row

_BLOCK_BYTES = 112 << 20  # a block's kernels start and end in about 27 microseconds
_DRAFT_BYTES = 5 << 20  # and its attention takes a microsecond more for each draft
_DOUBLING_TOKENS = 160  # with so many, the products take twice the time of their weights' bytes
_MEMORY = 0.85  # the weight that a row's earlier drafts keep with each new token
_DOUBT = 0.5  # misses that every row is thought to have had


class Cost(NamedTuple):
    """Of one model's pass."""

    fixed: float
    token: float
    key: float
    draft: float = 0.0  # for each that every row has

    @classmethod
    def of(cls, model: Footprint) -> "Cost":
        token = model.dense / _DOUBLING_TOKENS + model.routed
        fixed, draft = model.dense + model.blocks * _BLOCK_BYTES, model.blocks * _DRAFT_BYTES
        return cls(fixed, token, model.whole_page / PAGE, draft)

    def __call__(self, rows: int, width: int, keys: int) -> float:
        return self.fixed + rows * width * self.token + (width - 1) * self.draft + keys * self.key


def widths_up_to(drafts: int) -> list[int]:
    """Few, since each has graphs of its own."""
    most = min(drafts + 1, MOST_WIDTH)
    return [width for width in (2, 4, 8) if width < most] + [most]


def note(row: Row, right: int, drafts: int, kept: int) -> None:
    """The drafts after a wrong one tell nothing."""
    memory = _MEMORY**kept
    row.hits = row.hits * memory + right
    row.trials = row.trials * memory + min(right + 1, drafts)


def speed_up(rows: Sequence[Row], width: int, doubt: float = _DOUBT) -> float:
    """In steps. A call lasts as long as its slow rows, so the mean is the harmonic one."""
    steps = 0.0
    for row in rows:
        rate = row.hits / (row.trials + doubt)
        steps += (1 - rate) / (1 - rate**width)
    return len(rows) / steps


def best_width(rows: Sequence[Row], times: dict[int, float]) -> int:
    """Of those whose `times` are given, in plain steps; or 1."""
    rates = {1: 1.0} | {width: speed_up(rows, width) / time for width, time in times.items()}
    return max(rates, key=rates.__getitem__)
