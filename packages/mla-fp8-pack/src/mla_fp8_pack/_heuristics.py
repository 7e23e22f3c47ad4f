"""Block sizes and grids, from the card and the amount of work."""

from typing import NamedTuple

from ._runtime.hardware import Hardware
from ._runtime.integers import power_of_two_above, power_of_two_below

_THIN_ELEMENTS = 1024
_FULL_ELEMENTS = 4096


class Blocking(NamedTuple):
    rows: int
    warps: int


def pack_blocking(card: Hardware, pairs: int, width: int) -> Blocking:
    """`pairs` counts tokens times heads; `width` is the padded channels of one pair."""
    return (
        _thin(card, pairs, width, _THIN_ELEMENTS, programs_per_sm=8)
        # In a single wave, small programs leave the multiprocessors more nearly equal shares.
        or _thin(card, pairs, width, 2 * _THIN_ELEMENTS, programs_per_sm=16)
        or _full(width, warps=4)
    )


def cache_blocking(card: Hardware, tokens: int, width: int) -> Blocking:
    """One warp takes a whole row, so that a row's search and maxima need no barrier."""
    return _thin(card, tokens, width, _THIN_ELEMENTS, programs_per_sm=4) or _full(width, warps=1)


def rotation_blocking(card: Hardware, tokens: int, heads: int, rope: int) -> Blocking:
    """The heads of one token that a warp rotates. The first warp also writes the token's row."""
    most = _thin(card, tokens * heads, rope, _THIN_ELEMENTS, programs_per_sm=8)
    most = most or Blocking(power_of_two_below(2 * _THIN_ELEMENTS // rope), 1)
    return most._replace(rows=min(most.rows, power_of_two_above(heads)))


def _thin(
    card: Hardware, rows: int, width: int, elements: int, programs_per_sm: int
) -> Blocking | None:
    """Little work is bound by latency, so it is spread over single warps, if few of them hold it."""
    block = power_of_two_below(elements // width)
    return Blocking(block, 1) if rows <= block * card.multiprocessors * programs_per_sm else None


def _full(width: int, warps: int) -> Blocking:
    """Much is bound by the rate at which programs start, about one in 0.6 ns."""
    return Blocking(power_of_two_below(_FULL_ELEMENTS // width), warps)


class ProjectionTiling(NamedTuple):
    tokens: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs_per_sm: int
    descriptors: bool  # load through the tensor memory accelerator


def projection_tiling(card: Hardware, tokens: int, columns: int, aligned: bool) -> ProjectionTiling:
    """Large tiles ask less of the L2, once there is one for every multiprocessor."""
    large = ProjectionTiling(128, 256, 64, 8, 3, 1, aligned)
    fits = 2 * (large.tokens + large.columns) * large.depth * large.stages <= card.shared_memory
    enough = tokens * columns >= card.multiprocessors * large.tokens * large.columns
    if card.arch >= 90 and fits and enough:
        return large
    return ProjectionTiling(64, 128, 64, 4, 3, 2, False)
