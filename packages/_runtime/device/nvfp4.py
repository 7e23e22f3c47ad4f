"""Device code for NVFP4: e2m1 values, two in a byte, with an e4m3 scale for each block of 16.

`F` is a `formats.CacheFormat`.
"""

import triton
import triton.language as tl

from .. import formats
from .fp8 import decode_fp8, encode_fp8
from .rows import store_rows

_BLOCK = tl.constexpr(formats.NVFP4_BLOCK)
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_BLOCK_SCALE)
_MIDPOINTS = tl.constexpr(formats.E2M1_MIDPOINTS)
WIDENED_UNIT = tl.constexpr(2.0**14)  # fp16's exponent bias is so much above e2m1's


@triton.constexpr_function
def _widening(nibble: int) -> str:
    """For two words at once. The nibbles of a pair share the first instruction."""
    others_cleared = "0xF0F0F0F0" if nibble % 2 else "0x0F0F0F0F"
    shift = "shr.u32 t, t, 3;" if nibble == 3 else f"shl.b32 t, t, {9 - 4 * nibble};"
    # The magnitude lands where fp16's exponent meets its mantissa, and a carry lifts the sign.
    return (
        f"{{ .reg .b32 t; and.b32 t, $1, {others_cleared}; {shift} add.u32 t, t, 0x70007000; "
        "and.b32 t, t, 0x8E008E00; mul.rn.f16x2 $0, t, $2; }"
    )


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
def load_nvfp4(rows, scale_rows, live: tl.tensor, BLOCK: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """`widen_nvfp4` of a column of rows, with zeros for dead rows and past a row's end."""
    ELEMENT: tl.constexpr = F.element
    words, blocks = tl.arange(0, BLOCK // 4)[None, :], tl.arange(0, BLOCK // _BLOCK)[None, :]
    starts = rows.to(tl.pointer_type(tl.uint16))
    words = tl.load(starts + words, live & (words < F.channels // 4), other=0)
    scales = tl.load(scale_rows + blocks, live & (blocks < F.channels // _BLOCK), other=0)
    scales = decode_fp8(scales, ELEMENT)[:, :, None]
    scales = scales.broadcast_to(words.shape[0], BLOCK // _BLOCK, _BLOCK // 4)
    return widen_nvfp4(words, scales.reshape(words.shape))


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
