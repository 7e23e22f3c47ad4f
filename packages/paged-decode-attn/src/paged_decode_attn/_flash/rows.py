"""A batch's rows in FlashAttention's terms, and index arithmetic on them. Nothing here syncs."""

from typing import NamedTuple

import torch

from .._runtime.arguments import integer, require_tensor
from .._runtime.integers import ceil_div

Tensor = torch.Tensor


class Rows(NamedTuple):
    """The fields are `paged_decode_attention`'s arguments."""

    block_table: Tensor
    seq_lens: Tensor
    page_indptr: Tensor | None = None
    table_rows: Tensor | None = None
    first_keys: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    max_query_len: int | None = None


def cached_rows(
    q: Tensor,
    k_cache: Tensor,
    table: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    cu_seqlens_q: Tensor | None,
) -> Rows:
    """A cache that is not paged has one large page for each row."""
    require_tensor("q", q, 4 if cu_seqlens_q is None else 3)
    require_tensor("k_cache", k_cache, 4)
    count = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if table is not None:
        require_tensor("block_table", table, 2)
    elif cache_batch_idx is None:
        table = torch.arange(count, device=q.device)[:, None]
    else:
        require_tensor("cache_batch_idx", cache_batch_idx, 1)
        table, cache_batch_idx = cache_batch_idx[:, None], None
    if not isinstance(cache_seqlens, Tensor):
        capacity = table.shape[1] * k_cache.shape[1]
        length = capacity if cache_seqlens is None else integer("cache_seqlens", cache_seqlens, 0)
        cache_seqlens = torch.full((count,), length, dtype=torch.int32, device=q.device)
    require_by_row(
        count,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
    )
    return Rows(table, cache_seqlens, None, cache_batch_idx, cache_leftpad, cu_seqlens_q)


def require_by_row(count: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require_tensor(name, tensor)
            if tensor.shape != (count,):
                raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{count}]")


def token_places(heads: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's row, its number in that row, and whether it is in any."""
    numbers = torch.arange(heads.shape[-3], device=heads.device)
    if bounds is None:
        return torch.arange(len(heads), device=heads.device)[:, None], numbers, numbers >= 0
    rows = (torch.searchsorted(bounds.long(), numbers, right=True) - 1).clamp(0, len(bounds) - 2)
    return rows, numbers - bounds[rows], (bounds[0] <= numbers) & (numbers < bounds[-1])


def slots_after(rows: Rows, new: Tensor, bounds: Tensor | None, cache: Tensor) -> Tensor:
    """The slots of `new` tokens that follow the rows' keys, or -1 where there is no such page."""
    (pages, page_size), table = cache.shape[:2], rows.block_table
    if table.numel() == 0 or len(rows.seq_lens) == 0:
        return table.new_full(new.shape[:-2], -1)
    owners, numbers, owned = token_places(new, bounds)
    positions = rows.seq_lens[owners].long() + numbers
    sources = owners if rows.table_rows is None else rows.table_rows[owners]
    columns = positions // page_size
    inside = sources.clamp(0, len(table) - 1), columns.clamp(0, table.shape[1] - 1)
    ids = table[inside].long()
    known = owned & (sources == inside[0]) & (columns == inside[1]) & (ids >= 0) & (ids < pages)
    return torch.where(known, ids * page_size + positions % page_size, -1)


def in_pieces(rows: Rows, q: Tensor, used: Tensor | None, chunk: int) -> Rows:
    """Ragged rows that end with each chunk of positions. Tokens past the `used` ones see no key."""
    count, device, bounds = len(rows.seq_lens), q.device, rows.cu_seqlens_q
    if bounds is None:
        bounds = torch.arange(count + 1, device=device) * q.shape[1]
    most = rows.max_query_len or q.shape[-3]
    tokens = (bounds.diff() if used is None else used.minimum(bounds.diff()).clamp(min=0))[:, None]
    origins = torch.zeros_like(tokens) if rows.first_keys is None else rows.first_keys[:, None]
    first = rows.seq_lens[:, None].long() - tokens  # the first token's position
    if chunk:
        steps = torch.arange(ceil_div(most, chunk) + 2, device=device)
        starts = ((first - origins) // chunk + steps) * chunk + origins
        cuts, starts = (starts - first).clamp(min=0).minimum(tokens), starts.maximum(origins)
    else:
        cuts, starts = torch.cat([tokens * 0, tokens], 1), origins.expand(-1, 2)
    sources = torch.arange(count, device=device) if rows.table_rows is None else rows.table_rows
    return rows._replace(
        seq_lens=torch.nn.functional.pad(first + cuts[:, 1:], (0, 1)).flatten(),
        table_rows=sources.repeat_interleave(cuts.shape[1]),
        first_keys=starts.flatten().contiguous(),
        cu_seqlens_q=torch.cat([(bounds[:-1, None] + cuts).flatten(), bounds[-1:]]),
        max_query_len=most or None,
    )
