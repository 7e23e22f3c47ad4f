"""The byte layouts of a latent cache row. They are a stored format: see docs/layouts.md."""

import torch

from ._runtime.spec import FP8_DTYPES, Spec

LAYOUTS = ("flat", "tiled")
LONGEST_FLAT_ROW = 2048

TILED_LATENT = 512
TILED_ROPE = 64
TILE = 128
SCALES_OFFSET = TILED_LATENT
ROPE_OFFSET = SCALES_OFFSET + 4 * (TILED_LATENT // TILE)
TILED_ROW_BYTES = ROPE_OFFSET + 2 * TILED_ROPE
SMALLEST_TILE_SCALE = 1e-4


def stored_dtype(cache_dtype: torch.dtype) -> torch.dtype:
    """A cache of plain bytes holds e4m3, as in vLLM."""
    return torch.float8_e4m3fn if cache_dtype == torch.uint8 else cache_dtype


def row_values(row_bytes: int, layout: str) -> int:
    return row_bytes if layout == "flat" else TILED_LATENT + TILED_ROPE


def require_cache(cache: Spec, layout: str, scaled: bool) -> None:
    if layout == "flat":
        cache.require_rows((*FP8_DTYPES, torch.uint8), ("pages", "page_size", "row"))
    else:
        cache.require_rows(
            (torch.uint8, torch.float8_e4m3fn), ("pages", "page_size", TILED_ROW_BYTES)
        )
        if not cache.rows_aligned(4):
            raise ValueError(
                "cache has rows that start between multiples of 4 bytes; "
                'expected aligned rows, because the "tiled" layout holds fp32 scales'
            )
        if scaled:
            raise ValueError(
                'scale was given; expected 1.0, as the "tiled" layout stores its scales'
            )
    if cache.shape[1] == 0 or not 1 <= cache.shape[2] <= LONGEST_FLAT_ROW:
        raise ValueError(
            f"cache has shape {list(cache.shape)}; "
            f"expected a page size of 1 or more and rows of 1 to {LONGEST_FLAT_ROW} bytes"
        )
