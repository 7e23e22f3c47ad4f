"""Caches that may have moved since a CUDA graph took their addresses."""

import triton
import triton.language as tl


@triton.jit
def relocated(keys, values, address) -> tl.tuple:
    """`address` holds where `keys` lie now, a multiple of 16 elements away. `values` moved with them."""
    if address is not None:
        steps = (tl.load(address) - keys.to(tl.int64)) // (
            2 * keys.dtype.element_ty.primitive_bitwidth
        )
        keys, values = keys + steps * 16, values + steps * 16
    return keys, values
