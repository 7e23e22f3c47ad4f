"""The entry points of vllm-omni's Fish Speech decode kernel, over ours."""

import functools
import importlib

import torch

from ._paged.attention import paged_decode_attention

Tensor = torch.Tensor


@functools.cache
def load_error() -> Exception | None:
    """Why the Triton kernels cannot be imported, or None if they can."""
    try:
        importlib.import_module("._paged.plain.kernels.split", __package__)
    except Exception as error:
        return error
    return None


def is_available() -> bool:
    """Whether the Triton kernels can be imported. CPU tensors work in any case."""
    return load_error() is None


def fish_decode_kvcache_attn_triton(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    *,
    scale: float,
    max_seq_len: int | None = None,
    small_path_max_seq_len: int | None = None,
    long_split_tokens: int | None = None,
    partial_m: Tensor | None = None,
    partial_l: Tensor | None = None,
    partial_acc: Tensor | None = None,
) -> Tensor:
    """`paged_decode_attention` into `out`. The hints and the scratch after `scale` are ignored."""
    return paged_decode_attention(
        query, key_cache, value_cache, block_table, seq_lens, scale=scale, out=out
    )
