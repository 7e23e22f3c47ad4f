"""`rotary_pair`."""

import math
from typing import Any

import torch

from . import heuristics, reference
from ._runtime.arguments import require_tensor
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec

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
        key_out = key.new_empty(key.shape)
    query_out = query.new_empty(query.shape)
    _rotary_op(query, key, position, cos, sin, query_out, key_out, bool(interleaved))
    return query_out, key_out


def _prepare(
    card: Hardware | None,
    query: Spec,
    key: Spec | None,
    position: Spec,
    cos: Spec,
    sin: Spec,
    query_out: Spec,
    key_out: Spec | None,
    interleaved: bool,
) -> Runner:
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
        return do_nothing

    def run_reference(*tensors: Any) -> None:
        results = reference.rotary_pair(*tensors[:5], interleaved=interleaved)
        for out, result in zip(tensors[5:], results, strict=True):
            if out is not None:
                out.copy_(result)

    if card is None:
        return run_reference
    from ._runtime.launch import Launch
    from .kernels.rotary import rotary

    key_heads = key.shape[1] if key else 0
    block = max(power_of_two_above(dim), 2)
    head_block = max(BLOCK_ELEMENTS // block, 1)
    return Launch(
        rotary,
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
        INTERLEAVED=interleaved,
        **heuristics.launch_options(card, warps=4),
    )


_rotary_op = Operator(
    "bf16_fused_decode::rotary_pair",
    "Tensor query, Tensor? key, Tensor position, Tensor cos, Tensor sin, "
    "Tensor(a!) query_out, Tensor(b!)? key_out, bool interleaved",
    _prepare,
)
