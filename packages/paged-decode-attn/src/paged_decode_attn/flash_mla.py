"""FlashMLA's interface for decode and for sparse prefill, over our kernels."""

from typing import Any

import torch

from ._flash.attending import widened
from ._flash.rows import require_by_row
from ._paged.checks import LONGEST_ROW, NO_KEY
from ._paged.latent import DENSE_LAYOUTS
from ._paged.mla import latent_call, make_sparse, run_latent
from ._runtime.arguments import require_tensor
from ._runtime.spec import FP8_DTYPES, INDEX_DTYPES

Tensor = torch.Tensor
# FlashMLA's formats, with their rows' bytes and our layouts. An unnamed row has the first of its size.
_FORMATS = {
    "V32": (656, "tiled"),
    "V4": (584, "v4"),
    "V41": (528, "v4.1"),
    "V32_NO_ROPE": (528, "tiled"),
}
_FP4_BYTES = 288


class FlashMLASchedMeta:
    """Stands for a plan, which our kernels do not need."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """`[B, T, H, head_dim_v]` and its LSE, `[B, H, T]`, which is +inf for a query with no key.

    `k_cache` is `[pages, page_size, 1, row]`. With `is_fp8_kvcache` its rows are V3.2's of 656 bytes,
    V4's of 584 or V4.1's of 528; V3.2's of 528 need `kv_format="V32_NO_ROPE"`. An FP8 `q` goes with a
    flat FP8 cache and the two descales. With `indices`, `[B, T, topk]`, the attention is sparse, and
    V4 and V4.1 may have an `extra_k_cache`. `attn_sink` scales the output but not the LSE.
    """
    require_tensor("q", q, 4)
    legacy = others.pop("use_legacy", False) or isinstance(tile_scheduler_metadata, Tensor)
    for name, value in others.items():
        if isinstance(value, Tensor) or value:
            raise ValueError(f"{name} is not supported by this adapter")
    if isinstance(is_fp8_kvcache, Tensor):  # some builds have the descales in this place
        raise TypeError("is_fp8_kvcache is a tensor; pass descale_q and descale_k by keyword")
    cache, (rows, tokens, heads, channels) = _one_head("k_cache", k_cache, 4), q.shape
    shape = rows, tokens, heads, _latent_of(q, "head_dim_v", head_dim_v)
    _require_shapes(out, shape, attn_sink)
    all_fp8 = q.dtype in FP8_DTYPES
    if all_fp8 and (indices is not None or k_cache.itemsize != 1):
        raise ValueError(f"q has dtype {q.dtype}; expected an FP8 k_cache and no indices with it")
    if not all_fp8 and (descale_q is not None or descale_k is not None):
        raise ValueError(f"got descale_q or descale_k with a {q.dtype} q; expected an FP8 one")
    layout = _layout_of(cache.shape[2], kv_format, is_fp8_kvcache and not all_fp8, legacy)
    scale = channels**-0.5 if softmax_scale is None else softmax_scale
    query = widened(q)
    out = query.new_empty(shape) if out is None else out
    options: dict[str, Any] = {"sinks": attn_sink, "batch_invariant": enable_batch_invariant}

    if indices is None:
        of_sparse = topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length
        if block_table is None or cache_seqlens is None or any(x is not None for x in of_sparse):
            raise ValueError(
                "without indices, expected block_table and cache_seqlens, "
                "and neither topk_length nor an extra cache"
            )
        if layout not in DENSE_LAYOUTS:
            raise ValueError("k_cache has the rows of V4 or V4.1; expected indices with them")
        call = latent_call(query, cache, block_table, cache_seqlens, scale, layout, None, out)
        options.update(_cache_scales(descale_q, descale_k), lookahead=0 if causal else LONGEST_ROW)
    elif causal:
        raise ValueError("causal is True; expected False with indices")
    else:
        lists = _by_token(q, ("indices", indices), ("topk_length", topk_length))
        call = latent_call(q.flatten(0, 1), cache, *lists, scale, layout, None, out.flatten(0, 1))
        if extra_k_cache is not None:
            extra = _one_head("extra_k_cache", extra_k_cache, 4)
            extra_lists = _by_token(
                q,
                ("extra_indices_in_kvcache", extra_indices_in_kvcache),
                ("extra_topk_length", extra_topk_length),
            )
            in_fp4 = extra.shape[2] == _FP4_BYTES
            make_sparse(call, extra, *extra_lists, "v4.1-fp4" if in_fp4 else None)
        elif extra_indices_in_kvcache is None and extra_topk_length is None:
            make_sparse(call)
        else:
            raise ValueError("extra_k_cache is None; expected one, as it has indices or lengths")
    call.keys_lse = True
    _, lse = run_latent(call, return_lse=True, **options)
    return out, lse.view(rows, tokens, heads).transpose(1, 2).contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill: `[tokens, H, d_v]`, each query's largest logit, and its LSE.

    `kv` is `[keys, 1, D]`, in `q`'s dtype, and `indices` is `[tokens, 1, topk]`. A negative index and
    one past the last key are skipped. A query with no key gives zeros, -inf and +inf. `attn_sink`
    scales the output alone.
    """
    require_tensor("q", q, 3)
    keys, slots = _one_head("kv", kv, 3), _one_head("indices", indices, 3)
    _latent_of(q, "d_v", d_v)
    if kv.dtype != q.dtype:
        raise TypeError(f"kv has dtype {kv.dtype}; expected q's {q.dtype}")
    if indices.dtype not in INDEX_DTYPES:
        raise TypeError(f"indices has dtype {indices.dtype}; expected torch.int32 or torch.int64")
    slots = slots.clamp(min=NO_KEY).masked_fill_(slots >= keys.shape[0], NO_KEY)
    call = latent_call(q, keys[:, None], slots, topk_length, sm_scale, "flat", None, out)
    make_sparse(call)
    call.keys_lse = call.largest_logits = True
    statistics = q.new_empty(size=(*q.shape[:2], 2), dtype=torch.float32)
    out = run_latent(call, sinks=attn_sink, lse_out=statistics)
    lse, largest = statistics.movedim(2, 0).contiguous()
    return out, largest, lse


def _one_head(name: str, tensor: Tensor, rank: int) -> Tensor:
    require_tensor(name, tensor, rank)
    if tensor.shape[-2] != 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected one head")
    return tensor.select(-2, 0)


def _latent_of(q: Tensor, name: str, value_channels: int) -> int:
    latent = 512 if q.shape[-1] >= 512 else 256
    if value_channels != latent:
        raise ValueError(f"{name} is {value_channels}; expected {latent}, the latent's size")
    return latent


def _by_token(
    q: Tensor, indices: tuple[str, Any], lengths: tuple[str, Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """Each token's slots and their count, from two arguments with their names."""
    (rows, tokens), (name, slots), (counts_name, counts) = q.shape[:2], indices, lengths
    require_tensor(name, slots, 3)
    if slots.shape[:2] != (rows, tokens):
        raise ValueError(f"{name} has shape {list(slots.shape)}; expected [{rows}, {tokens}, topk]")
    if counts is not None:
        require_by_row(rows, **{counts_name: counts})
        counts = counts[:, None].expand(rows, tokens).contiguous().flatten()
    return slots.flatten(0, 1), counts


def _require_shapes(out: Tensor | None, shape: tuple[int, ...], sinks: Tensor | None) -> None:
    if out is not None:
        require_tensor("out", out, 4)
        if out.shape != shape or not out.is_contiguous():
            raise ValueError(
                f"out has shape {list(out.shape)} and strides {list(out.stride())}; "
                f"expected a contiguous {list(shape)}"
            )
    require_by_row(shape[2], attn_sink=sinks)


def _layout_of(row_bytes: int, kv_format: str | None, quantised: bool, legacy: bool) -> str:
    if not quantised:
        if kv_format is not None:
            raise ValueError(f"kv_format is {kv_format!r}; expected None, as the cache is flat")
        return "flat"
    for name, (size, layout) in _FORMATS.items():
        if size == row_bytes and kv_format in (None, name):
            if legacy and layout == "v4.1":
                raise ValueError(
                    "k_cache has rows of 528 bytes, which are not today's V41 with use_legacy or a "
                    "tensor for tile_scheduler_metadata; expected neither, or kv_format='V32_NO_ROPE'"
                )
            return layout
    raise ValueError(
        f"k_cache has rows of {row_bytes} bytes and kv_format is {kv_format!r}; expected V32's of "
        "656 bytes, V4's of 584, V41's of 528, or kv_format='V32_NO_ROPE' with 528"
    )


def _cache_scales(descale_q: Tensor | None, descale_k: Tensor | None) -> dict[str, Tensor]:
    """The scores carry both descales, and the values the cache's alone."""
    if descale_q is None and descale_k is None:
        return {}
    if descale_q is None or descale_k is None:
        raise ValueError("got only one of descale_q and descale_k; expected both")
    for name, descale in (("descale_q", descale_q), ("descale_k", descale_k)):
        require_tensor(name, descale)
        if descale.numel() != 1 or descale.dtype != torch.float32:
            raise ValueError(
                f"{name} is a {descale.dtype} {list(descale.shape)}; expected one fp32 value"
            )
    of_cache = descale_k.reshape(())
    return {"k_scale": descale_q.reshape(()) * of_cache, "v_scale": of_cache}
