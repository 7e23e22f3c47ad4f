"""The caches and their block table."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import prefetch
from ..._runtime.device.formats import row_offsets, slot_offsets
from ..._runtime.device.fp8 import load_scale
from ..._runtime.device.relocation import relocated
from ..checks import NO_KEY

_LINE_BYTES, _NO_KEY = tl.constexpr(128), tl.constexpr(NO_KEY)


class Pool(NamedTuple):
    """The caches, from one of their KV heads on."""

    key_cache: tl.tensor
    value_cache: tl.tensor
    table: tl.tensor
    pages: tl.tensor  # or slots, if the table lists those
    key_scales: tl.tensor = None  # of NVFP4's blocks
    value_scales: tl.tensor = None


@triton.jit
def current_pool(
    key_cache, value_cache, table, pages: tl.tensor, address, key_scales=None, value_scales=None
) -> Pool:
    """With all its heads. An `address` must be written before any kernel that overlaps this one."""
    key_cache, value_cache = relocated(key_cache, value_cache, address)
    if address is not None:
        pages = tl.load(address + 1).to(tl.int32)
    if key_scales is None:  # which a device function cannot return
        key_scales, value_scales = key_cache, value_cache
    return Pool(key_cache, value_cache, table, pages, key_scales, value_scales)


@triton.jit
def pool_of(caches: Pool, kv_head: tl.tensor, P: tl.constexpr) -> Pool:
    keys = caches.key_cache + kv_head.to(tl.int64) * P.key_format.head_stride
    values = caches.value_cache + kv_head.to(tl.int64) * P.value_format.head_stride
    key_scales, value_scales = keys, values
    if P.key_format.layout == "nvfp4":
        head = kv_head.to(tl.int64)
        key_scales = caches.key_scales + head * P.key_format.block_scales.head_stride
        value_scales = caches.value_scales + head * P.value_format.block_scales.head_stride
    return Pool(keys, values, caches.table, caches.pages, key_scales, value_scales)


@triton.jit
def cache_scale(tensor, kv_head: tl.tensor, STRIDE: tl.constexpr, number: tl.tensor) -> tl.tensor:
    """For one head. It makes no tensor of zeros, for which Gluon would want a layout."""
    if tensor is not None:
        number = load_scale(tensor, tl.cast(kv_head, tl.int32), STRIDE, number)
    return number


@triton.jit
def page_ids(
    table, keys: tl.tensor, end: tl.tensor, P: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """Unsigned, so that one comparison finds any bad id. Keys past the end give 0."""
    ids = tl.load(
        table + tl.cast(keys, tl.uint32) // (1 if P.sparse else P.key_format.page_size),
        keys < end,
        other=0,
        cache_modifier=CACHE,
    )
    return ids.to(tl.uint64 if ids.dtype == tl.int64 else tl.uint32)


@triton.jit
def is_listed(ids: tl.tensor) -> tl.tensor:
    """False where a sparse selection names no key."""
    return ids.to(tl.int64 if ids.dtype == tl.uint64 else tl.int32) != _NO_KEY


@triton.jit
def key_offsets(
    pool: Pool, ids: tl.tensor, keys: tl.tensor, F: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """A bad id reads the pool's last page in its place."""
    pages = tl.minimum(ids, (pool.pages - 1).to(ids.dtype)).to(tl.uint32)
    if P.sparse:
        offsets = slot_offsets(pages, F)
    else:
        offsets = row_offsets(pages, tl.cast(keys, tl.uint32) % F.page_size, F)
    return offsets


@triton.jit
def _prefetch_rows(rows, live: tl.tensor, F: tl.constexpr) -> None:
    ELEMENTS: tl.constexpr = F.channels // (2 if F.layout == "nvfp4" else 1)
    for element in tl.static_range(0, ELEMENTS, _LINE_BYTES // F.element.bytes):
        prefetch(rows + element, live)


@triton.jit
def prefetch_keys(
    pool: Pool, ids: tl.tensor, keys: tl.tensor, end: tl.tensor, P: tl.constexpr
) -> None:
    KEY_FORMAT: tl.constexpr = P.key_format
    VALUE_FORMAT: tl.constexpr = P.value_format
    _prefetch_rows(
        pool.key_cache + key_offsets(pool, ids, keys, KEY_FORMAT, P), keys < end, KEY_FORMAT
    )
    if not P.heads.values_in_keys:
        value_rows = pool.value_cache + key_offsets(pool, ids, keys, VALUE_FORMAT, P)
        _prefetch_rows(value_rows, keys < end, VALUE_FORMAT)
