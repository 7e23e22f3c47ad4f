"""The three calls, with every argument of either version as a keyword."""

from typing import Any

import torch

from .._paged.append import append_kv
from .._runtime.arguments import require_tensor
from .._runtime.fp8_reference import round_to_fp8
from .attending import attend, host_integer, options_from
from .descales import for_cache
from .rows import Rows, cached_rows, require_by_row, slots_after, token_places

Tensor = torch.Tensor


def with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    table: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    **others: Any,
) -> Any:
    options = options_from(**others)
    rows = cached_rows(
        q, k_cache, table, cache_seqlens, cache_batch_idx, cache_leftpad, cu_seqlens_q
    )
    if cu_seqlens_q is not None and max_seqlen_q is not None:
        rows = rows._replace(max_query_len=host_integer("max_seqlen_q", max_seqlen_q, 0) or None)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("an append got only some of k, v and cache_seqlens; expected all three")
    if (rotary_cos is None) != (rotary_sin is None) or (k is None and rotary_cos is not None):
        raise ValueError("got only some of rotary_cos, rotary_sin and k; expected all three")
    if k is None or v is None:
        return attend(q, k_cache, v_cache, rows, options)

    count, bounds = len(rows.seq_lens), cu_seqlens_k_new
    require_tensor("k", k, 4 if bounds is None else 3)
    require_tensor("v", v, k.dim())
    if v.shape[:-1] != k.shape[:-1] or k.shape[-2] != k_cache.shape[2]:
        raise ValueError(
            f"k has shape {list(k.shape)} and v {list(v.shape)}; "
            f"expected the same tokens, and {k_cache.shape[2]} heads"
        )
    require_by_row(count + 1, cu_seqlens_k_new=bounds)
    require_by_row(count, rotary_seqlens=rotary_seqlens)
    if bounds is None and len(k) != count:
        raise ValueError(f"k has {len(k)} rows; expected {count}")
    # A call with no tokens checks the arguments, so a bad one leaves the caches as they were.
    empty = [
        x if x is None or x.dim() < 3 else x.narrow(-3, 0, 0) for x in (options.qv, options.out)
    ]
    caches = k_cache[:0], v_cache[:0]
    attend(q.narrow(-3, 0, 0), *caches, rows, options._replace(qv=empty[0], out=empty[1]))
    if rotary_cos is not None and rotary_sin is not None and count:
        _require_tables(rotary_cos, rotary_sin, q.shape[-1])
        tables = rotary_cos, rotary_sin, rotary_interleaved
        starts = rows.seq_lens if rotary_seqlens is None else rotary_seqlens
        owners, numbers, _ = token_places(q, cu_seqlens_q)
        # Queries that see everything all stand at the first new position.
        ordered = options.sides != (-1, -1) or bool(options.attention_chunk)
        q = _rotated(q, starts[owners] + numbers * ordered, *tables)
        owners, numbers, _ = token_places(k, bounds)
        k = _rotated(k, starts[owners] + numbers, *tables)
    k, k_scale = for_cache("k_descale", options.k_descale, count, k, bounds, k_cache)
    v, v_scale = for_cache("v_descale", options.v_descale, count, v, bounds, v_cache)
    slots = slots_after(rows, k, bounds, k_cache)
    append_kv(k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale)
    lengths = rows.seq_lens + (k.shape[1] if bounds is None else bounds.diff())
    return attend(q, k_cache, v_cache, rows._replace(seq_lens=lengths), options)


def batched(q: Tensor, k: Tensor, v: Tensor, **others: Any) -> Any:
    """Each key is a page, since pages of a whole row would compile anew for each length."""
    options = options_from(**others)
    for name, heads in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, heads, 4)
    rows, length = k.shape[:2]
    if q.shape[0] != rows or v.shape[:3] != k.shape[:3]:
        raise ValueError(
            f"q has shape {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}; "
            "expected the same rows, and the same tokens and heads in k and v"
        )
    in_order = torch.arange(rows * length, dtype=torch.int32, device=k.device).view(rows, length)
    keys, values = k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None]
    return attend(q, keys, values, Rows(in_order, in_order.new_full((rows,), length)), options)


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    *,
    table: Tensor | None,
    seqused_k: Tensor | None = None,
    **others: Any,
) -> Any:
    """Keys that are not paged are pages of one token, in order."""
    options = options_from(**others)
    require_tensor("q", q, 3)
    require_tensor("cu_seqlens_q", cu_seqlens_q, 1)
    for name, heads in (("k", k), ("v", v)):
        require_tensor(name, heads, 3 if table is None else 4)
    require_by_row(len(cu_seqlens_q), cu_seqlens_k=cu_seqlens_k)
    require_by_row(len(cu_seqlens_q) - 1, seqused_k=seqused_k)
    if cu_seqlens_k is not None and table is None:
        in_order = torch.arange(len(k), dtype=torch.int32, device=k.device)
        rows = Rows(in_order, cu_seqlens_k.diff() if seqused_k is None else seqused_k, cu_seqlens_k)
        k, v = k[:, None], v[:, None]
    elif table is not None and seqused_k is not None:
        rows = Rows(table, seqused_k)
    elif table is not None and cu_seqlens_k is not None:
        rows = Rows(table, cu_seqlens_k.diff())
    else:
        raise ValueError("cu_seqlens_k is None; expected it, or a table with seqused_k")
    most = None if max_seqlen_q is None else host_integer("max_seqlen_q", max_seqlen_q, 0)
    rows = rows._replace(cu_seqlens_q=cu_seqlens_q, max_query_len=most or None)
    return attend(q, k, v, rows, options)


def _require_tables(cos: Tensor, sin: Tensor, channels: int) -> None:
    require_tensor("rotary_cos", cos, 2)
    require_tensor("rotary_sin", sin, 2)
    if cos.shape != sin.shape or len(cos) == 0 or 2 * cos.shape[1] > channels:
        raise ValueError(
            f"rotary_cos has shape {list(cos.shape)} and rotary_sin {list(sin.shape)}; "
            f"expected one shape, with positions and at most {channels // 2} columns"
        )


def _rotated(
    heads: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """In fp32, rounded once. A position outside the tables gives NaN."""
    inside, width = positions.clamp(0, len(cos) - 1), 2 * cos.shape[1]
    cos = cos[inside].float().masked_fill((inside != positions)[..., None], torch.nan)[..., None, :]
    sin, axis = sin[inside].float()[..., None, :], -1 if interleaved else -2
    x, y = (
        heads[..., :width].float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    )
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
    if heads.dtype.itemsize == 1:
        turned = round_to_fp8(turned, heads.dtype)
    return torch.cat([turned.to(heads.dtype), heads[..., width:]], -1)
