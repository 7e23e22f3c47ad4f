"""The ops in plain PyTorch, with the same signatures. CPU tensors run these.

They compute in float64 and round once, so a float64 query gives the exact answer.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .._runtime.arguments import Scale
from .._runtime.fp8_reference import (
    decode_nvfp4,
    round_to_fp8,
    round_to_nvfp4,
    scale_by_head,
)
from .._runtime.slots import validate_slots, write_slots
from .checks import pages_of, validate_rows, validate_selection
from .latent import LatentQuery, as_paged, decoded, joined, latent_views

Tensor = torch.Tensor
_MOST_SCORES = 1 << 26  # held at once


def paged_decode_attention(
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
    """Each row is computed alone, so the result is batch-invariant and needs no promise."""
    pages, page_size, kv_heads, _ = key_cache.shape
    (heads, head_dim), device = query.shape[-2:], query.device
    key_scales, value_scales = block_scales or (None, None)
    value_dim = value_cache.shape[3] * (2 if block_scales else 1)
    flat = query.flatten(0, -3).double() * (head_dim**-0.5 if scale is None else scale)
    tokens = query.shape[-3] if cu_seqlens_q is not None or query.dim() == 4 else 1
    if validate:
        validate_rows(
            key_cache, block_table, seq_lens, tokens, cu_seqlens_q=cu_seqlens_q,
            page_indptr=page_indptr, table_rows=table_rows, window=window,
            new_tokens_cached=new_tokens_cached, tree_mask=tree_mask, shared_prefix=shared_prefix,
            max_query_len=max_query_len, first_keys=first_keys,
        )  # fmt: skip
    uniform = [row * tokens for row in range(len(seq_lens) + 1)]
    bounds = uniform if cu_seqlens_q is None else cu_seqlens_q.tolist()
    result = flat.new_zeros(len(flat), heads, value_dim)
    lse = flat.new_full(flat.shape[:2], -torch.inf)

    for row, length in enumerate(seq_lens.tolist()):
        first, end = bounds[row : row + 2]
        own = slice(max(first, 0), max(end, 0))
        ids = pages_of(
            block_table, page_indptr, row if table_rows is None else int(table_rows[row])
        )
        too_wide = tree_mask is not None and end - first > tree_mask.shape[-1] and length > 0
        if first < 0 or end > len(flat) or length > len(ids) * page_size or too_wide:
            result[own], lse[own] = torch.nan, torch.nan
            continue
        first_position = length - (end - first) * new_tokens_cached
        first_key = max(first_position + 1 - window, 0) if window else 0
        if first_keys is not None:
            first_key = max(first_key, int(first_keys[row]))
        if length <= first_key or end <= first:
            continue
        positions = torch.arange(first_key, length, device=device)
        ids, offsets = ids[positions // page_size], positions % page_size
        if ((ids < 0) | (ids >= pages)).any():
            result[own], lse[own] = torch.nan, torch.nan
            continue
        keys = _gather(key_cache, key_scales, ids, offsets) * scale_by_head(k_scale, device)
        keys = keys * scale_by_head(q_scale, device)  # which also goes by KV head
        values = _gather(value_cache, value_scales, ids, offsets) * scale_by_head(v_scale, device)

        query_places, key_places = (
            first_position + torch.arange(end - first, device=device),
            positions,
        )
        if tree_mask is not None:
            branches = tree_mask[row] if tree_mask.dim() == 3 else tree_mask
            branches = branches if cu_seqlens_q is None else branches[own, : end - first]
            query_places = first_position + (branches.sum(1) - 1).clamp(min=0)
            new_token = (positions - first_position).clamp(min=0)
            key_places = torch.where(positions < first_position, positions, query_places[new_token])

        step = max(_MOST_SCORES // (heads * len(positions)), 1)
        for chunk in torch.arange(first, end, device=device).split(step):
            ahead = (key_places - query_places[chunk - first, None])[:, None]
            grouped = flat[chunk].unflatten(1, (kv_heads, -1))
            scores = torch.einsum("thgd,khd->thgk", grouped, keys).flatten(1, 2)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            if alibi_slopes is not None:
                slopes = alibi_slopes[row] if alibi_slopes.dim() == 2 else alibi_slopes
                scores -= slopes.double()[:, None] * ahead.abs()
            hidden = ahead > lookahead
            if tree_mask is not None:
                hidden = (positions >= first_position) & ~branches[chunk - first, None][
                    ..., new_token
                ]
            scores.masked_fill_(hidden | (ahead <= -window) if window else hidden, -torch.inf)
            total = scores.logsumexp(-1)
            saw_nothing = total.isneginf()
            # Not exp(scores - total): a huge total has rounded away how many keys share it.
            weights = scores.softmax(-1)
            if sinks is not None:
                weights = weights * (total - sinks.double()).sigmoid()[..., None]
                total = torch.logaddexp(total, sinks.double())
            weights = weights.unflatten(1, (kv_heads, -1))
            mixed = torch.einsum("thgk,khd->thgd", weights, values).flatten(1, 2)
            result[chunk] = mixed.masked_fill(saw_nothing[..., None], 0)
            lse[chunk] = total.masked_fill(saw_nothing, -torch.inf)

    result = result.view(*query.shape[:-1], value_dim)
    dtype = torch.bfloat16 if query.itemsize == 1 else query.dtype
    out = result.to(dtype) if out is None else out.copy_(result)
    lse = lse.view(query.shape[:-1]).to(torch.promote_types(dtype, torch.float32))
    lse = lse if lse_out is None else lse_out.copy_(lse)
    return (out, lse) if return_lse else out


def mla_attention(
    query: LatentQuery,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    layout: str = "flat",
    cache_scale: Scale | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Any:
    return paged_decode_attention(
        *_expanded(query, cache, layout, cache_scale), block_table, seq_lens, scale=scale,
        k_scale=cache_scale, v_scale=cache_scale, out=out, **options,
    )  # fmt: skip


def sparse_mla_attention(
    query: LatentQuery,
    cache: Tensor,
    slots: Tensor,
    *,
    scale: float,
    layout: str = "flat",
    cache_scale: Scale | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    validate: bool = False,
    out: Tensor | None = None,
    slot_counts: Tensor | None = None,
    batch_invariant: bool = False,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_slot_counts: Tensor | None = None,
    extra_layout: str | None = None,
) -> Any:
    if validate:
        validate_selection(cache, slots, slot_counts)
    whole, keys, values = _expanded(query, cache, layout, cache_scale)
    paged = as_paged(keys, values, slots, slot_counts)
    if extra_cache is not None and extra_slots is not None:
        if validate:
            validate_selection(extra_cache, extra_slots, extra_slot_counts, "extra_")
        extra = decoded(extra_cache[:, :, None], values, extra_layout or layout)
        paged = joined(paged, as_paged(*extra, extra_slots, extra_slot_counts))
    return paged_decode_attention(
        whole, *paged, scale=scale, k_scale=cache_scale, v_scale=cache_scale, sinks=sinks,
        return_lse=return_lse, out=out,
    )  # fmt: skip


def _expanded(
    query: LatentQuery, cache: Tensor, layout: str, scale: Scale | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A query, keys and values for the usual attention."""
    main, rope, keys, values = latent_views(query, cache, layout, scale)
    return main if rope is None else torch.cat([main, rope], -1), *decoded(keys, values, layout)


def append_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    validate: bool = False,
    block_scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    if validate:
        validate_slots(slots, key_cache)
    sides = (key, value), (key_cache, value_cache), (k_scale, v_scale), block_scales or (None, None)
    for new, cache, scale, scales in zip(*sides, strict=True):
        stored = new.flatten(0, -3).float() / scale_by_head(scale, new.device)
        if scales is not None:
            rounded, new_scales = round_to_nvfp4(stored)
            write_slots(scales, slots.flatten(), new_scales)
        elif cache.itemsize == 1:
            rounded = round_to_fp8(stored, cache.dtype)
        else:
            rounded = stored.to(cache.dtype)
        write_slots(cache, slots.flatten(), rounded)


def merge_states(
    outputs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    outputs, lses = (x if isinstance(x, Tensor) else torch.stack(list(x)) for x in (outputs, lses))
    lses = lses.masked_fill(lses.isinf(), -torch.inf)
    lse = lses.double().logsumexp(0)
    shares = lses.double().softmax(0)[..., None] * outputs.double()
    merged = shares.masked_fill(lses.isneginf()[..., None], 0).sum(0)
    out = merged.to(outputs.dtype) if out is None else out.copy_(merged)
    return out, lse.to(torch.promote_types(outputs.dtype, torch.float32))


def _gather(cache: Tensor, block_scales: Tensor | None, ids: Tensor, offsets: Tensor) -> Tensor:
    if block_scales is not None:
        return decode_nvfp4(cache[ids, offsets], _gather(block_scales, None, ids, offsets)).double()
    # Indexing has no FP8 kernel in every version.
    raw = cache.view(torch.uint8) if cache.itemsize == 1 else cache
    return raw[ids, offsets].view(cache.dtype).double()
