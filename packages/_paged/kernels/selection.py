"""Keys in DeepSeek V4's rows, which a token lists from one cache or from two.

With two, a token's keys are those that it counts in the main cache, and then those in the extra one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.device.formats import slot_offsets
from ..._runtime.device.v4 import load_v4, scale_rows
from ..checks import NO_KEY
from ..problem import Problem
from .pool import Pool, is_listed
from .rows import Batch

_NO_KEY, _BAD_KEY = tl.constexpr(NO_KEY), tl.constexpr(NO_KEY - 1)
EXTRA_INTEGERS = ["extra_stride", "all_slots"]  # they must cause no compile


class Extra(NamedTuple):
    """One token's part of the extra cache."""

    cache: tl.tensor
    table: tl.tensor
    first: tl.tensor  # the position of its first key
    all_slots: tl.tensor  # of both caches


class Selected(NamedTuple):
    rows: tl.tensor
    scales: tl.tensor
    in_extra: tl.tensor


@triton.jit
def extra_of(arguments: tl.tuple, batch: Batch, token: tl.tensor) -> Extra:
    """`arguments` are the kernel's extra cache, slots and stride, and its count of all slots."""
    cache, slots, stride, all_slots = arguments
    first = batch.table_width
    if batch.seq_lens is not None:
        first = tl.minimum(tl.maximum(tl.load(batch.seq_lens + token), 0), first).to(tl.int32)
    return Extra(cache, slots + token.to(tl.int64) * stride, first, all_slots)


@triton.jit
def listed_slots(table, extra: Extra, keys: tl.tensor, end: tl.tensor) -> tl.tensor:
    """As `page_ids`, from both lists."""
    places = tl.where(keys < extra.first, table + keys, extra.table + (keys - extra.first))
    slots = tl.load(places, keys < end, other=0)
    return slots.to(tl.uint64 if slots.dtype == tl.int64 else tl.uint32)


@triton.jit
def joined_ids(pool: Pool, extra: Extra, keys: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Numbers in which the extra cache's slots follow the main one's."""
    own = keys < extra.first
    inside = slots < tl.where(own, pool.pages, extra.all_slots - pool.pages).to(slots.dtype)
    ids = slots.to(tl.int32) + tl.where(own, 0, pool.pages)
    return tl.where(inside, ids, tl.where(is_listed(slots), _BAD_KEY, _NO_KEY)).to(slots.dtype)


@triton.jit
def is_known(pool: Pool, ids: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """False for a bad id. `joined_ids` makes those negative."""
    return ids < pool.pages.to(ids.dtype) if P.extra_format is None else ids.to(tl.int32) >= 0


@triton.jit
def _rows_in(cache, slots: tl.tensor, F: tl.constexpr) -> tl.tuple:
    rows = cache + slot_offsets(slots, F)
    return rows, scale_rows(rows, slots % F.page_size, F)


@triton.jit
def selected(pool: Pool, extra: Extra, ids: tl.tensor, P: tl.constexpr) -> Selected:
    """A bad id gives the main cache's last row."""
    FORMAT: tl.constexpr = P.key_format
    EXTRA_FORMAT: tl.constexpr = P.extra_format
    slots = tl.minimum(ids, (pool.pages - 1).to(ids.dtype)).to(tl.uint32)
    rows, scales = _rows_in(pool.key_cache, slots, FORMAT)
    in_extra = ids.to(tl.int32) >= pool.pages
    if EXTRA_FORMAT is not None:
        others = _rows_in(extra.cache, (ids.to(tl.int32) - pool.pages).to(tl.uint32), EXTRA_FORMAT)
        rows, scales = tl.where(in_extra, others[0], rows), tl.where(in_extra, others[1], scales)
    return Selected(rows, scales, in_extra)


@triton.constexpr_function
def has_two_formats(P: Problem) -> bool:
    return P.extra_format is not None and P.extra_format.layout != P.key_format.layout


@triton.jit
def load_selected(
    pool: Pool, extra: Extra, ids: tl.tensor, live: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """In fp32."""
    FORMAT: tl.constexpr = P.key_format
    EXTRA_FORMAT: tl.constexpr = P.extra_format
    rows, scales, in_extra = selected(pool, extra, ids[:, None], P)
    if has_two_formats(P):
        others = load_v4(rows, scales, live[:, None] & in_extra, EXTRA_FORMAT)
        keys = tl.where(in_extra, others, load_v4(rows, scales, live[:, None] & ~in_extra, FORMAT))
    else:
        keys = load_v4(rows, scales, live[:, None], FORMAT)
    return keys
