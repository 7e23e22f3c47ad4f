"""Attention over a paged KV cache, with no plan step."""

from . import _symlinks, flash3, flash_mla, hf, reference  # noqa: F401
from .append import append_kv
from .attention import paged_decode_attention
from .fish import fish_decode_kvcache_attn_triton, is_available, load_error
from .flash import flash_attn_varlen_func, flash_attn_with_kvcache
from .merge import merge_states
from .mla import mla_attention, sparse_mla_attention

__version__ = "0.1.0"
__all__ = [
    "append_kv",
    "fish_decode_kvcache_attn_triton",
    "flash3",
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
