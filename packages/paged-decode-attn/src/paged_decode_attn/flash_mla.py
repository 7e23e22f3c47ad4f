"""FlashMLA's decode interface, over our kernels."""

from typing import Any

import torch

from ._flash.attending import widened
from ._paged.attention import paged_decode_attention
from ._paged.checks import LONGEST_ROW
from ._paged.latent import latent_views
from ._paged.mla import mla_attention, sparse_mla_attention
from ._runtime.arguments import require_tensor
from ._runtime.spec import FP8_DTYPES

Tensor = torch.Tensor
_SERVED_BYTES = {"V32": 656, "V32_NO_ROPE": 528}
# What FlashMLA takes a row of so many bytes for, when no format is named.
_UNNAMED = {656: "V32", 584: "V4", 528: "V41", 352: "V32_NVFP4", 288: "V41_FP4"}
_HINTS = {"use_legacy"}  # it chooses between FlashMLA's kernels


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
    *,
    out: Tensor | None = None,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    enable_batch_invariant: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """`[B, T, H, head_dim_v]` and its LSE, `[B, H, T]`, which is +inf for a query with no key.

    `k_cache` is `[pages, page_size, 1, row]`. With `is_fp8_kvcache` it is tiled, and `kv_format` is
    "V32" or, for rows of 528 bytes, "V32_NO_ROPE". An FP8 `q` goes with a flat FP8 cache and the two
    descales. With `indices`, `[B, T, topk]`, the attention is sparse. `attn_sink` scales the output
    but not the LSE.
    """
    require_tensor("q", q, 4)
    require_tensor("k_cache", k_cache, 4)
    for name in others.keys() - _HINTS:
        if isinstance(others[name], Tensor) or others[name]:
            raise ValueError(f"{name} is not supported by this adapter")
    if any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        raise ValueError("extra_k_cache and its indices, for DeepSeek V4, are not supported")
    if isinstance(is_fp8_kvcache, Tensor):  # some builds have the descales in this place
        raise TypeError("is_fp8_kvcache is a tensor; pass descale_q and descale_k by keyword")
    if k_cache.shape[2] != 1:
        raise ValueError(f"k_cache has shape {list(k_cache.shape)}; expected one head")
    rows, tokens, heads, channels = q.shape
    if head_dim_v != (latent := 512 if channels >= 512 else 256):
        raise ValueError(f"head_dim_v is {head_dim_v}; expected {latent}, the latent's size")
    _require_shapes(out, (rows, tokens, heads, latent), attn_sink)
    all_fp8 = q.dtype in FP8_DTYPES
    if all_fp8 and (indices is not None or k_cache.itemsize != 1):
        raise ValueError(f"q has dtype {q.dtype}; expected an FP8 k_cache and no indices with it")
    if not all_fp8 and (descale_q is not None or descale_k is not None):
        raise ValueError(f"got descale_q or descale_k with a {q.dtype} q; expected an FP8 one")
    cache = k_cache[:, :, 0]
    layout = _layout_of(cache.shape[2], kv_format, is_fp8_kvcache and not all_fp8)
    scale = channels**-0.5 if softmax_scale is None else softmax_scale
    options: dict[str, Any] = {"scale": scale, "return_lse": True}
    options["batch_invariant"] = enable_batch_invariant

    if indices is not None:
        require_tensor("indices", indices, 3)
        if causal or indices.shape[:2] != (rows, tokens):
            raise ValueError(
                f"indices has shape {list(indices.shape)} and causal is {causal}; "
                f"expected [{rows}, {tokens}, topk] and False"
            )
        counts = None if topk_length is None else topk_length.repeat_interleave(tokens)
        out = q.new_empty(rows, tokens, heads, latent) if out is None else out
        _, lse = sparse_mla_attention(
            q.flatten(0, 1), cache, indices.flatten(0, 1), layout=layout, slot_counts=counts,
            out=out.flatten(0, 1), **options,
        )  # fmt: skip
        result, lse = out, lse.view(rows, tokens, heads)
    elif block_table is None or cache_seqlens is None or topk_length is not None:
        raise ValueError("without indices, expected block_table, cache_seqlens and no topk_length")
    else:
        options.update(out=out, lookahead=0 if causal else LONGEST_ROW)
        if all_fp8:
            query, _, keys, values = latent_views(widened(q), cache, layout, None)
            options.update(_cache_scales(descale_q, descale_k))
            result, lse = paged_decode_attention(
                query, keys, values, block_table, cache_seqlens, **options
            )
        else:
            result, lse = mla_attention(
                q, cache, block_table, cache_seqlens, layout=layout, **options
            )
    lse = lse.nan_to_num(torch.nan, torch.inf, torch.inf)
    if attn_sink is not None:
        result *= (lse - attn_sink).sigmoid().nan_to_num(0)[..., None]
    return result, lse.transpose(1, 2).contiguous()


def _require_shapes(out: Tensor | None, shape: tuple[int, ...], sinks: Tensor | None) -> None:
    if out is not None:
        require_tensor("out", out, 4)
        if out.shape != shape or not out.is_contiguous():
            raise ValueError(
                f"out has shape {list(out.shape)} and strides {list(out.stride())}; "
                f"expected a contiguous {list(shape)}"
            )
    if sinks is not None:
        require_tensor("attn_sink", sinks, 1)
        if len(sinks) != shape[2]:
            raise ValueError(f"attn_sink has shape {list(sinks.shape)}; expected [{shape[2]}]")


def _layout_of(row_bytes: int, kv_format: str | None, quantised: bool) -> str:
    if not quantised:
        if kv_format is not None:
            raise ValueError(f"kv_format is {kv_format!r}; expected None, as the cache is flat")
        return "flat"
    name = _UNNAMED.get(row_bytes) if kv_format is None else kv_format
    if _SERVED_BYTES.get(name or "") != row_bytes:
        unnamed = f", which FlashMLA reads as {name}" if name and kv_format is None else ""
        raise ValueError(
            f"k_cache has rows of {row_bytes} bytes and kv_format is {kv_format!r}{unnamed}; "
            "expected V32's of 656 bytes, or kv_format='V32_NO_ROPE' with 528. "
            "The rows of DeepSeek V4 and V4.1 and those in FP4 are not served"
        )
    return "tiled"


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
