"""Rotary position embedding with eager's rounding points."""

import triton
import triton.language as tl

from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .exact import rounded


@triton.jit
def rotate(
    heads,
    live: tl.tensor,
    cos,
    sin,
    known: tl.tensor,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """The rotated rows at the column of pointers `heads`, or NaN if the position is not `known`."""
    PRODUCT: tl.constexpr = cos.dtype.element_ty  # fp32 tables keep fp32 products
    HALF: tl.constexpr = ROTATED // 2
    channels = tl.arange(0, BLOCK)[None, :]
    turning = channels < ROTATED
    values = tl.load(heads + channels, live & (channels < DIM)).to(tl.float32)
    if INTERLEAVED:
        even, odd = values.reshape(values.shape[0], BLOCK // 2, 2).split()
        partners = tl.join(odd, even).reshape(values.shape)
        leads = channels % 2 == 0
    else:
        leads = channels < HALF
        later = tl.load(heads + HALF + channels, live & leads)
        earlier = tl.load(heads - HALF + channels, live & (channels >= HALF) & turning)
        partners = tl.where(leads, later, earlier).to(tl.float32)
    partners *= tl.where(leads, -1.0, 1.0)  # Triton's negation is 0 - x, which loses -0
    cosines = tl.load(cos + channels, turning & known).to(tl.float32)
    sines = tl.load(sin + channels, turning & known).to(tl.float32)
    turned = rounded(values * cosines, PRODUCT) + rounded(partners * sines, PRODUCT)
    return tl.where(known, tl.where(turning, turned, values), float("nan"))


@triton.jit(
    do_not_specialize=["tokens", "positions", "position_row_stride", "position_token_stride"],
    do_not_specialize_on_alignment=["position"],
)
def rotary(
    query,
    key,
    position,
    cos,
    sin,
    query_out,
    key_out,
    tokens: int,
    positions: int,
    position_row_stride: tl.tensor,
    position_token_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program turns a block of query heads and a block of key heads, for one token."""
    row, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]).to(tl.int64)
    channels = tl.arange(0, BLOCK)[None, :]
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    index = tl.load(position + row * position_row_stride + token * position_token_stride).to(
        tl.int64
    )
    known = (index >= 0) & (index < positions)
    cos, sin = cos + index * cos_stride, sin + index * sin_stride

    sources = (query, key)
    outputs = (query_out, key_out)
    all_strides = (query_strides, key_strides)
    for part in tl.static_range(1 if key is None else 2):
        count = KEY_HEADS if part else QUERY_HEADS
        strides = all_strides[part]
        source = sources[part] + row * strides[0] + heads * strides[1] + token * strides[2]
        turned = rotate(source, heads < count, cos, sin, known, DIM, ROTATED, BLOCK, INTERLEAVED)
        target = outputs[part] + ((row * count + heads) * tokens + token) * DIM
        tl.store(target + channels, turned, (heads < count) & (channels < DIM))


@triton.jit
def rotate_and_cache(
    query,
    key,
    value,
    cos,
    sin,
    slot,
    query_out,
    keys,
    values,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    table_stride: tl.tensor,
    keys_stride: tl.tensor,
    values_stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For one token a row: turn the query, and put the turned key and the value in their slot.

    The grid's second axis holds the query's blocks of heads, then the key's.
    """
    QUERY_BLOCKS: tl.constexpr = (QUERY_HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.arange(0, BLOCK)[None, :]
    cos, sin = cos + row * table_stride, sin + row * table_stride
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    if block < QUERY_BLOCKS:
        heads = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        live = heads < QUERY_HEADS
        source = query + row * query_stride + heads * DIM
        turned = rotate(source, live, cos, sin, row >= 0, DIM, ROTATED, BLOCK, False)
        target = query_out + (row * QUERY_HEADS + heads) * DIM
        tl.store(target + channels, turned, live & (channels < DIM))
    else:
        heads = (block - QUERY_BLOCKS) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        if SLOT_STRIDE:
            slot += row * SLOT_STRIDE
        live, position, cached = heads < KEY_HEADS, tl.load(slot), row * KEY_HEADS + heads
        has_value = live & (channels < VALUE_DIM)
        new = tl.load(value + row * value_stride + heads * VALUE_DIM + channels, has_value)
        source = key + row * key_stride + heads * DIM
        turned = rotate(source, live, cos, sin, row >= 0, DIM, ROTATED, BLOCK, False)
        target = keys + cached * keys_stride + position * DIM
        tl.store(target + channels, turned, live & (channels < DIM))
        tl.store(values + cached * values_stride + position * VALUE_DIM + channels, new, has_value)
