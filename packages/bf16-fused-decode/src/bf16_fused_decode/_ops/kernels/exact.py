"""Roundings and sums whose order is spelt out, so that no compiler may choose another."""

import triton
import triton.language as tl


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 values as they would be after a trip through memory in `DTYPE`."""
    return values.to(DTYPE).to(tl.float32)


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def fold_by_halves(values: tl.tensor) -> tl.tensor:
    """Sum each row of a matrix by adding its second half to its first, again and again."""
    for _ in tl.static_range(_log2(values.shape[1])):
        values = tl.sum(values.reshape(values.shape[0], 2, values.shape[1] // 2), 1)
    return values.reshape(values.shape[0])


@triton.jit
def add_in_order(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`total` plus each column of the matrix `terms`, from the first to the last."""
    ROWS: tl.constexpr = terms.shape[0]
    COLUMNS: tl.constexpr = terms.shape[1]
    if COLUMNS == 1:
        total += terms.reshape(ROWS)
    else:
        first, second = terms.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        total = add_in_order(add_in_order(total, first), second)
    return total
