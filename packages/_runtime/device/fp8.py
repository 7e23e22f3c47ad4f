"""Device code that turns floats into FP8 bytes and back, with the same bits on every card.

`E` is a `formats.Element`.
"""

import triton
import triton.language as tl


@triton.jit
def encode_fp8(values: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """fp32 to FP8 as uint8: nearest even, saturating, and 0x7F for any NaN."""
    if E.native:
        encoded = values.to(tl.float8e5 if E.e5m2 else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        MANTISSA: tl.constexpr = 2 if E.e5m2 else 3
        BIAS: tl.constexpr = 15 if E.e5m2 else 7
        DROPPED: tl.constexpr = 23 - MANTISSA
        bits = values.to(tl.int32, bitcast=True)
        magnitude = tl.minimum(tl.abs(values), 57344.0 if E.e5m2 else 448.0)
        wide = magnitude.to(tl.int32, bitcast=True)
        rounded = (wide + ((1 << (DROPPED - 1)) - 1) + ((wide >> DROPPED) & 1)) >> DROPPED
        normal = rounded - ((127 - BIAS) << MANTISSA)
        # Adding a number whose last place is FP8's smallest step makes the adder round.
        subnormal = (magnitude + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal) | ((bits >> 24) & 0x80)
        encoded = tl.where(values != values, 0x7F, code).to(tl.uint8)
    return encoded


@triton.jit
def decode_fp8(encoded: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """FP8 bytes to fp16, which holds every value exactly."""
    if E.native:
        values = encoded.to(tl.float8e5 if E.e5m2 else tl.float8e4nv, bitcast=True).to(tl.float16)
    elif E.e5m2:
        values = (encoded.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        wide = encoded.to(tl.uint16)
        magnitude = wide & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7E00, (magnitude << 7) | ((wide & 0x80) << 8))
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0  # the biases differ by 8
    return values


@triton.jit
def _decode_half(pairs: tl.tensor, HALF: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    # From shifts and casts, the compiler makes three times as many instructions.
    SPLIT: tl.constexpr = (
        "{ .reg .b32 t; .reg .b16 low, high; prmt.b32 t, $1, 0, 0x3120; mov.b32 {low, high}, t; "
    )
    FORMAT: tl.constexpr = "e5m2" if E.e5m2 else "e4m3"
    TEXT: tl.constexpr = SPLIT + "cvt.rn.f16x2." + FORMAT + "x2 $0, " + HALF + "; }"
    return tl.inline_asm_elementwise(TEXT, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)


@triton.jit
def decode_fp8_pairs(pairs: tl.tensor, E: tl.constexpr) -> tl.tuple:
    """The low and the high FP8 bytes of uint16 words, as two fp16 tensors."""
    if E.native:
        low, high = _decode_half(pairs, "low", E), _decode_half(pairs, "high", E)
    else:
        low = decode_fp8(pairs.to(tl.uint8), E)
        high = decode_fp8((pairs >> 8).to(tl.uint8), E)
    return low, high


@triton.jit
def decode_e4m3_at(words: tl.tensor, places: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Byte `places` of each uint32 word, in fp16."""
    if E.native:
        TEXT: tl.constexpr = (
            "{ .reg .b32 t; .reg .b16 picked, rest; mad.lo.u32 t, $4, 16, $3; add.u32 t, t, 64; "
            "prmt.b32 t, $1, $2, t; mov.b32 {picked, rest}, t; cvt.rn.f16x2.e4m3x2 $0, picked; }"
        )
        values = tl.inline_asm_elementwise(
            TEXT, "=r,r,r,r,r", [words, places], tl.float16, is_pure=True, pack=2
        )
    else:
        values = decode_fp8((words >> 8 * places).to(tl.uint8), E)
    return values


@triton.jit
def load_scale(tensor, heads: tl.tensor, STRIDE: tl.constexpr, number: tl.tensor) -> tl.tensor:
    """The heads' scales, which came either as a device tensor or as a float."""
    if tensor is None:
        scale = number + tl.zeros_like(heads).to(tl.float32)
    else:
        scale = tl.load(tensor + heads.to(tl.int64) * STRIDE)
    return scale
