"""FlashAttention's `flash_attn_with_kvcache`, over our kernels."""

import torch

from ._checks import LONGEST_ROW
from ._runtime.arguments import finite, integer, require_tensor
from .append import append_kv
from .attention import paged_decode_attention

Tensor = torch.Tensor
# These tune FlashAttention's kernels and do not change what is computed.
_HINTS = {"max_seqlen_q", "scheduler_metadata", "pack_gqa", "sm_margin"}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append `k` and `v` if given, then attend, with FlashAttention's conventions.

    `cache_seqlens` counts the keys before the append. `window_size` is (keys to the left, keys to
    the right), with -1 for no limit. The LSE is `[B, Hq, T]`, or `[Hq, tokens]` if ragged. With no
    table, the caches are `[rows, capacity, Hkv, D]`. Rotary tables, left padding and descales are
    refused; `num_splits` and the other tuning hints are ignored.
    """
    others.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_leftpad=cache_leftpad)
    for name, given in others.items():
        if (
            name not in _HINTS
            and given is not None
            and (name, type(given)) != ("attention_chunk", int)
        ):
            raise ValueError(
                f"{name} is not supported by this flash_attn_with_kvcache; expected None"
            )
    if others.get("attention_chunk"):
        raise ValueError(
            "attention_chunk is not supported by this flash_attn_with_kvcache; expected 0"
        )
    require_tensor("q", q, 4 if cu_seqlens_q is None else 3)
    require_tensor("k_cache", k_cache, 4)
    rows = len(q if cu_seqlens_q is None else cu_seqlens_q[1:])
    table = _table(rows, q.device, block_table, page_table, cache_batch_idx)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("an append got only some of k, v and cache_seqlens; expected all three")
    if not isinstance(cache_seqlens, Tensor):
        capacity = table.shape[1] * k_cache.shape[1]
        length = capacity if cache_seqlens is None else integer("cache_seqlens", cache_seqlens, 0)
        cache_seqlens = torch.full((rows,), length, dtype=torch.int32, device=q.device)

    if cache_seqlens.shape != (rows,):
        raise ValueError(f"cache_seqlens has shape {list(cache_seqlens.shape)}; expected [{rows}]")
    left, right = (integer("window_size", side, -1) for side in window_size)

    def attend(query: Tensor, lengths: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return paged_decode_attention(
            query, k_cache, v_cache, table, lengths,
            scale=softmax_scale,
            cu_seqlens_q=cu_seqlens_q,
            window=None if left < 0 else left + 1,
            lookahead=0 if causal else LONGEST_ROW if right < 0 else right,
            softcap=finite("softcap", softcap) or None,
            sinks=sinks,
            alibi_slopes=alibi_slopes,
            return_lse=return_softmax_lse,
        )  # fmt: skip

    if k is not None and v is not None:
        require_tensor("k", k, 4)
        # A call with no tokens checks the arguments, so a bad one leaves the caches as they were.
        attend(q[:, :0] if cu_seqlens_q is None else q[:0], cache_seqlens)
        append_kv(k, v, k_cache, v_cache, _slots(table, cache_seqlens, k.shape[1], k_cache))
        cache_seqlens = cache_seqlens + k.shape[1]
    result = attend(q, cache_seqlens)
    return result if isinstance(result, Tensor) else (result[0], result[1].transpose(-1, -2))


def _table(
    rows: int,
    device: torch.device,
    block_table: Tensor | None,
    page_table: Tensor | None,
    cache_batch_idx: Tensor | None,
) -> Tensor:
    """A cache that is not paged has one large page for each row."""
    if sum(given is not None for given in (block_table, page_table, cache_batch_idx)) > 1:
        raise ValueError("got several of block_table, page_table and cache_batch_idx; expected one")
    for name, table in (("block_table", block_table), ("page_table", page_table)):
        if table is not None:
            require_tensor(name, table, 2)
            return table
    if cache_batch_idx is None:
        return torch.arange(rows, device=device)[:, None]
    require_tensor("cache_batch_idx", cache_batch_idx, 1)
    return cache_batch_idx[:, None]


def _slots(table: Tensor, lengths: Tensor, tokens: int, cache: Tensor) -> Tensor:
    """The slots that follow each row's keys, or -1 where the table has no page of the pool."""
    pages, page_size = cache.shape[:2]
    positions = lengths[:, None].long() + torch.arange(tokens, device=table.device)
    columns = positions // page_size
    if table.shape[1] == 0:
        return torch.full_like(positions, -1)
    inside = columns.clamp(0, table.shape[1] - 1)
    ids = table.gather(1, inside).long()
    known = (columns == inside) & (ids >= 0) & (ids < pages)
    return torch.where(known, ids * page_size + positions % page_size, -1)
