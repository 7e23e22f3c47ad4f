"""The load and the store of the rows of `v4_formats`. `F` is a `formats.CacheFormat`.

`rows` points at the starts of the rows' data, and `in_page` has their places in their pages.
"""

import triton
import triton.language as tl

from .. import v4_formats
from ..formats import CacheFormat
from .fp8 import decode_fp8, encode_fp8
from .nvfp4 import WIDENED_UNIT, load_nvfp4, store_nvfp4
from .rows import store_rows

_CHANNELS, _ROPE = tl.constexpr(v4_formats.V4_CHANNELS), tl.constexpr(v4_formats.V4_ROPE)
_SMALLEST_MAXIMUM = tl.constexpr(v4_formats.SMALLEST_MAXIMUM)


@triton.constexpr_function
def is_v4(F: CacheFormat) -> bool:
    return F.layout in v4_formats.V4_ROWS


@triton.constexpr_function
def v4_row(F: CacheFormat) -> v4_formats.V4Row:
    return v4_formats.V4_ROWS[F.layout]


@triton.jit
def scale_rows(rows, in_page: tl.tensor, F: tl.constexpr) -> tl.tensor:
    ROW: tl.constexpr = v4_row(F)
    if ROW.scales_apart:
        step = F.page_size * ROW.data_bytes - in_page.to(tl.int64) * (
            2 * ROW.data_bytes - ROW.row_bytes
        )
    else:
        step = ROW.data_bytes
    return rows + step


@triton.jit
def rope_rows(rows) -> tl.tensor:
    """Of a format that keeps its rope in bf16."""
    return (rows + (_CHANNELS - _ROPE)).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def decode_ue8m0(encoded: tl.tensor) -> tl.tensor:
    """It is fp32's exponent, except that the least is subnormal there, and the largest is NaN."""
    power = tl.maximum(encoded.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return power + power * 0.0


@triton.jit
def with_rope(values: tl.tensor, ropes: tl.tensor) -> tl.tensor:
    """Whole rows, whose last channels become `ropes`."""
    repeated = ropes[:, None, :].broadcast_to(ropes.shape[0], _CHANNELS // _ROPE, _ROPE)
    own = tl.arange(0, _CHANNELS)[None, :] < _CHANNELS - _ROPE
    return tl.where(own, values, repeated.reshape(values.shape).to(values.dtype))


@triton.jit
def store_v4(rows, in_page: tl.tensor, values: tl.tensor, live: tl.tensor, F: tl.constexpr) -> None:
    """Whole rows of fp32 `values`, into a column of rows."""
    ROW: tl.constexpr = v4_row(F)
    ELEMENT: tl.constexpr = F.element
    BLOCKS: tl.constexpr = _CHANNELS // ROW.block
    scales = scale_rows(rows, in_page, F)
    if ROW.fp4:
        store_nvfp4(rows, scales, values, live, F)
    else:
        blocks = values.reshape(values.shape[0], BLOCKS, ROW.block)
        # The maximum skips NaN, so that a NaN costs its own byte alone.
        wanted = tl.div_rn(tl.maximum(tl.max(tl.abs(blocks), 2), _SMALLEST_MAXIMUM), 448.0)
        exponents = (wanted.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        inverses = tl.div_rn(1.0, (exponents << 23).to(tl.float32, bitcast=True))
        scaled = (blocks * inverses[:, :, None]).reshape(values.shape)
        store_rows(rows, encode_fp8(scaled, ELEMENT), live, ROW.quantised)
        used = tl.arange(0, BLOCKS)[None, :] < ROW.quantised // ROW.block
        store_rows(scales, tl.where(used, exponents, 0).to(tl.uint8), live, BLOCKS)
        if ROW.quantised < _CHANNELS:
            channels = tl.arange(0, _CHANNELS)[None, :] - ROW.quantised
            tl.store(rope_rows(rows) + channels, values.to(tl.bfloat16), live & (channels >= 0))


@triton.jit
def load_v4(rows, scales, live: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """A column of whole rows in fp32, exactly, with zeros for dead ones. `scales` is `scale_rows`."""
    ROW: tl.constexpr = v4_row(F)
    ELEMENT: tl.constexpr = F.element
    if ROW.fp4:
        a, b, c, d = load_nvfp4(rows, scales, live, _CHANNELS, F)
        values = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
        values = values.to(tl.float32) * WIDENED_UNIT
    else:
        channels = tl.arange(0, _CHANNELS)[None, :]
        encoded = tl.load(rows + channels, live & (channels < ROW.quantised), other=0)
        exponents = tl.load(scales + tl.arange(0, _CHANNELS // ROW.block)[None, :], live, other=0)
        blocks = decode_fp8(encoded, ELEMENT).to(tl.float32)
        blocks = blocks.reshape(encoded.shape[0], _CHANNELS // ROW.block, ROW.block)
        values = (blocks * decode_ue8m0(exponents)[:, :, None]).reshape(encoded.shape)
        if ROW.quantised < _CHANNELS:
            ropes = tl.load(rope_rows(rows) + tl.arange(0, _ROPE)[None, :], live, other=0)
            values = with_rope(values, ropes)
    return values
