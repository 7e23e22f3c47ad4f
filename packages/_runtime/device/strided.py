"""Device code for tensors with up to four leading axes of any strides."""

import triton
import triton.language as tl


@triton.jit
def row_offset(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where row `index` (int64) starts. `sizes` leaves out the first axis; see `Spec.leading_sizes`."""
    rest = index.to(tl.uint32)  # 64-bit division is several times slower
    offset = tl.zeros_like(index)
    for axis in tl.static_range(3, 0, -1):
        size = sizes[axis - 1].to(tl.uint32)
        offset += (rest % size).to(tl.int64) * strides[axis]
        rest //= size
    return offset + rest.to(tl.int64) * strides[0]
