"""The arguments of attention, and the checks that need no data."""

import dataclasses

import torch

from .._checks import require_caches, require_head_sizes
from .._runtime.arguments import require_scale
from .._runtime.call import Call, T, Written
from .._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec

_BIAS_DTYPES = (torch.float32, *HALF_DTYPES)


@dataclasses.dataclass(slots=True)
class Attention(Call[T]):
    query: T
    key_cache: T
    value_cache: T
    block_table: T
    seq_lens: T
    out: Written[T]
    scale: float
    cu_seqlens_q: T | None = None
    page_indptr: T | None = None
    sinks: T | None = None
    alibi_slopes: T | None = None
    lse: Written[T] | None = None
    k_scale: T | None = None
    v_scale: T | None = None
    k_factor: float = 1.0
    v_factor: float = 1.0
    softcap: float = 0.0
    capped: bool = False
    window: int = 0  # for none
    lookahead: int = 0
    new_tokens_cached: bool = True
    batch_invariant: bool = False
    validate: bool = False


def tokens_of(call: Attention[Spec] | Attention[torch.Tensor]) -> int:
    """The new tokens of each row, or of the whole batch if it is ragged."""
    shape = call.query.shape
    return shape[-3] if call.cu_seqlens_q is not None or len(shape) == 4 else 1


def check(call: Attention[Spec]) -> None:
    query, ragged = call.query, call.cu_seqlens_q is not None
    query.require_dtype(*HALF_DTYPES)
    require_caches(call.key_cache, call.value_cache, query.dtype)
    require_head_sizes(call.key_cache, call.value_cache)
    _, _, kv_heads, head_dim = call.key_cache.shape
    if ragged:
        query.require_rows(HALF_DTYPES, ("tokens", "Hq", head_dim))
    else:
        query.require_rows(HALF_DTYPES, ("B", "Hq", head_dim), ("B", "T", "Hq", head_dim))
    heads = query.shape[-2]
    if heads % kv_heads:
        raise ValueError(f"query has {heads} heads; expected a multiple of key_cache's {kv_heads}")
    call.seq_lens.require_rows(INDEX_DTYPES, ("B" if ragged else query.shape[0],))
    rows = call.seq_lens.shape[0]
    call.block_table.require_rows(INDEX_DTYPES, ("ids",) if call.page_indptr else (rows, "width"))
    for bounds in (call.cu_seqlens_q, call.page_indptr):
        if bounds:
            bounds.require_rows(INDEX_DTYPES, (rows + 1,))
    if call.sinks:
        call.sinks.require_rows(_BIAS_DTYPES, (heads,))
    if call.alibi_slopes:
        call.alibi_slopes.require_rows(_BIAS_DTYPES, (heads,), (rows, heads))
    require_scale(call.k_scale, kv_heads)
    require_scale(call.v_scale, kv_heads)
    call.out.require_rows((query.dtype,), (*query.shape[:-1], call.value_cache.shape[3]))
