"""The load and the store of a cache's rows. `F` is a `formats.CacheFormat`.

`rows` points at the starts of rows, and has size 1 along the axis that the channels take.
"""

import triton
import triton.language as tl

from .. import formats
from .fp8 import decode_fp8, decode_fp8_pairs, encode_fp8
from .rows import store_rows

_TILE = tl.constexpr(formats.TILE)
_TILES = tl.constexpr(formats.TILED_LATENT // formats.TILE)
_SCALES_OFFSET = tl.constexpr(formats.SCALES_OFFSET)
_ROPE_OFFSET = tl.constexpr(formats.ROPE_OFFSET)
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_TILE_SCALE)


@triton.jit
def row_offsets(pages: tl.tensor, in_page: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return pages.to(tl.int64) * F.page_stride + in_page.to(tl.int64) * F.token_stride


@triton.jit
def slot_offsets(slots: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return row_offsets(slots // F.page_size, slots % F.page_size, F)


@triton.jit
def tile_scales(rows) -> tl.tensor:
    return (rows + _SCALES_OFFSET).to(tl.pointer_type(tl.float32))


@triton.jit
def tiled_rope(rows) -> tl.tensor:
    return (rows + _ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def _store_tiles(rows, latents: tl.tensor, live: tl.tensor, F: tl.constexpr) -> None:
    ELEMENT: tl.constexpr = F.element
    tiles = latents.reshape(latents.shape[0], _TILES, _TILE)
    # The maximum skips NaN, so that a NaN costs its own byte alone.
    wanted = tl.maximum(tl.div_rn(tl.max(tl.abs(tiles), 2), 448.0), _SMALLEST_SCALE)
    next_power = (wanted.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    scales = next_power.to(tl.float32, bitcast=True)
    scaled = (tiles * tl.div_rn(1.0, scales)[:, :, None]).reshape(latents.shape)
    store_rows(rows, encode_fp8(scaled, ELEMENT), live, _TILES * _TILE)
    store_rows(tile_scales(rows), scales, live, _TILES)


@triton.jit
def store(
    rows,
    values: tl.tensor,
    live: tl.tensor,
    scale,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Channels `FIRST` to `END` of a column of rows become `values`, over `scale` if there is one.

    A tiled row takes its whole latent or its whole rope, and finds its own scales.
    """
    ELEMENT: tl.constexpr = F.element
    if F.layout == "tiled" and FIRST == 0:
        _store_tiles(rows, values.to(tl.float32), live, F)
    elif F.layout == "tiled":
        store_rows(tiled_rope(rows), values.to(tl.bfloat16), live, END - FIRST)
    else:
        if scale is not None:
            values = tl.div_rn(values.to(tl.float32), scale)
        if ELEMENT.bytes == 1:
            values = encode_fp8(values.to(tl.float32), ELEMENT)
        store_rows(rows + FIRST, values, live, END - FIRST)


@triton.jit
def load_words(
    rows,
    live: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    END: tl.constexpr,
    ROW_AXIS: tl.constexpr,
    STEP: tl.constexpr = 1,
) -> tl.tensor:
    words = tl.expand_dims(FIRST + tl.arange(0, BLOCK), ROW_AXIS)
    if FIRST + BLOCK > END:
        live &= words < END
    return tl.load(rows + STEP * words, live, other=0)


@triton.jit
def load(
    rows,
    live: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    F: tl.constexpr,
    ROW_AXIS: tl.constexpr = 0,
) -> tl.tensor:
    """`BLOCK` channels from `FIRST` on, exactly, with zeros for dead rows and past a row's end.

    They have 16 bits and still need the cache's scale. Tiled rows lie along axis 0, and give their
    whole rope, or their whole latent in fp32 with its scales applied.
    """
    ELEMENT: tl.constexpr = F.element
    if F.layout == "tiled" and FIRST > 0:
        values = load_words(tiled_rope(rows), live, 0, BLOCK, BLOCK, 0)
    else:
        values = load_words(rows, live, FIRST, BLOCK, F.channels, ROW_AXIS)
        if ELEMENT.bytes == 1:
            values = decode_fp8(values, ELEMENT)
        if F.layout == "tiled":
            scales = load_words(tile_scales(rows), live, 0, _TILES, _TILES, 0)
            tiles = values.to(tl.float32).reshape(values.shape[0], _TILES, _TILE)
            values = (tiles * scales[:, :, None]).reshape(values.shape)
    return values


@triton.jit
def load_even_and_odd(
    rows, live: tl.tensor, BLOCK: tl.constexpr, F: tl.constexpr, ROW_AXIS: tl.constexpr
) -> tl.tuple:
    """What `load` gives for the first `BLOCK` channels of a flat FP8 row, as two tensors.

    Shared memory transposes 16-bit words for a dot at no cost, but gives bytes one at a time.
    """
    ELEMENT: tl.constexpr = F.element
    if F.even_rows:
        words = rows.to(tl.pointer_type(tl.uint16))
        pairs = load_words(words, live, 0, BLOCK // 2, F.channels // 2, ROW_AXIS)
        parts = decode_fp8_pairs(pairs, ELEMENT)
    else:
        parts = ()
        for part in tl.static_range(2):
            encoded = load_words(
                rows + part, live, 0, BLOCK // 2, F.channels // 2, ROW_AXIS, STEP=2
            )
            parts += (decode_fp8(encoded, ELEMENT),)
    return parts
