"""Device code for programmatic dependent launch (sm_90 and newer).

A kernel launched this way may start while the one before it in the stream still runs. Until it has
waited, it must write nothing and trust nothing that it reads.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait_for_previous(ENABLED: tl.constexpr) -> None:
    if ENABLED:
        cuda.gdc_wait()


@triton.jit
def let_next_start(ENABLED: tl.constexpr) -> None:
    if ENABLED:
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers, mask: tl.tensor) -> None:
    """Pull lines into the L2. Safe before the wait, because later writes go through the L2 too."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [pointers.to(tl.int64), mask.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
