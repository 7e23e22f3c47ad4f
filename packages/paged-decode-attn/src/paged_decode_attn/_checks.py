"""Checks of the paged layout: shapes before any launch, and indices on request."""

import torch

from ._runtime.spec import FP8_DTYPES, Spec

LONGEST_ROW = 1 << 29  # so that sums of a position, a window and a tile fit 32 bits
MLA_DIMS = ((576, 512), (320, 256))


def require_caches(key_cache: Spec, value_cache: Spec, dtype: torch.dtype) -> None:
    """`dtype` is that of the 16-bit tensors beside the caches."""
    key_cache.require_rows((dtype, *FP8_DTYPES), ("pages", "page_size", "Hkv", "D"))
    value_cache.require_rows((key_cache.dtype,), (*key_cache.shape[:3], "Dv"))
    for cache in (key_cache, value_cache):
        if 0 in cache.shape[1:]:
            raise ValueError(
                f"{cache.name} has shape {list(cache.shape)}; "
                "expected a page size, heads and a head size of 1 or more"
            )


def require_head_sizes(key_cache: Spec, value_cache: Spec) -> None:
    if (key_cache.shape[3], value_cache.shape[3]) not in MLA_DIMS:
        for cache in (key_cache, value_cache):
            if cache.shape[3] not in range(8, 257, 8):
                raise ValueError(
                    f"{cache.name} has a head size of {cache.shape[3]}; expected a multiple of 8 "
                    "up to 256, or MLA's key and value sizes 576 and 512, or 320 and 256"
                )


def validate_rows(
    key_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    page_indptr: torch.Tensor | None,
    tokens: int,
    window: int,
    new_tokens_cached: bool,
) -> None:
    """Raise for the first row that the kernel would answer with NaN. This syncs."""
    pages, page_size = key_cache.shape[:2]
    table = block_table.cpu()
    bounds = None if cu_seqlens_q is None else cu_seqlens_q.tolist()
    starts = None if page_indptr is None else page_indptr.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        row_tokens = tokens
        if bounds is not None:
            _require_span("cu_seqlens_q", bounds, row, tokens)
            row_tokens = bounds[row + 1] - bounds[row]
        if length <= 0 or row_tokens == 0:
            continue
        if starts is not None:
            _require_span("page_indptr", starts, row, len(table))
        ids = table[row] if starts is None else table[starts[row] : starts[row + 1]]
        capacity = min(len(ids) * page_size, LONGEST_ROW)
        if length > capacity:
            raise ValueError(
                f"seq_lens is {length} in row {row}; expected at most {capacity}, "
                "the keys that the row's pages in block_table hold"
            )
        first_key = max(length - row_tokens * new_tokens_cached + 1 - window, 0) if window else 0
        if first_key >= length:
            continue
        live = ids[first_key // page_size : (length - 1) // page_size + 1]
        bad = live[(live < 0) | (live >= pages)]
        if len(bad):
            raise ValueError(
                f"block_table has page id {int(bad[0])} in row {row}; expected 0 to {pages - 1}"
            )


def _require_span(name: str, bounds: list[int], row: int, size: int) -> None:
    if not 0 <= bounds[row] <= bounds[row + 1] <= size:
        raise ValueError(
            f"{name} gives row {row} the range {bounds[row]} to {bounds[row + 1]}; "
            f"expected an ascending range within 0 to {size}"
        )
