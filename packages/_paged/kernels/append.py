"""Write new keys and values into their slots."""

import triton
import triton.language as tl

from ..._runtime.device import formats
from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ..._runtime.device.fp8 import load_scale
from ..._runtime.device.nvfp4 import store_nvfp4
from ..._runtime.device.rows import load_rows


@triton.jit
def _starts(new, place: tl.tuple, strides: tl.tuple) -> tl.tensor:
    row, token, head = place
    return new + (row * strides[0] + token * strides[1] + head * strides[2])


@triton.jit
def _rows(cache, slot: tl.tensor, head: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return cache + formats.slot_offsets(slot, F) + head * F.head_stride


@triton.jit
def _store(
    cache,
    block_scales,
    values: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    kept: tl.tensor,
    scale,
    factor: tl.tensor,
    SCALED: tl.constexpr,
    F: tl.constexpr,
) -> None:
    divisor = load_scale(scale, head, F.scale_stride, factor) if SCALED else None
    rows = _rows(cache, slot, head, F)
    if F.layout == "nvfp4":
        SCALES: tl.constexpr = F.block_scales
        values = tl.div_rn(values.to(tl.float32), divisor) if SCALED else values.to(tl.float32)
        store_nvfp4(rows, _rows(block_scales, slot, head, SCALES), values, kept, F)
    else:
        formats.store(rows, values, kept, divisor, 0, F.channels, F)


@triton.jit(
    do_not_specialize=["count", "tokens", "capacity", "slots_row_stride"],
    do_not_specialize_on_alignment=["slots"],
)
def append(
    key,
    value,
    key_cache,
    value_cache,
    key_scales,
    value_scales,
    slots,
    k_scale,
    v_scale,
    k_factor: float,
    v_factor: float,
    count: int,
    tokens: int,
    capacity: tl.tensor,
    slots_row_stride: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SCALED: tl.constexpr,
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
    place = (row, token, head)
    keys = load_rows(_starts(key, place, key_strides), live, KEYS.channels, KEY_BLOCK)
    values = load_rows(_starts(value, place, value_strides), live, VALUES.channels, VALUE_BLOCK)
    kept = (slot >= 0) & (slot < capacity)
    _store(key_cache, key_scales, keys, slot, head, kept, k_scale, k_factor, SCALED, KEYS)
    _store(value_cache, value_scales, values, slot, head, kept, v_scale, v_factor, SCALED, VALUES)
