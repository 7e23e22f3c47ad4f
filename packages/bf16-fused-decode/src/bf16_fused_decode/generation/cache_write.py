"""The fused step's own op: rotary embedding and the cache write in one launch."""

from .. import heuristics
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.operator import Operator, Runner
from .._runtime.spec import HALF_DTYPES, Spec
from ..rotary import BLOCK_ELEMENTS


def _prepare(
    card: Hardware,
    query: Spec,
    key: Spec,
    value: Spec,
    cos: Spec,
    sin: Spec,
    slot: Spec,
    query_out: Spec,
    keys: Spec,
    values: Spec,
) -> Runner:
    from .._runtime.launch import Launch
    from ..kernels.rotary import rotate_and_cache

    rows, key_heads, _, dim = keys.shape
    query_heads, value_dim = query_out.shape[1], values.shape[3]
    query.require_rows(HALF_DTYPES, (rows, 1, query_heads * dim))
    key.require_rows((keys.dtype,), (rows, 1, key_heads * dim))
    value.require_rows((values.dtype,), (rows, 1, key_heads * value_dim))
    cos.require_rows((cos.dtype,), (rows, 1, "R"))
    block = power_of_two_above(max(dim, value_dim))
    head_block = max(BLOCK_ELEMENTS // block, 1)
    return Launch(
        rotate_and_cache,
        (rows, ceil_div(query_heads, head_block) + ceil_div(key_heads, head_block)),
        query_stride=query.stride(0),
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        table_stride=cos.stride(0),
        keys_stride=keys.strides[1],
        values_stride=values.strides[1],
        QUERY_HEADS=query_heads,
        KEY_HEADS=key_heads,
        HEAD_BLOCK=head_block,
        DIM=dim,
        VALUE_DIM=value_dim,
        ROTATED=cos.shape[2],
        BLOCK=block,
        **heuristics.launch_options(card, warps=4),
    )


# The tables, `query_out` and the caches are contiguous, and `slot` lies inside the caches.
cache_write_op = Operator(
    "bf16_fused_decode::rotate_and_cache",
    "Tensor query, Tensor key, Tensor value, Tensor cos, Tensor sin, Tensor slot, "
    "Tensor(a!) query_out, Tensor(b!) keys, Tensor(c!) values",
    _prepare,
)
