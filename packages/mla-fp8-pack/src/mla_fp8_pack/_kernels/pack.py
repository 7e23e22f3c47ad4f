"""Concatenate each head's nope and rope parts, and quantise them and the values."""

import triton
import triton.language as tl

from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .._runtime.device.fp8 import encode_fp8, load_scale
from .._runtime.device.rows import load_rows, store_rows


@triton.jit
def quantize(values: tl.tensor, scale_inv: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """`round_nearest_even(clamp(fp32(values) * scale_inv))`. FP8 values pass through."""
    ELEMENT: tl.constexpr = H.element
    if values.dtype != tl.uint8:
        values = encode_fp8(values.to(tl.float32) * scale_inv, ELEMENT)
    return values


@triton.jit
def _starts(tensor, strides: tl.tuple, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tensor + (tokens * strides[0] + heads * strides[1])


@triton.jit(do_not_specialize=["pairs"])
def pack(
    nope,
    rope,
    value,
    k_out,
    v_out,
    k_scale_inv,
    v_scale_inv,
    k_factor: float,
    v_factor: float,
    pairs: int,
    nope_strides: tl.tuple,
    rope_strides: tl.tuple,
    value_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes `BLOCK` (token, head) pairs, and issues all its loads before any store."""
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.uint32)
    live = index < pairs.to(tl.uint32)
    tokens, heads = (index // H.heads).to(tl.int64), (index % H.heads).to(tl.int64)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    if H.nope:
        nope_rows = load_rows(
            _starts(nope, nope_strides, tokens, heads), live, H.nope, H.nope_block
        )
    if H.value_dim:
        value_rows = load_rows(
            _starts(value, value_strides, tokens, heads), live, H.value_dim, H.value_block
        )
    if H.rope:
        rope_rows = load_rows(
            _starts(rope, rope_strides, tokens, heads), live, H.rope, H.rope_block
        )
    k_factors = load_scale(k_scale_inv, heads, H.k_scale_stride, k_factor)
    v_factors = load_scale(v_scale_inv, heads, H.v_scale_stride, v_factor)

    keys = _starts(k_out, k_strides, tokens, heads)
    if H.nope:
        store_rows(keys, quantize(nope_rows, k_factors, H), live, H.nope)
    if H.rope:
        store_rows(keys + H.nope, quantize(rope_rows, k_factors, H), live, H.rope)
    if H.value_dim:
        values = _starts(v_out, v_strides, tokens, heads)
        store_rows(values, quantize(value_rows, v_factors, H), live, H.value_dim)
