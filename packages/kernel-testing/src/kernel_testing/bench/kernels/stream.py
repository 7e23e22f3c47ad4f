"""A kernel that only reads."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def read_words(words, sink, count: tl.tensor, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(words + offsets, offsets < count, other=0)
    # The buffer holds no negative word, but the compiler cannot know that and keeps the loads.
    tl.store(sink + offsets * 0, values, values < 0)
