"""Checks of the latent cache: its shape before any launch, and indices on request."""

import itertools

import torch

from ._runtime.formats import TILED_ROW_BYTES
from ._runtime.spec import FP8_DTYPES, Spec

LAYOUTS = ("flat", "tiled")
LONGEST_FLAT_ROW = 2048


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


def validate_sequences(
    total_tokens: int,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    cu_seqlens: torch.Tensor,
    starts: torch.Tensor | None,
) -> None:
    """Raise for the first sequence with a bad bound, start or page id. This syncs."""
    pages, page_size = cache.shape[:2]
    table = block_table.cpu()
    offsets = [0] * len(table) if starts is None else starts.tolist()
    capacity = table.shape[1] * page_size
    for row, (first, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        if not 0 <= first <= end <= total_tokens:
            raise ValueError(
                f"cu_seqlens gives row {row} the range {first} to {end}; "
                f"expected an ascending range within 0 to total_tokens, {total_tokens}"
            )
        if first == end:
            continue
        start, stop = offsets[row], offsets[row] + end - first
        if start < 0 or stop > capacity:
            raise ValueError(
                f"starts and cu_seqlens give row {row} the positions {start} to {stop}; "
                f"expected positions within 0 to {capacity}, which block_table covers"
            )
        ids = table[row, start // page_size : (stop - 1) // page_size + 1]
        bad = ids[(ids < 0) | (ids >= pages)]
        if len(bad):
            raise ValueError(
                f"block_table has page id {int(bad[0])} in row {row}; expected 0 to {pages - 1}"
            )
