"""Reading tiles of keys and values through the block table.

A tile is made of runs: neighbouring keys that cannot straddle a page. With few runs, each has one
scalar page id, and the compiler turns a thread's addresses into constant offsets from a few bases.
With small or odd pages, each key has its own id. Either way a tile's ids are a tuple.
"""

import triton
import triton.language as tl

from ...._runtime.device.formats import load, load_even_and_odd
from ...._runtime.device.nvfp4 import load_nvfp4
from ...kernels.pool import Pool, key_offsets, page_ids
from ...kernels.selection import Extra, listed_slots


@triton.jit
def _run_start(first: tl.tensor, RUN: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    return first + (tl.arange(0, W.tiling.keys) if W.run == 1 else RUN * W.run)


@triton.jit
def tile_ids(
    table, extra: Extra, first: tl.tensor, end: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """The page ids of the tile that starts at key `first`."""
    ids = ()
    for run in tl.static_range(1 if W.run == 1 else W.tiling.keys // W.run):
        if extra is None:
            ids += (page_ids(table, _run_start(first, run, W), end, P, ""),)
        else:
            ids += (listed_slots(table, extra, _run_start(first, run, W), end),)
    return ids


@triton.jit
def ids_from(ids: tl.tuple, first: tl.tensor, begin: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """With 0 for the tile's runs that end before key `begin`, whose ids may be anything."""
    kept = ()
    for run in tl.static_range(len(ids)):
        kept += (tl.where(_run_start(first, run, W) + W.run > begin, ids[run], 0),)
    return kept


@triton.jit
def pages_left(pool: Pool, largest_ids: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """One page will do once an id is bad, as the result is then NaN.

    Addresses that depend on the check keep it in their stage of the pipeline. In a later one it
    would need copies of the ids, and each step would wait for their loads.
    """
    pages = pool.pages
    if W.run > 1:
        pages = tl.where(largest_ids < pages.to(largest_ids.dtype), pages, 1)
    return pages


@triton.jit
def _rows_in(
    cache,
    pool: Pool,
    ids: tl.tuple,
    first: tl.tensor,
    F: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, W.tiling.keys)
    if W.run == F.page_size:
        first = 0  # every run starts a page
    offsets = key_offsets(pool, ids[0], _run_start(first, 0, W), F, P)
    for run in tl.static_range(1, len(ids)):
        start = key_offsets(pool, ids[run], _run_start(first, run, W), F, P)
        offsets = tl.where(rows // W.run == run, start, offsets)
    # Some Triton versions lose track of the alignment here, and would load element by element.
    STRIDE_BITS: tl.constexpr = F.page_stride | F.token_stride | 16
    offsets += (rows % W.run).to(tl.int64) * F.token_stride
    return cache + tl.multiple_of(offsets, STRIDE_BITS & -STRIDE_BITS)


@triton.jit
def tile_rows(
    cache,
    block_scales,
    pool: Pool,
    ids: tl.tuple,
    first: tl.tensor,
    F: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """Pointers to a tile's rows in one cache and, if it has those, in its block scales."""
    rows = (_rows_in(cache, pool, ids, first, F, P, W),)
    if F.layout == "nvfp4":
        SCALES: tl.constexpr = F.block_scales
        rows += (_rows_in(block_scales, pool, ids, first, SCALES, P, W),)
    return rows


@triton.jit
def opaque(tile: tl.tensor) -> tl.tensor:
    """The same 16-bit numbers, of which Triton no longer knows that they were loaded as bytes."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, 2)


@triton.jit
def in_plain_steps(tile: tl.tensor, F: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """For a batch-invariant dot, hide that a tile was loaded as bytes.

    Triton would deal 32 terms out to two steps of the dot, and not give each 16 neighbouring ones.
    """
    if P.batch_invariant and F.element.bytes == 1:
        tile = opaque(tile)
    return tile


@triton.jit
def load_parts(
    rows: tl.tuple,
    live: tl.tensor,
    BLOCK: tl.constexpr,
    KEY_AXIS: tl.constexpr,
    F: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """The first `BLOCK` channels, dealt out in turn to the tiling's parts."""
    starts, mask = tl.expand_dims(rows[0], 1 - KEY_AXIS), tl.expand_dims(live, 1 - KEY_AXIS)
    if F.layout == "nvfp4":
        scales = tl.expand_dims(rows[1], 1 - KEY_AXIS)
        parts = load_nvfp4(starts, scales, mask, BLOCK, F, KEY_AXIS, ALL_READABLE=True)
        if W.tiling.queries >= 64:  # else each warp would unpack the whole tile for itself
            parts = [opaque(part) for part in parts]
        elif not F.scales_in_words:
            parts = [in_plain_steps(part, F, P) for part in parts]
    elif W.tiling.parts == 1:
        parts = (load(starts, mask, 0, BLOCK, F, KEY_AXIS),)
    else:
        parts = load_even_and_odd(starts, mask, BLOCK, F, KEY_AXIS)
        if not F.even_rows:
            parts = [in_plain_steps(part, F, P) for part in parts]
    return parts
