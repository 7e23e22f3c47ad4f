"""Write new keys and values into their slots."""

import triton
import triton.language as tl

from .._runtime.dependent_launch import let_next_start, wait_for_previous
from .._runtime.fp8 import encode_fp8, load_scale


@triton.jit
def _load(new, place: tl.tuple, live: tl.tensor, strides: tl.tuple, C: tl.constexpr) -> tl.tensor:
    row, token, head = place
    channels = tl.arange(0, C.block)[None, :]
    offsets = row * strides[0] + token * strides[1] + head * strides[2]
    return tl.load(new + offsets + channels, live & (channels < C.dim))


@triton.jit
def _store(
    cache,
    values: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    kept: tl.tensor,
    scales,
    scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    if C.scaled:
        divisor = load_scale(scales, head * C.scale_stride, scale)
        values = tl.div_rn(values.to(tl.float32), divisor)
    if cache.dtype.element_ty == tl.uint8:
        values = encode_fp8(values.to(tl.float32), C.e5m2, C.native_fp8)
    channels = tl.arange(0, C.block)[None, :]
    offsets = slots // C.page_size * C.page_stride + slots % C.page_size * C.token_stride
    tl.store(cache + offsets + head * C.head_stride + channels, values, kept & (channels < C.dim))


@triton.jit(
    do_not_specialize=["count", "tokens", "capacity", "slots_row_stride"],
    do_not_specialize_on_alignment=["slots"],
)
def append(
    key,
    value,
    key_cache,
    value_cache,
    slots,
    k_scales,
    v_scales,
    k_scale: float,
    v_scale: float,
    count: int,
    tokens: int,
    capacity: int,
    slots_row_stride: int,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each program moves `BLOCK` of the `count` (row, token, head) triples."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    live, head = index < count, index % HEADS
    flat_token = (index // HEADS).to(tl.int32)
    row, token = (flat_token // tokens).to(tl.int64), (flat_token % tokens).to(tl.int64)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    slot = tl.load(slots + row * slots_row_stride + token, live, other=-1).to(tl.int64)
    keys = _load(key, (row, token, head), live, key_strides, KEYS)
    values = _load(value, (row, token, head), live, value_strides, VALUES)
    kept = (slot >= 0) & (slot < capacity)
    _store(key_cache, keys, slot, head, kept, k_scales, k_scale, KEYS)
    _store(value_cache, values, slot, head, kept, v_scales, v_scale, VALUES)
