"""Block sizes and grids, from the card and the amount of work."""

from typing import NamedTuple

from ._runtime.hardware import Hardware
from ._runtime.integers import power_of_two_below


class Blocking(NamedTuple):
    rows: int
    warps: int


def pack_blocking(card: Hardware, pairs: int, width: int) -> Blocking:
    """`pairs` counts tokens times heads; `width` is the padded channels of one pair."""
    return _streaming(card, pairs, width)


def write_blocking(card: Hardware, tokens: int, width: int) -> Blocking:
    return _streaming(card, tokens, width)


def gather_blocking(card: Hardware, tokens: int, width: int) -> Blocking:
    return _streaming(card, tokens, width)


def _streaming(card: Hardware, rows: int, width: int) -> Blocking:
    large = rows * width > card.multiprocessors * 8192
    return Blocking(power_of_two_below((6144 if large else 1536) // width), 4 if large else 2)


class ProjectionTiling(NamedTuple):
    tokens: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs_per_sm: int
    descriptors: bool  # load through the tensor memory accelerator
    flatten: bool = True
    group: int = 8


def projection_tiling(card: Hardware, tokens: int, columns: int, aligned: bool) -> ProjectionTiling:
    if card.arch >= 90 and tokens * columns >= card.multiprocessors * 128 * 256:
        return ProjectionTiling(128, 256, 64, 8, 3, 1, aligned)
    return ProjectionTiling(64, 128, 64, 4, 3, 2, False)
