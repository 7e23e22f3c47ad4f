"""Checks of the latent cache: its shape before any launch, and indices on request."""

import itertools

import torch

from ._runtime.formats import TILED_LATENT, TILED_ROPE, require_tiled, row_channels
from ._runtime.spec import FP8_DTYPES, HALF_DTYPES, INDEX_DTYPES, Spec
from ._runtime.v4_formats import V4_CHANNELS, V4_ROPE, V4_ROWS, require_v4

LONGEST_FLAT_ROW = 2048


def require_cache(cache: Spec, layout: str, scaled: bool) -> None:
    if layout == "flat":
        cache.require_rows((*FP8_DTYPES, torch.uint8, *HALF_DTYPES), ("pages", "page_size", "row"))
    elif layout == "tiled":
        require_tiled(cache, "pages", "page_size")
    else:
        require_v4(cache, layout, "pages", "page_size")
    if scaled:
        raise ValueError(
            f'scale was given; expected 1.0, as the "{layout}" layout stores its scales'
        )
    if cache.shape[1] == 0 or not 1 <= cache.shape[2] <= LONGEST_FLAT_ROW:
        raise ValueError(
            f"cache has shape {list(cache.shape)}; "
            f"expected a page size of 1 or more and rows of 1 to {LONGEST_FLAT_ROW} values"
        )


def require_new_rows(latent: Spec, k_pe: Spec | None, cache: Spec, slots: Spec, layout: str) -> int:
    """Returns the rope's channels."""
    tokens, rank = latent.shape
    latent.require_rows(HALF_DTYPES, (tokens, TILED_LATENT if layout == "tiled" else rank))
    if k_pe:
        k_pe.require_rows((latent.dtype,), (tokens, "rope"), (tokens, 1, "rope"))
    rope = k_pe.shape[-1] if k_pe else 0
    if layout == "flat":
        cache.require_rows(
            (*FP8_DTYPES, torch.uint8, latent.dtype), ("pages", "page_size", rank + rope)
        )
    elif layout in V4_ROWS:
        if rank + rope != V4_CHANNELS or rope not in (0, V4_ROPE):
            raise ValueError(
                f'latent has {rank} channels and k_pe {rope}; the "{layout}" layout expects '
                f"{V4_CHANNELS - V4_ROPE} and {V4_ROPE}, or whole rows of {V4_CHANNELS} and none"
            )
    elif rope not in (0, row_channels(cache.shape[2], "tiled") - rank):
        raise ValueError(
            f'k_pe has {rope} channels; the "tiled" layout expects {TILED_ROPE} or none, '
            "and none in rows of 528 bytes"
        )
    slots.require_rows(INDEX_DTYPES, ("tokens",))
    if slots.shape[0] > tokens:
        raise ValueError(
            f"slots has {slots.shape[0]} entries; expected at most latent's {tokens} rows"
        )
    return rope


def validate_positions(positions: torch.Tensor, cos_sin: torch.Tensor) -> None:
    if bad := ((positions < 0) | (positions >= len(cos_sin))).nonzero().tolist():
        raise ValueError(
            f"positions is {int(positions[bad[0][0]])} in row {bad[0][0]}; "
            f"expected 0 to {len(cos_sin) - 1}"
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
