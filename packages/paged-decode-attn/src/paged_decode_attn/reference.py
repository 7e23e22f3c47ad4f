"""The ops in plain PyTorch, with the same signatures."""

from ._paged.reference import (
    append_kv,
    merge_states,
    mla_attention,
    paged_decode_attention,
    sparse_mla_attention,
)

__all__ = [
    "append_kv",
    "merge_states",
    "mla_attention",
    "paged_decode_attention",
    "sparse_mla_attention",
]
