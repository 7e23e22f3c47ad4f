"""`paged_decode_attention`: check the arguments, allocate the results, run the operator."""

from typing import Any, Literal, overload

import torch

from .._runtime.arguments import Scale, finite, require_tensor, split_scale
from .call import Attention
from .checks import split_block_scales
from .options import run_with

Tensor = torch.Tensor


@overload
def paged_decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...


@overload
def paged_decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...


@overload
def paged_decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: bool,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]: ...


def paged_decode_attention(  # type: ignore[misc]  # the overloads abbreviate the options
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    page_indptr: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    validate: bool = False,
    out: Tensor | None = None,
    lookahead: int = 0,
    new_tokens_cached: bool = True,
    table_rows: Tensor | None = None,
    tree_mask: Tensor | None = None,
    shared_prefix: tuple[Tensor, Tensor] | None = None,
    max_query_len: int | None = None,
    lse_out: Tensor | None = None,
    first_keys: Tensor | None = None,
    q_scale: Scale | None = None,
    block_scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each row's new tokens over its keys in a paged cache.

    Args:
        query: `[B, Hq, D]`, `[B, T, Hq, D]`, or `[tokens, Hq, D]` with `cu_seqlens_q`. In bf16 or
            fp16; or in e4m3, which needs e4m3 caches and lets both dots run in FP8.
        key_cache: `[pages, page_size, Hkv, D]`, in the query's dtype, e4m3 or e5m2.
        value_cache: `[pages, page_size, Hkv, Dv]`.
        block_table: `[B, width]` page ids, or a flat list of them with `page_indptr`.
        seq_lens: `[B]` keys in each row, the new tokens included.
        scale: Multiplies the scores; `D ** -0.5` by default.
        cu_seqlens_q: `[B + 1]` bounds of the rows in a ragged `query`.
        page_indptr: `[B + 1]` bounds of the rows in a flat `block_table`.
        window: How many keys a query sees, its own included.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: `[Hq]` logits that join the softmax's denominator.
        alibi_slopes: `[Hq]` or `[B, Hq]`; each score loses its slope times the distance.
        k_scale: Real key = stored key x scale. A float, or an fp32 tensor, scalar or `[Hkv]`.
        v_scale: The same for values.
        batch_invariant: Give a token the same bits in any batch, prompt, chunk or decode step.
        return_lse: Also return the fp32 log-sum-exp of each query's scores.
        validate: Sync, and raise for a bad length or page id in place of giving NaN.
        out: Receives the output, which has the query's shape with `Dv` last. An e4m3 query's is
            bf16, unless `out` is fp16.
        lookahead: How many later new tokens a query also sees; 0 is causal.
        new_tokens_cached: False if the cache and `seq_lens` hold only the keys before the new
            tokens, whose own part is then for `merge_states` to add.
        table_rows: `[B]`; row b's pages are row `table_rows[b]` of the table.
        tree_mask: Boolean `[T, T]`, `[B, T, T]`, or `[tokens, most T]` if ragged; T up to 64.
            Query i sees new token j where it says so, and every older key.
        shared_prefix: `(group_bounds [G + 1], prefix_lens [G])`. A promise that each group's rows
            have the same pages for so many first keys, which are then read once.
        max_query_len: A promise that no ragged row has more new tokens. It saves launches.
        lse_out: Receives the LSE, contiguous and in fp32.
        first_keys: `[B]`; a row's keys before this one are padding, which no query sees.
        q_scale: Of an e4m3 query; real = stored x scale. In the same forms as `k_scale`.
        block_scales: `(key_scales, value_scales)`, each `[pages, page_size, Hkv, D / 16]` in e4m3.
            The caches are then NVFP4, uint8 `[pages, page_size, Hkv, D / 2]`.
    """
    require_tensor("query", query, 3, 4)
    shape, fp8_query = query.shape, query.dtype == torch.float8_e4m3fn
    if out is None:
        require_tensor("value_cache", value_cache, 4)
        channels = value_cache.shape[3] * (1 if block_scales is None else 2)
        dtype = torch.bfloat16 if fp8_query else None
        out = query.new_empty(size=(*shape[:-1], channels), dtype=dtype)
    scale = (shape[-1] or 1) ** -0.5 if scale is None else finite("scale", scale)
    call = Attention(query, key_cache, value_cache, block_table, seq_lens, out, scale)
    if q_scale is not None:
        if not fp8_query:
            raise TypeError(f"query has dtype {query.dtype}; q_scale expects torch.float8_e4m3fn")
        call.q_scale, factor = split_scale("q_scale", q_scale)
        call.scale = finite("scale x q_scale", scale * factor)
    if block_scales is not None:
        call.layout, (call.key_scales, call.value_scales) = (
            "nvfp4",
            split_block_scales(block_scales),
        )
    # By position, as matching so many keywords would be a tenth of the call's host time.
    return run_with(
        call, cu_seqlens_q, page_indptr, window, softcap, sinks, alibi_slopes, k_scale, v_scale,
        batch_invariant, return_lse, validate, lookahead, new_tokens_cached, table_rows, tree_mask,
        shared_prefix, max_query_len, lse_out, first_keys,
    )  # fmt: skip
