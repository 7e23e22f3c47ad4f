"""FlashAttention-2's inference functions, over our kernels. `flash3` has version 3's order."""

from typing import Any

import torch

from ._flash.calls import batched, varlen, with_kvcache

Tensor = torch.Tensor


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
    **others: Any,
) -> Any:
    """Append `k` and `v` if given, then attend, with FlashAttention's conventions.

    `cache_seqlens` counts the keys before the append. `window_size` is (keys to the left, keys to
    the right), with -1 for no limit. The LSE is `[B, Hq, T]`, or `[Hq, tokens]` if ragged. With no
    table, the caches are `[rows, capacity, Hkv, D]`. Version 3's keywords work too.
    """
    if block_table is not None and page_table is not None:
        raise ValueError("got both block_table and page_table; expected one")
    others.pop("max_seqlen_q", None)  # here it promises nothing
    return with_kvcache(
        q, k_cache, v_cache, k, v, table=page_table if block_table is None else block_table,
        cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        cu_seqlens_q=cu_seqlens_q, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks,
        return_softmax_lse=return_softmax_lse, **others,
    )  # fmt: skip


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """The forward pass over `[B, tokens, heads, D]`. The last query lines up with the last key.

    `return_attn_probs` adds the LSE, `[B, Hq, T]`, and an empty tensor for the dropout's mask.
    """
    _require_no_dropout(dropout_p)
    if return_attn_probs:
        others["return_softmax_lse"] = True
    result = batched(
        q, k, v, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, alibi_slopes=alibi_slopes, **others,
    )  # fmt: skip
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    **others: Any,
) -> Any:
    """The forward pass over sequences that lie end to end or, with `block_table`, in pages.

    `return_attn_probs` adds the LSE, `[Hq, tokens]`, and an empty tensor for the dropout's mask.
    """
    _require_no_dropout(dropout_p)
    if return_attn_probs:
        others["return_softmax_lse"] = True
    result = varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, table=block_table,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, **others,
    )  # fmt: skip
    return (*result, q.new_empty(0)) if return_attn_probs else result


def _require_no_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}; expected 0, as this is for inference")
