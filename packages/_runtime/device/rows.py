"""Move blocks of rows, given a column of pointers to their starts."""

import triton
import triton.language as tl


@triton.jit
def load_rows(starts, live: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts + channels, live & (channels < DIM))


@triton.jit
def store_rows(starts, rows: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> None:
    channels = tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts + channels, rows, live & (channels < DIM))
