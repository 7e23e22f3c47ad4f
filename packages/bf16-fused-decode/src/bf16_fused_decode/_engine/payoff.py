"""How many drafts pay in a step. Time is counted as the bytes that the card could read meanwhile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._model.families import blocks_of
from .._ops.pages import PAGE
from .memory import MOST_WIDTH, Footprint, experts_of
from .rows import Row

_BLOCK_BYTES = 80 << 20  # a block's kernels start and end in about 20 microseconds
_DOUBLING_TOKENS = 160  # with so many, the products take twice the time of their weights' bytes
_MEMORY = 0.85  # the weight that a row's earlier drafts keep with each new token
_DOUBT = 0.5  # misses that every row is thought to have had


class Cost(NamedTuple):
    """Of one model's pass."""

    fixed: float
    token: float
    key: float

    @classmethod
    def of(cls, model: Any, footprint: Footprint) -> "Cost":
        dense, routed, blocks = footprint.head, 0.0, blocks_of(model)
        for block in blocks:
            dense += sum(x.nbytes for x in block.parameters())
            for experts, taken in experts_of(block):  # a step reads them for each token
                dense -= (own := sum(x.nbytes for x in experts.parameters()))
                routed += own * taken / experts.num_experts
        key = footprint.whole_page / PAGE
        return cls(dense + len(blocks) * _BLOCK_BYTES, dense / _DOUBLING_TOKENS + routed, key)

    def __call__(self, tokens: int, keys: int) -> float:
        return self.fixed + tokens * self.token + keys * self.key


def widths_up_to(drafts: int) -> list[int]:
    """Few, since each has graphs of its own."""
    most = min(drafts + 1, MOST_WIDTH)
    return [width for width in (2, 4, 8) if width < most] + [most]


def note(row: Row, right: int, drafts: int, kept: int) -> None:
    """The drafts after a wrong one tell nothing."""
    memory = _MEMORY**kept
    row.hits = row.hits * memory + right
    row.trials = row.trials * memory + min(right + 1, drafts)


def speed_up(rows: Sequence[Row], width: int) -> float:
    """In steps. A call lasts as long as its slow rows, so the mean is the harmonic one."""
    steps = 0.0
    for row in rows:
        rate = row.hits / (row.trials + _DOUBT)
        steps += (1 - rate) / (1 - rate**width)
    return len(rows) / steps


def best_width(rows: Sequence[Row], times: dict[int, float]) -> int:
    """Of those whose `times` are given, in plain steps; or 1."""
    rates = {1: 1.0} | {width: speed_up(rows, width) / time for width, time in times.items()}
    return max(rates, key=rates.__getitem__)
