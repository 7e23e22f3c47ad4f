"""NVFP4 in vLLM's pages. Each holds its keys, their block scales, its values and theirs, by head.

vLLM is told of a single head, so that a page is one run of bytes in whichever order it chooses.
"""

import dataclasses
from typing import Any

import torch

from ..._runtime.formats import NVFP4_BLOCK


def _parts(key_size: int, value_size: int) -> list[int]:
    """Their bytes for one token and head."""
    return [key_size // 2, key_size // NVFP4_BLOCK, value_size // 2, value_size // NVFP4_BLOCK]


def token_bytes(heads: int, key_size: int, value_size: int) -> int:
    return heads * sum(_parts(key_size, value_size))


def with_own_pages(spec: Any) -> Any:
    """vLLM's description of a layer's cache, with this layout if the cache is NVFP4."""
    if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_nvfp4:
        return spec
    size = token_bytes(spec.num_kv_heads, spec.head_size, spec.head_size_v)
    return dataclasses.replace(spec, num_head_slots=1, state_content_bytes=size)


def views_of(pool: torch.Tensor, heads: int, key_size: int, value_size: int) -> dict[str, Any]:
    """From `[pages, 1, page_size, token_bytes]`, as the ops' arguments."""
    pages, _, page_size, _ = pool.shape
    runs = pool.view(pages, -1).split(
        [heads * page_size * n for n in _parts(key_size, value_size)], 1
    )
    keys, key_scales, values, value_scales = (
        run.view(pages, heads, page_size, -1).transpose(1, 2) for run in runs
    )
    scales = key_scales.view(torch.float8_e4m3fn), value_scales.view(torch.float8_e4m3fn)
    return {"key_cache": keys, "value_cache": values, "block_scales": scales}
