"""Move blocks of rows, given a column of pointers to their starts."""

import triton
import triton.language as tl

from .._runtime.fp8 import encode_fp8


@triton.jit
def load_rows(starts, live: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts + channels, live & (channels < DIM))


@triton.jit
def store_rows(starts, rows: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> None:
    channels = tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts + channels, rows, live & (channels < DIM))


@triton.jit
def quantize(values: tl.tensor, scale_inv: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """`round_nearest_even(clamp(fp32(values) * scale_inv))`. FP8 values pass through."""
    if values.dtype != tl.uint8:
        values = encode_fp8(values.to(tl.float32) * scale_inv, H.e5m2, H.native_fp8)
    return values
