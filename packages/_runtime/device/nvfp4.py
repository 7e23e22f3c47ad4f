"""Device code for NVFP4: e2m1 values, two in a byte, with an e4m3 scale for each block of 16.

`F` is a `formats.CacheFormat`.
"""

import triton
import triton.language as tl

from .. import formats
from .formats import load_words
from .fp8 import decode_e4m3_at, decode_fp8, encode_fp8
from .rows import store_rows

_BLOCK = tl.constexpr(formats.NVFP4_BLOCK)
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_BLOCK_SCALE)
_MIDPOINTS = tl.constexpr(formats.E2M1_MIDPOINTS)
WIDENED_UNIT = tl.constexpr(2.0**14)  # fp16's exponent bias is so much above e2m1's


@triton.constexpr_function
def _widening(nibble: int) -> str:
    """For two words at once. Nibbles 0 and 2 share their mask, and so do 1 and 3.

    A shift puts the magnitude where fp16's exponent meets its mantissa, and adding 0x7000 carries
    the sign up. The integer unit is the busiest, so three of the shifts are written as products
    that the assembler cannot turn back: with a factor's bit that overflows, or with two negations.
    """
    factor, carry = 512 >> 4 * nibble, 0x70007000
    if nibble == 3:
        moved = f"and.b32 t, $1, 0xF0F0F0F0; shr.u32 t, t, 3; add.u32 t, t, {carry};"
    elif nibble == 1:
        moved = f"and.b32 t, $1, 0xF0F0F0F0; mad.lo.u32 t, t, {factor + 2**28}, {carry};"
    else:
        negated, addend = -factor % 2**32, (carry + 0x0F0F0F0F * factor) % 2**32
        moved = f"not.b32 t, $1; and.b32 t, t, 0x0F0F0F0F; mad.lo.u32 t, t, {negated}, {addend};"
    return f"{{ .reg .b32 t; {moved} and.b32 t, t, 0x8E008E00; mul.rn.f16x2 $0, t, $2; }}"


@triton.jit
def widen_nvfp4(words: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """The four channels of each uint16 word, as four fp16 tensors. `scales` has fp16 for each word.

    They are value x scale / `WIDENED_UNIT`, exactly: the least of them is fp16's least.
    """
    parts = ()
    for nibble in tl.static_range(4):
        parts += (
            tl.inline_asm_elementwise(
                _widening(nibble), "=r,r,r", [words, scales], tl.float16, is_pure=True, pack=2
            ),
        )
    return parts


@triton.jit
def _repeated(tile: tl.tensor, TIMES: tl.constexpr, ROW_AXIS: tl.constexpr) -> tl.tensor:
    """With each element of a row so many times in turn."""
    HEIGHT: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    if ROW_AXIS == 0:
        tile = tile[:, :, None].broadcast_to(HEIGHT, WIDTH, TIMES).reshape(HEIGHT, WIDTH * TIMES)
    else:
        tile = tile[:, None, :].broadcast_to(HEIGHT, TIMES, WIDTH).reshape(HEIGHT * TIMES, WIDTH)
    return tile


@triton.jit
def _as_if_loaded(numbers: tl.tensor) -> tl.tensor:
    """Triton computes a dot's operand in the dot's registers only if it comes from loads alone."""
    nowhere = numbers.to(tl.int64).to(tl.pointer_type(numbers.dtype))
    return tl.load(nowhere, tl.program_id(0) < 0, other=numbers)


@triton.jit
def _load_scales(
    rows, live: tl.tensor, COUNT: tl.constexpr, F: tl.constexpr, ROW_AXIS: tl.constexpr
) -> tl.tensor:
    """By the word if they can. Any load of bytes makes Triton pick a slower layout for the dot."""
    ELEMENT: tl.constexpr = F.element
    END: tl.constexpr = F.channels // _BLOCK
    if F.scales_in_words:
        starts = rows.to(tl.pointer_type(tl.uint32))
        words = _repeated(load_words(starts, live, 0, COUNT // 4, END // 4, ROW_AXIS), 4, ROW_AXIS)
        places = tl.expand_dims(_as_if_loaded(tl.arange(0, COUNT) % 4), ROW_AXIS)
        scales = decode_e4m3_at(words, places, ELEMENT)
    else:
        scales = decode_fp8(load_words(rows, live, 0, COUNT, END, ROW_AXIS), ELEMENT)
    return scales


@triton.jit
def load_nvfp4(
    rows,
    scale_rows,
    live: tl.tensor,
    BLOCK: tl.constexpr,
    F: tl.constexpr,
    ROW_AXIS: tl.constexpr = 0,
    ALL_READABLE: tl.constexpr = False,
) -> tl.tuple:
    """`widen_nvfp4` of the first `BLOCK` channels, with zeros for dead rows and past a row's end.

    If dead rows may be read too, only their scales are masked, as every nibble is finite.
    """
    starts = rows.to(tl.pointer_type(tl.uint16))
    readable = tl.full(live.shape, True, tl.int1) if ALL_READABLE else live
    words = load_words(starts, readable, 0, BLOCK // 4, F.channels // 4, ROW_AXIS)
    scales = _load_scales(scale_rows, live, BLOCK // _BLOCK, F, ROW_AXIS)
    return widen_nvfp4(words, _repeated(scales, _BLOCK // 4, ROW_AXIS))


@triton.jit
def store_nvfp4(rows, scale_rows, values: tl.tensor, live: tl.tensor, F: tl.constexpr) -> None:
    """Round fp32 `values` as `fp8_reference.round_to_nvfp4` does, into a column of rows."""
    ELEMENT: tl.constexpr = F.element
    ROWS: tl.constexpr = values.shape[0]
    CHANNELS: tl.constexpr = values.shape[1]
    blocks = values.reshape(ROWS, CHANNELS // _BLOCK, _BLOCK)
    sizes = tl.abs(blocks)
    # As an integer, a NaN is the largest.
    largest = tl.max(sizes.to(tl.int32, bitcast=True), 2).to(tl.float32, bitcast=True)
    wanted = tl.div_rn(largest, 6.0)
    encoded = encode_fp8(tl.where(wanted < _SMALLEST_SCALE, _SMALLEST_SCALE, wanted), ELEMENT)
    scales = decode_fp8(encoded, ELEMENT).to(tl.float32)[:, :, None]
    codes = tl.where(scales == scales, (blocks.to(tl.int32, bitcast=True) >> 28) & 8, 0)
    for below in tl.static_range(7):
        midpoint = _MIDPOINTS[below] * scales  # exact, which a division would not be
        codes += (sizes >= midpoint if below % 2 else sizes > midpoint).to(tl.int32)
    even, odd = tl.split(codes.reshape(ROWS, CHANNELS // 2, 2))
    store_rows(rows, (even | odd << 4).to(tl.uint8), live, F.channels // 2)
    store_rows(scale_rows, encoded, live, F.channels // _BLOCK)
