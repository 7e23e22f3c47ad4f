"""FlashMLA's decode interface, over our kernels."""

import torch

from ._checks import LONGEST_ROW
from ._runtime.arguments import require_tensor
from ._runtime.formats import TILED_ROWS
from .mla import mla_attention, sparse_mla_attention

Tensor = torch.Tensor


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
) -> tuple[Tensor, Tensor]:
    """`[B, T, H, head_dim_v]` and its LSE, `[B, H, T]`, which is +inf for a query with no key.

    `k_cache` is `[pages, page_size, 1, row]`, and tiled if `is_fp8_kvcache`. With `indices`,
    `[B, T, topk]`, the attention is sparse, and `attn_sink` scales the output but not the LSE.
    """
    require_tensor("q", q, 4)
    require_tensor("k_cache", k_cache, 4)
    if any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        raise ValueError("extra_k_cache and its indices, for DeepSeek V4, are not supported")
    if k_cache.shape[2] != 1 or (is_fp8_kvcache and k_cache.shape[3] not in TILED_ROWS):
        raise ValueError(
            f"k_cache has shape {list(k_cache.shape)}; "
            "expected one head and, with is_fp8_kvcache, rows of 656 or 528 bytes"
        )
    rows, tokens, heads, channels = q.shape
    if head_dim_v != (latent := 512 if channels >= 512 else 256):
        raise ValueError(f"head_dim_v is {head_dim_v}; expected {latent}, the latent's size")
    cache, layout = k_cache[:, :, 0], "tiled" if is_fp8_kvcache else "flat"
    scale = channels**-0.5 if softmax_scale is None else softmax_scale

    if indices is not None:
        require_tensor("indices", indices, 3)
        if causal or indices.shape[:2] != (rows, tokens):
            raise ValueError(
                f"indices has shape {list(indices.shape)} and causal is {causal}; "
                f"expected [{rows}, {tokens}, topk] and False"
            )
        counts = None if topk_length is None else topk_length.repeat_interleave(tokens)
        out, lse = sparse_mla_attention(
            q.flatten(0, 1), cache, indices.flatten(0, 1), scale=scale, layout=layout,
            return_lse=True, slot_counts=counts,
        )  # fmt: skip
        out, lse = out.view(rows, tokens, heads, latent), lse.view(rows, tokens, heads)
    elif block_table is None or cache_seqlens is None or topk_length is not None:
        raise ValueError("without indices, expected block_table, cache_seqlens and no topk_length")
    else:
        out, lse = mla_attention(
            q, cache, block_table, cache_seqlens, scale=scale, layout=layout, return_lse=True,
            lookahead=0 if causal else LONGEST_ROW,
        )  # fmt: skip
    lse = lse.nan_to_num(torch.nan, torch.inf, torch.inf)
    if attn_sink is not None:
        out *= (lse - attn_sink).sigmoid().nan_to_num(0)[..., None]
    return out, lse.transpose(1, 2).contiguous()
