"""What every softmax here shares."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def finite_or_zero(maximum: tl.tensor) -> tl.tensor:
    """What to subtract from logits, since -inf minus -inf would be NaN."""
    return tl.where(maximum == MINUS_INFINITY, 0.0, maximum)
