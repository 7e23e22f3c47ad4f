"""Keys in DeepSeek V4's rows, which a token lists from one cache or from two."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ..._runtime.device.formats import slot_offsets
from ..._runtime.device.v4 import load_v4, scale_rows
from ..checks import NO_KEY
from ..problem import Problem
from .pool import Pool

_NO_KEY, _BAD_KEY = tl.constexpr(NO_KEY), tl.constexpr(NO_KEY - 1)
_LISTS = ["slots", "extra_slots", "counts", "extra_counts"]


class Selected(NamedTuple):
    rows: tl.tensor
    scales: tl.tensor
    extra: tl.tensor  # whether a row lies in the extra cache


@triton.jit
def _count(counts, token: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Inside the list, and whether it was."""
    count = width if counts is None else tl.load(counts + token)
    return tl.minimum(tl.maximum(count, 0), width).to(tl.int32), count <= width


@triton.jit
def _renumbered(slots: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    inside = (slots >= 0) & (slots < end - first)
    return tl.where(inside, first + slots, tl.where(slots == _NO_KEY, _NO_KEY, _BAD_KEY))


@triton.jit(
    do_not_specialize=[
        *("width", "extra_width", "stride", "extra_stride", "first_extra", "all_slots")
    ],
    do_not_specialize_on_alignment=_LISTS,
)
def join_lists(
    slots, extra_slots, counts, extra_counts, joined, lengths,
    width: int, extra_width: int, stride: tl.tensor, extra_stride: tl.tensor,
    first_extra: int, all_slots: int, SLOTS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A count past its list's end gives a length past the joined list's, and so NaN."""
    token = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * SLOTS + tl.arange(0, SLOTS)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    # These loads do not wait for the counts.
    own = tl.load(slots + token * stride + places, places < width)
    extra = tl.load(extra_slots + token * extra_stride + places, places < extra_width)
    count, fits = _count(counts, token, width)
    extra_count, extra_fits = _count(extra_counts, token, extra_width)
    targets = joined + token * (width + extra_width) + places
    tl.store(targets, _renumbered(own, 0, first_extra), places < count)
    tl.store(targets + count, _renumbered(extra, first_extra, all_slots), places < extra_count)
    length = tl.where(fits & extra_fits, count + extra_count, width + extra_width + 1)
    tl.store(lengths + token, length, tl.program_id(1) == 0)


@triton.jit
def _rows_in(cache, slots: tl.tensor, F: tl.constexpr) -> tl.tuple:
    rows = cache + slot_offsets(slots, F)
    return rows, scale_rows(rows, slots % F.page_size, F)


@triton.jit
def selected(pool: Pool, ids: tl.tensor, P: tl.constexpr) -> Selected:
    """A bad id gives the main cache's last row."""
    FORMAT: tl.constexpr = P.key_format
    EXTRA_FORMAT: tl.constexpr = P.extra_format
    slots = tl.minimum(ids, (pool.pages - 1).to(ids.dtype)).to(tl.uint32)
    rows, scales = _rows_in(pool.key_cache, slots, FORMAT)
    extra = ids.to(tl.int32) >= pool.pages
    if EXTRA_FORMAT is not None:
        others = _rows_in(pool.extra_cache, ids - pool.pages.to(ids.dtype), EXTRA_FORMAT)
        rows, scales = tl.where(extra, others[0], rows), tl.where(extra, others[1], scales)
    return Selected(rows, scales, extra)


@triton.constexpr_function
def has_two_formats(P: Problem) -> bool:
    return P.extra_format is not None and P.extra_format.layout != P.key_format.layout


@triton.jit
def load_selected(pool: Pool, ids: tl.tensor, live: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """In fp32."""
    FORMAT: tl.constexpr = P.key_format
    EXTRA_FORMAT: tl.constexpr = P.extra_format
    rows, scales, extra = selected(pool, ids[:, None], P)
    if has_two_formats(P):
        others = load_v4(rows, scales, live[:, None] & extra, EXTRA_FORMAT)
        keys = tl.where(extra, others, load_v4(rows, scales, live[:, None] & ~extra, FORMAT))
    else:
        keys = load_v4(rows, scales, live[:, None], FORMAT)
    return keys


@triton.jit
def is_known(pool: Pool, ids: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """False for a bad id. `join_lists` has made those of two caches negative."""
    if P.extra_format is None:
        known = ids < pool.pages.to(ids.dtype)
    else:
        known = ids.to(tl.int32) >= 0
    return known
