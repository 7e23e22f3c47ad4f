"""How a paged cache holds its rows. These are stored formats, which no release may change.

`device/formats.py` has a format's load and store.
"""

import itertools
from typing import NamedTuple

import torch

from .hardware import Hardware
from .spec import Spec, last_stride
from .v4_formats import V4_CHANNELS, V4_ROWS, data_rows

# A tiled row: e4m3 values in tiles, an fp32 scale for each tile, and the rope in bf16.
TILED_LATENT = 512
TILED_ROPE = 64
TILE = 128
SCALES_OFFSET = TILED_LATENT
ROPE_OFFSET = SCALES_OFFSET + 4 * (TILED_LATENT // TILE)
TILED_ROW_BYTES = ROPE_OFFSET + 2 * TILED_ROPE
TILED_ROWS = (TILED_ROW_BYTES, ROPE_OFFSET)  # a model with no rope may leave its bytes out
SMALLEST_TILE_SCALE = 1e-4
SCALED_LAYOUTS = ("tiled", *V4_ROWS)  # of latents, whose rows hold their own scales
LAYOUTS = ("flat", *SCALED_LAYOUTS)
# An NVFP4 row: two values in a byte, the even channel in the low nibble. A nibble is a sign and an
# index into `E2M1`. The e4m3 scales of its blocks lie in a tensor of their own.
NVFP4_BLOCK = 16
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MIDPOINTS = tuple((low + high) / 2 for low, high in itertools.pairwise(E2M1))
SMALLEST_BLOCK_SCALE = 2.0**-9  # e4m3's least above 0


class Element(NamedTuple):
    """The type of one stored value or, in an NVFP4 cache, of one scale."""

    bytes: int
    e5m2: bool
    native: bool  # the card's own FP8 conversions are exact


class CacheFormat(NamedTuple):
    """A cache of `[pages, page_size, heads, row]`, or of the same without heads."""

    element: Element
    layout: str  # how a row lies: one of `LAYOUTS`, or "nvfp4"
    channels: int  # the values in a row
    scale_stride: int  # between the heads' scales; real = stored x scale
    page_size: int
    page_stride: int
    token_stride: int
    head_stride: int
    even_rows: bool  # each row starts at an even address
    block_scales: "CacheFormat | None" = None  # NVFP4's, which lie like a flat e4m3 cache
    scales_in_words: bool = False  # each row of those is whole, aligned words of 32 bits


def stored_dtype(cache_dtype: torch.dtype) -> torch.dtype:
    """A cache of plain bytes holds e4m3, as in vLLM."""
    return torch.float8_e4m3fn if cache_dtype == torch.uint8 else cache_dtype


def row_channels(row_elements: int, layout: str) -> int:
    if layout == "nvfp4":
        return 2 * row_elements
    if layout in V4_ROWS:
        return V4_CHANNELS
    return TILED_LATENT + (row_elements - ROPE_OFFSET) // 2 if layout == "tiled" else row_elements


def require_tiled(cache: Spec, *axes: int | str) -> None:
    """`axes` are those before the row."""
    cache.require_rows((torch.uint8, torch.float8_e4m3fn), *((*axes, row) for row in TILED_ROWS))
    if not cache.rows_aligned(4):
        raise ValueError(
            "cache has rows that start between multiples of 4 bytes; "
            'expected aligned rows, because the "tiled" layout holds fp32 scales'
        )


def element_of(card: Hardware, dtype: torch.dtype) -> Element:
    return Element(dtype.itemsize, dtype == torch.float8_e5m2, card.exact_fp8_casts)


def cache_format(
    card: Hardware,
    cache: Spec,
    scale: Spec | None,
    layout: str = "flat",
    block_scales: Spec | None = None,
) -> CacheFormat:
    return CacheFormat(
        element=element_of(card, cache.dtype),
        layout=layout,
        channels=row_channels(cache.shape[-1], layout),
        scale_stride=last_stride(scale),
        page_size=cache.shape[1],
        page_stride=cache.strides[0],
        token_stride=data_rows(cache, layout).stride(1),
        head_stride=cache.stride(2) if len(cache.shape) == 4 else 0,
        even_rows=cache.rows_aligned(2),
        block_scales=cache_format(card, block_scales, None) if block_scales else None,
        scales_in_words=bool(
            block_scales and block_scales.rows_aligned(4) and block_scales.shape[-1] % 4 == 0
        ),
    )
