"""What every softmax here shares."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MINUS_INFINITY = tl.constexpr(float("-inf"))
_TINY = tl.constexpr(1e-37)
_COARSE = tl.constexpr(2.0**26)  # from here on, the logits of unequal scores are 4 or more apart


@triton.jit
def finite_or_zero(maximum: tl.tensor) -> tl.tensor:
    """What to subtract from logits, since -inf minus -inf would be NaN."""
    return tl.where(maximum == MINUS_INFINITY, 0.0, maximum)


@triton.jit
def in_base_two(logit: tl.tensor) -> tl.tensor:
    """Rounded for good. A plain product would fuse with the subtraction of its own rounding."""
    return tl.fma(logit, LOG2_E, 0.0)


@triton.jit
def above_zero(scale: tl.tensor) -> tl.tensor:
    """A scale of 0 would turn a masked score into NaN."""
    return tl.where(scale < _TINY, _TINY, scale)


@triton.jit
def factor_and_shift(top: tl.tensor, scale: tl.tensor, COARSE: tl.constexpr = _COARSE) -> tl.tuple:
    """For weights of `exp2(fma(score, factor, shift))`, with scores up to `top` and a scale above 0.

    The fma keeps the rounding error of `top * scale`, which for a huge logit would put every weight
    out of range. There the factor is the scale's power of two, whose products are exact.
    """
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    factor = tl.where(tl.abs(top * scale) >= COARSE, power, scale)
    return factor, -finite_or_zero(top * factor)
