"""The fused step's own op: rotary embedding and the cache write in one launch."""

import dataclasses

from .. import _heuristics
from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, Spec
from ..rotary import BLOCK_ELEMENTS

_ROTATE_AND_CACHE = Kernel(".._kernels.rotary", "rotate_and_cache", __package__)


@dataclasses.dataclass(slots=True)
class CacheWrite(Call[T]):
    """The tables, `query_out` and the caches are contiguous, and each `slot` lies inside the caches."""

    query: T
    key: T
    value: T
    cos: T
    sin: T
    slot: T  # one for all rows, or one for each
    query_out: Written[T]
    keys: Written[T]
    values: Written[T]


def _plan(card: Hardware | None, call: CacheWrite[Spec]) -> Plan:
    card = _heuristics.needed(card)
    query, key, value, cos = call.query, call.key, call.value, call.cos
    keys, values = call.keys, call.values
    rows, key_heads, _, dim = keys.shape
    query_heads, value_dim = call.query_out.shape[1], values.shape[3]
    query.require_rows(HALF_DTYPES, (rows, 1, query_heads * dim))
    key.require_rows((keys.dtype,), (rows, 1, key_heads * dim))
    value.require_rows((values.dtype,), (rows, 1, key_heads * value_dim))
    cos.require_rows((cos.dtype,), (rows, 1, "R"))
    block = power_of_two_above(max(dim, value_dim))
    head_block = max(BLOCK_ELEMENTS // block, 1)
    launch = Launch(
        _ROTATE_AND_CACHE,
        (rows, ceil_div(query_heads, head_block) + ceil_div(key_heads, head_block)),
        query_stride=query.stride(0),
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        table_stride=cos.stride(0),
        keys_stride=keys.strides[1],
        values_stride=values.strides[1],
        SLOT_STRIDE=call.slot.stride(0),
        QUERY_HEADS=query_heads,
        KEY_HEADS=key_heads,
        HEAD_BLOCK=head_block,
        DIM=dim,
        VALUE_DIM=value_dim,
        ROTATED=cos.shape[2],
        BLOCK=block,
        **_heuristics.launch_options(card, warps=4),
    )
    return Plan([launch])


cache_write_op = Operator("bf16_fused_decode::rotate_and_cache", CacheWrite, _plan)
