"""Adding LoRA's updates to the base layers' results."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .activation import gated
from .exact import rounded


@triton.jit
def _updated(
    base, update, scaling: tl.tensor, row: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    result = tl.load(base + columns, columns < width)
    if update is not None:
        DTYPE: tl.constexpr = update.dtype.element_ty
        scaled = tl.load(update + row * width + columns, columns < width).to(tl.float32) * scaling
        result = (result.to(tl.float32) + rounded(scaled, DTYPE)).to(result.dtype)
    return result


@triton.jit
def add_updates(
    base, update_0, update_1, update_2, out, scaling_0: float, scaling_1: float, scaling_2: float,
    width_0: int, width_1: int, width_2: int,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Up to three layers side by side or, with an `ACTIVATION`, two as gate and up."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = row * (width_0 + width_1 + width_2)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    first = _updated(base + start, update_0, scaling_0, row, columns, width_0)
    second = _updated(base + start + width_0, update_1, scaling_1, row, columns, width_1)
    if ACTIVATION is None:
        third = _updated(
            base + start + width_0 + width_1, update_2, scaling_2, row, columns, width_2
        )
        tl.store(out + start + columns, first, columns < width_0)
        tl.store(out + start + width_0 + columns, second, columns < width_1)
        tl.store(out + start + width_0 + width_1 + columns, third, columns < width_2)
    else:
        tl.store(out + row * width_0 + columns, gated(first, second, ACTIVATION), columns < width_0)
