"""`rotary_pair`."""

import dataclasses
import math

import torch

from .._runtime.arguments import require_tensor
from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec
from . import heuristics, reference

Tensor = torch.Tensor
BLOCK_ELEMENTS = 1024  # four warps, with 16 bytes for each thread


def rotary_pair(
    query: Tensor,
    key: Tensor | None,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Turn the first R channels into `r(r(x * cos) + r(rotate_half(x) * sin))`.

    Args:
        query: `[B, Hq, T, D]`.
        key: `[B, Hkv, T, D]`, or None.
        position: One element, `[B]` or `[B, T]`, broadcast over what it lacks. A token whose
            position is outside the tables becomes NaN.
        cos: `[positions, R]`, one column a channel. With fp32 tables only the sum is rounded.
        sin: The same.
        interleaved: Pair each even channel with the next, in place of pairing the two halves.
    """
    require_tensor("query", query, 4)
    key_out = None
    if key is not None:
        require_tensor("key", key, 4)
        key_out = key.new_empty(size=key.shape)
    query_out = query.new_empty(size=query.shape)
    _rotary.run(
        _Rotary(
            query=query, key=key, position=position, cos=cos, sin=sin,
            query_out=query_out, key_out=key_out, interleaved=bool(interleaved),
        )
    )  # fmt: skip
    return query_out, key_out


@dataclasses.dataclass(slots=True)
class _Rotary(Call[T]):
    query: T
    key: T | None
    position: T
    cos: T
    sin: T
    query_out: Written[T]
    key_out: Written[T] | None
    interleaved: bool


def _plan(card: Hardware | None, call: _Rotary[Spec]) -> Plan:
    query, key, position, cos, sin = call.query, call.key, call.position, call.cos, call.sin
    rows, query_heads, tokens, dim = query.shape
    query.require_rows(HALF_DTYPES, query.shape)
    if key:
        key.require_rows((query.dtype,), (rows, "Hkv", tokens, dim))
    position.require_dtype(*INDEX_DTYPES)
    one_position = math.prod(position.shape) == 1
    if not one_position:
        position.require_shape((rows,), (rows, tokens), (rows, 1), (1, tokens))
    cos.require_rows((query.dtype, torch.float32), ("positions", "R"))
    sin.require_rows((cos.dtype,), cos.shape)
    rotated = cos.shape[1]
    if rotated % 2 or rotated > dim:
        raise ValueError(f"cos has {rotated} columns; expected an even number up to {dim}")
    if query.empty and (key is None or key.empty):
        return Plan()
    if card is None:
        return Plan([_run_reference])

    key_heads = key.shape[1] if key else 0
    block = max(power_of_two_above(dim), 2)
    head_block = max(BLOCK_ELEMENTS // block, 1)
    launch = Launch(
        _ROTARY,
        (rows * tokens, ceil_div(max(query_heads, key_heads), head_block)),
        tokens=tokens,
        positions=cos.shape[0],
        position_row_stride=0 if one_position else position.stride(0),
        position_token_stride=position.stride(1) if len(position.shape) == 2 else 0,
        cos_stride=cos.stride(0),
        sin_stride=sin.stride(0),
        query_strides=tuple(map(query.stride, range(3))),
        key_strides=tuple(map((key or query).stride, range(3))),
        QUERY_HEADS=query_heads,
        KEY_HEADS=key_heads,
        HEAD_BLOCK=head_block,
        DIM=dim,
        ROTATED=rotated,
        BLOCK=block,
        INTERLEAVED=call.interleaved,
        **heuristics.launch_options(card, warps=4),
    )
    return Plan([launch])


def _run_reference(call: _Rotary[Tensor]) -> None:
    query, key = reference.rotary_pair(
        call.query, call.key, call.position, call.cos, call.sin, interleaved=call.interleaved
    )
    call.query_out.copy_(query)
    if call.key_out is not None and key is not None:
        call.key_out.copy_(key)


_ROTARY = Kernel(".kernels.rotary", "rotary", __package__)
_rotary = Operator("rotary_pair", _Rotary, _plan)
