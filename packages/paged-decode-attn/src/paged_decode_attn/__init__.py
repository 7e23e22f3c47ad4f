"""Attention over a paged KV cache, with no plan step."""

from . import _symlinks, flash3, flash_mla, hf, reference  # noqa: F401
from ._paged.append import append_kv
from ._paged.attention import paged_decode_attention
from ._paged.merge import merge_states
from ._paged.mla import mla_attention, sparse_mla_attention
from .fish import fish_decode_kvcache_attn_triton, is_available, load_error
from .flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

__version__ = "0.1.0"
__all__ = [
    "append_kv",
    "fish_decode_kvcache_attn_triton",
    "flash3",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flash_mla",
    "hf",
    "is_available",
    "load_error",
    "merge_states",
    "mla_attention",
    "paged_decode_attention",
    "reference",
    "sparse_mla_attention",
]
