"""The fused step's own op: the heads' norms, rotary embedding and the cache write in one launch."""

import dataclasses
from typing import NamedTuple

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, Spec
from . import heuristics
from .orders.aten import mean_factor, mean_order
from .rotary import BLOCK_ELEMENTS

_ROTATE_AND_CACHE = Kernel(".kernels.rotary", "rotate_and_cache", __package__)


@dataclasses.dataclass(slots=True)
class CacheWrite(Call[T]):
    """`query_out` is contiguous. The caches are `pages.Pages`, and hold each token's slot."""

    query: T  # [B, T, Hq * D]
    key: T
    value: T
    cos: T  # [B or 1, T, R]
    sin: T
    slots: T  # [B * T]
    query_out: Written[T]
    keys: Written[T]
    values: Written[T]
    address: T
    query_gains: T | None = None
    key_gains: T | None = None
    query_eps: float = 0.0
    key_eps: float = 0.0
    norm_style: str | None = None
    eager_rows: int = 0  # the tokens whose order the norms take; 0 for that of a head alone


class _Variant(NamedTuple):
    query_heads: int
    key_heads: int
    head_block: int
    dim: int
    value_dim: int
    rotated: int
    block: int
    norm_style: str | None


def _token_stride(part: Spec) -> int:
    tokens = part.shape[1]
    if tokens > 1 and part.shape[0] > 1 and part.strides[0] != tokens * part.strides[1]:
        raise ValueError(f"{part.name} has gaps between its rows; expected evenly spaced tokens")
    return part.stride(1) if tokens > 1 else part.stride(0)


def _plan(card: Hardware | None, call: CacheWrite[Spec]) -> Plan:
    card = heuristics.needed(card)
    query, key, value, cos = call.query, call.key, call.value, call.cos
    keys, values = call.keys, call.values
    (_, key_heads, _, dim), (rows, tokens, _) = keys.shape, query.shape
    query_heads, value_dim = query.shape[2] // dim, values.shape[3]
    query.require_rows(HALF_DTYPES, (rows, tokens, query_heads * dim))
    key.require_rows((keys.dtype,), (rows, tokens, key_heads * dim))
    value.require_rows((values.dtype,), (rows, tokens, key_heads * value_dim))
    cos.require_rows((cos.dtype,), (rows, tokens, "R"), (1, tokens, "R"))
    for gains in filter(None, (call.query_gains, call.key_gains)):
        gains.require_rows((query.dtype,), (dim,))
    block = power_of_two_above(max(dim, value_dim))
    head_block = max(BLOCK_ELEMENTS // block, 1)
    queries, new_keys = (call.eager_rows * heads or 1 for heads in (query_heads, key_heads))
    launch = Launch(
        _ROTATE_AND_CACHE,
        (rows * tokens, ceil_div(query_heads, head_block) + ceil_div(key_heads, head_block)),
        query_factor=mean_factor(queries, dim),
        key_factor=mean_factor(new_keys, dim),
        tokens=tokens,
        query_stride=_token_stride(query),
        key_stride=_token_stride(key),
        value_stride=_token_stride(value),
        table_strides=(cos.stride(0), cos.stride(1)),
        key_strides=keys.strides[:3],
        value_strides=values.strides[:3],
        QUERY_ORDER=mean_order(queries, dim),
        KEY_ORDER=mean_order(new_keys, dim),
        V=_Variant(
            query_heads, key_heads, head_block, dim, value_dim, cos.shape[2], block, call.norm_style
        ),
        **heuristics.launch_options(card, warps=4),
    )
    return Plan([launch])


cache_write_op = Operator("rotate_and_cache", CacheWrite, _plan)
