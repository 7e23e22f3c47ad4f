"""Each row's sum, in an order that follows from its length alone."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .exact import fold_by_halves


@triton.jit(do_not_specialize=["rows", "size"])
def row_sum(
    terms, out, rows: int, size: int, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Of contiguous `[rows, size]`: its blocks are added from the left, and then folded by halves."""
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, size, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        inside = (places[:, None] < rows) & (columns < size)
        sums += tl.load(terms + places[:, None] * size + columns, inside, other=0)
    tl.store(out + places, fold_by_halves(sums), places < rows)
