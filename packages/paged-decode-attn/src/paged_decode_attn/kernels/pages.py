"""Reading tiles of keys and values through the block table.

A tile is made of runs: neighbouring keys that cannot straddle a page. With few runs, each has one
scalar page id, and the compiler turns a thread's addresses into constant offsets from a few bases.
With small or odd pages, each key has its own id. Either way a tile's ids are a tuple.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.dependent_launch import prefetch
from .._runtime.fp8 import decode_fp8, decode_fp8_pairs

_LINE_BYTES = tl.constexpr(128)


class Pool(NamedTuple):
    """One KV head of the caches."""

    key_cache: tl.tensor
    value_cache: tl.tensor
    table: tl.tensor
    pages: tl.tensor


@triton.jit
def _page_ids(
    table, keys: tl.tensor, end: tl.tensor, V: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """Unsigned, so that one comparison finds any bad id. Keys past the end give 0."""
    ids = tl.load(
        table + tl.cast(keys, tl.uint32) // V.page_size, keys < end, other=0, cache_modifier=CACHE
    )
    return ids.to(tl.uint64 if ids.dtype == tl.int64 else tl.uint32)


@triton.jit
def _run_start(first: tl.tensor, RUN: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return first + (tl.arange(0, V.tiling.keys) if V.run == 1 else RUN * V.run)


@triton.jit
def tile_ids(table, first: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The page ids of the tile that starts at key `first`."""
    ids = ()
    for run in tl.static_range(1 if V.run == 1 else V.tiling.keys // V.run):
        ids += (_page_ids(table, _run_start(first, run, V), end, V, ""),)
    return ids


@triton.jit
def _offsets(
    pool: Pool,
    ids: tl.tensor,
    keys: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """A bad id reads the pool's last page in its place."""
    pages = tl.minimum(ids, (pool.pages - 1).to(ids.dtype)).to(tl.uint32)
    in_page = tl.cast(keys, tl.uint32) % V.page_size
    return pages.to(tl.int64) * PAGE_STRIDE + in_page.to(tl.int64) * TOKEN_STRIDE


@triton.jit
def tile_rows(
    cache,
    pool: Pool,
    ids: tl.tuple,
    first: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Pointers to a tile's rows in one cache."""
    rows = tl.arange(0, V.tiling.keys)
    if V.run == V.page_size:
        first = 0  # every run starts a page
    offsets = _offsets(pool, ids[0], _run_start(first, 0, V), PAGE_STRIDE, TOKEN_STRIDE, V)
    for run in tl.static_range(1, len(ids)):
        start = _offsets(pool, ids[run], _run_start(first, run, V), PAGE_STRIDE, TOKEN_STRIDE, V)
        offsets = tl.where(rows // V.run == run, start, offsets)
    # Some Triton versions lose track of the alignment here, and would load element by element.
    STRIDE_BITS: tl.constexpr = PAGE_STRIDE | TOKEN_STRIDE | 16
    offsets += (rows % V.run).to(tl.int64) * TOKEN_STRIDE
    return cache + tl.multiple_of(offsets, STRIDE_BITS & -STRIDE_BITS)


@triton.jit
def _load_words(
    rows,
    live: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    END: tl.constexpr,
    KEY_AXIS: tl.constexpr,
    STEP: tl.constexpr = 1,
) -> tl.tensor:
    words = tl.expand_dims(FIRST + tl.arange(0, BLOCK), KEY_AXIS)
    mask = tl.expand_dims(live, 1 - KEY_AXIS)
    if FIRST + BLOCK > END:
        mask &= words < END
    return tl.load(tl.expand_dims(rows, 1 - KEY_AXIS) + STEP * words, mask, other=0)


@triton.jit
def load_tile(
    rows,
    live: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    END: tl.constexpr,
    KEY_AXIS: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """`BLOCK` channels from `FIRST` on, in 16 bits, with zeros for dead keys and from `END` on."""
    tile = _load_words(rows, live, FIRST, BLOCK, END, KEY_AXIS)
    if V.heads.fp8:
        tile = decode_fp8(tile, V.e5m2, V.native_fp8)
    return tile


@triton.jit
def load_parts(
    rows,
    live: tl.tensor,
    BLOCK: tl.constexpr,
    END: tl.constexpr,
    KEY_AXIS: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """The first `BLOCK` channels as one tile or, in two parts, the even and the odd ones.

    Shared memory transposes 16-bit words for a dot at no cost, but gives bytes one at a time.
    """
    if V.tiling.parts == 1:
        parts = (load_tile(rows, live, 0, BLOCK, END, KEY_AXIS, V),)
    elif V.even_rows:
        words = rows.to(tl.pointer_type(tl.uint16))
        pairs = _load_words(words, live, 0, BLOCK // 2, END // 2, KEY_AXIS)
        parts = decode_fp8_pairs(pairs, V.e5m2, V.native_fp8)
    else:
        parts = ()
        for part in tl.static_range(2):
            encoded = _load_words(rows + part, live, 0, BLOCK // 2, END // 2, KEY_AXIS, STEP=2)
            parts += (decode_fp8(encoded, V.e5m2, V.native_fp8),)
    return parts


@triton.jit
def _prefetch_rows(rows, live: tl.tensor, DIM: tl.constexpr, V: tl.constexpr) -> None:
    for channel in tl.static_range(0, DIM, _LINE_BYTES // (1 if V.heads.fp8 else 2)):
        prefetch(rows + channel, live)


@triton.jit
def prefetch_keys(pool: Pool, table, begin: tl.tensor, end: tl.tensor, V: tl.constexpr) -> None:
    keys = begin + tl.arange(0, V.tiling.prefetched_keys)
    ids = _page_ids(table, keys, end, V, ".cg")
    offsets = _offsets(pool, ids, keys, V.key_page_stride, V.key_token_stride, V)
    _prefetch_rows(pool.key_cache + offsets, keys < end, V.heads.head_dim, V)
    if not V.heads.values_in_keys:
        offsets = _offsets(pool, ids, keys, V.value_page_stride, V.value_token_stride, V)
        _prefetch_rows(pool.value_cache + offsets, keys < end, V.heads.value_dim, V)
