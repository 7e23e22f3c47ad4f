"""Checks of the paged layout: shapes before any launch, and indices on request."""

import torch

from .._runtime.arguments import tensor_pair
from .._runtime.formats import NVFP4_BLOCK
from .._runtime.integers import ceil_div
from .._runtime.spec import FP8_DTYPES, Spec

Tensor = torch.Tensor
LONGEST_ROW = 1 << 29  # so that sums of a position, a window and a tile fit 32 bits
LATENTS, WIDEST_ROPE = (256, 512), 64
NO_KEY = -1  # in a sparse selection


def split_block_scales(block_scales: object) -> tuple[Tensor, Tensor]:
    return tensor_pair("block_scales", block_scales, ("key_scales", "value_scales"), 4)


def join_block_scales(keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor] | None:
    return None if keys is None or values is None else (keys, values)


def require_caches(
    key_cache: Spec,
    value_cache: Spec,
    dtype: torch.dtype,
    key_scales: Spec | None,
    value_scales: Spec | None,
) -> None:
    """`dtype` is that of the queries or the new keys."""
    if dtype == torch.float8_e4m3fn and key_cache.dtype != dtype:
        raise TypeError(f"key_cache has dtype {key_cache.dtype}; an e4m3 query expects {dtype}")
    if key_scales is None and key_cache.dtype == torch.uint8:
        raise TypeError(
            f"key_cache has dtype torch.uint8; expected {dtype} or FP8, or block_scales for NVFP4"
        )
    dtypes = (torch.uint8,) if key_scales else (dtype, *FP8_DTYPES)
    key_cache.require_rows(dtypes, ("pages", "page_size", "Hkv", "D"))
    value_cache.require_rows((key_cache.dtype,), (*key_cache.shape[:3], "Dv"))
    for cache in (key_cache, value_cache):
        if 0 in cache.shape[1:]:
            raise ValueError(
                f"{cache.name} has shape {list(cache.shape)}; "
                "expected a page size, heads and a head size of 1 or more"
            )
    if key_scales and value_scales:
        _require_nvfp4(key_cache, key_scales)
        _require_nvfp4(value_cache, value_scales)


def _require_nvfp4(cache: Spec, scales: Spec) -> None:
    channels = 2 * cache.shape[3]
    if channels % NVFP4_BLOCK:
        raise ValueError(
            f"{cache.name} has rows of {cache.shape[3]} bytes; "
            f"expected NVFP4's whole blocks of {NVFP4_BLOCK // 2}"
        )
    if not cache.rows_aligned(2):
        raise ValueError(f"{cache.name} has rows at odd addresses; NVFP4 expects even ones")
    scales.require_rows((torch.float8_e4m3fn,), (*cache.shape[:3], channels // NVFP4_BLOCK))


def has_head_sizes(key_dim: int, value_dim: int) -> bool:
    if value_dim in LATENTS and key_dim - value_dim in range(0, WIDEST_ROPE + 1, 8):
        return True
    return key_dim in range(8, 257, 8) and value_dim in range(8, 257, 8)


def require_head_sizes(key_cache: Spec, value_cache: Spec) -> None:
    if key_cache.dtype == torch.uint8:
        sizes = 2 * key_cache.shape[3], 2 * value_cache.shape[3]
        if max(sizes) > 256 and sizes != (512, 512):
            raise ValueError(
                f"key_cache and value_cache have head sizes of {sizes[0]} and {sizes[1]}; "
                "NVFP4 expects up to 256, or 512 for both"
            )
    elif not has_head_sizes(key_cache.shape[3], value_cache.shape[3]):
        cache = value_cache if has_head_sizes(key_cache.shape[3], 8) else key_cache
        raise ValueError(
            f"{cache.name} has a head size of {cache.shape[3]}; expected a multiple of 8 "
            f"up to 256, or values of 256 or 512 with keys of up to {WIDEST_ROPE} more"
        )


def validate_selection(cache: Tensor, slots: Tensor, counts: Tensor | None, kind: str = "") -> None:
    """Raise for the first token that the sparse kernel would answer with NaN.

    `kind` comes before the arguments' names.
    """
    capacity, width = cache.shape[0] * cache.shape[1], slots.shape[1]
    bad = (slots < NO_KEY) | (slots.long() >= capacity)
    if counts is not None:
        if too_many := (counts > width).nonzero().tolist():
            (token,) = too_many[0]
            raise ValueError(
                f"{kind}slot_counts is {int(counts[token])} for token {token}; "
                f"expected at most {width}"
            )
        bad &= torch.arange(width, device=slots.device) < counts[:, None]
    if places := bad.nonzero().tolist():
        raise ValueError(
            f"{kind}slots is {int(slots[tuple(places[0])])} for token {places[0][0]}; "
            f"expected 0 to {capacity - 1}, or {NO_KEY} for no key"
        )


def pages_of(block_table: Tensor, page_indptr: Tensor | None, table_row: int) -> Tensor:
    """No pages, where the row or its bounds lie outside the table."""
    height = len(block_table) if page_indptr is None else len(page_indptr) - 1
    if not 0 <= table_row < height:
        return block_table.new_empty(0)
    if page_indptr is None:
        return block_table[table_row]
    start, end = page_indptr[table_row : table_row + 2].tolist()
    return block_table[start:end] if 0 <= start <= end <= len(block_table) else block_table[:0]


def validate_rows(
    key_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    tokens: int,
    *,
    cu_seqlens_q: Tensor | None,
    page_indptr: Tensor | None,
    table_rows: Tensor | None,
    first_keys: Tensor | None,
    window: int | None,
    new_tokens_cached: bool,
    tree_mask: Tensor | None,
    shared_prefix: tuple[Tensor, Tensor] | None,
    max_query_len: int | None,
) -> None:
    """Raise for the first row that the kernel would answer with NaN, or that breaks a promise."""
    pages, page_size = key_cache.shape[:2]
    table, indptr = block_table.cpu(), None if page_indptr is None else page_indptr.cpu()
    bounds = None if cu_seqlens_q is None else cu_seqlens_q.tolist()
    starts = None if indptr is None else indptr.tolist()
    height = len(table) if starts is None else len(starts) - 1
    sources = range(len(seq_lens)) if table_rows is None else table_rows.tolist()
    hidden = [0] * len(seq_lens) if first_keys is None else first_keys.tolist()
    limits = {
        "max_query_len": max_query_len,
        "tree_mask": None if tree_mask is None else tree_mask.shape[-1],
    }
    older: dict[int, Tensor] = {}  # the pages of each row whose new tokens see all older keys
    for row, (length, source) in enumerate(zip(seq_lens.tolist(), sources, strict=True)):
        row_tokens = tokens
        if bounds is not None:
            _require_span("cu_seqlens_q", bounds, row, tokens)
            row_tokens = bounds[row + 1] - bounds[row]
        if length <= 0 or row_tokens == 0:
            continue
        for name, limit in limits.items():
            if limit is not None and row_tokens > limit:
                raise ValueError(
                    f"cu_seqlens_q gives row {row} {row_tokens} tokens; expected at most {name}'s {limit}"
                )
        if not 0 <= source < height:
            raise ValueError(f"table_rows is {source} in row {row}; expected 0 to {height - 1}")
        if starts is not None:
            _require_span("page_indptr", starts, source, len(table))
        ids = pages_of(table, indptr, source)
        capacity = min(len(ids) * page_size, LONGEST_ROW)
        if length > capacity:
            raise ValueError(
                f"seq_lens is {length} in row {row}; expected at most {capacity}, "
                "the keys that the row's pages in block_table hold"
            )
        first_key = max(length - row_tokens * new_tokens_cached + 1 - window, 0) if window else 0
        first_key = max(first_key, hidden[row])
        if first_key >= length:
            continue
        live = ids[first_key // page_size : (length - 1) // page_size + 1]
        bad = live[(live < 0) | (live >= pages)]
        if len(bad):
            raise ValueError(
                f"block_table has page id {int(bad[0])} in row {row}; expected 0 to {pages - 1}"
            )
        if first_key == 0:
            older[row] = live
    if shared_prefix is not None:
        _require_shared(*shared_prefix, older, len(seq_lens), page_size)


def _require_shared(
    group_bounds: Tensor, prefix_lens: Tensor, pages: dict[int, Tensor], rows: int, page_size: int
) -> None:
    bounds = group_bounds.tolist()
    for group, length in enumerate(prefix_lens.tolist()):
        _require_span("group_bounds", bounds, group, rows, "group")
        count = ceil_div(max(length, 0), page_size)
        members = [
            row for row in range(*bounds[group : group + 2]) if len(pages.get(row, ())) >= count > 0
        ]
        for row in members:
            if not torch.equal(pages[row][:count], pages[members[0]][:count]):
                raise ValueError(
                    f"block_table has other pages in row {row} than in row {members[0]}; "
                    f"expected the same for group {group}'s first {length} keys"
                )


def _require_span(name: str, bounds: list[int], row: int, size: int, unit: str = "row") -> None:
    if not 0 <= bounds[row] <= bounds[row + 1] <= size:
        raise ValueError(
            f"{name} gives {unit} {row} the range {bounds[row]} to {bounds[row + 1]}; "
            f"expected an ascending range within 0 to {size}"
        )
