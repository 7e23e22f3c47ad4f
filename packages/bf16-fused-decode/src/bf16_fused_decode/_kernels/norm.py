"""RMS norm with ATen's order of summation."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .._runtime.device.strided import row_offset
from .exact import add_in_order, fold_by_halves, rounded


@triton.jit
def _load_input(states, residual, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    values = tl.load(states + columns, columns < SIZE, other=0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + columns, columns < SIZE, other=0).to(tl.float32)
        values = rounded(values, states.dtype.element_ty)
    return values


@triton.jit(do_not_specialize=["size_1", "size_2", "size_3"])
def rms_norm(
    states,
    residual,
    weight,
    normed,
    summed,
    eps: float,
    mean_factor: float,
    size_1: int,
    size_2: int,
    size_3: int,
    states_strides: tl.tuple,
    residual_strides: tl.tuple,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    STYLE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTORISED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One row a program. `WIDTH`, `HEIGHT` and `VECTORISED` are an `_orders.aten.MeanOrder`."""
    THREADS: tl.constexpr = WIDTH * HEIGHT
    row = tl.program_id(0).to(tl.int64)
    states += row_offset(row, (size_1, size_2, size_3), states_strides)
    if residual is not None:
        residual += row_offset(row, (size_1, size_2, size_3), residual_strides)
    columns = tl.arange(0, BLOCK)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    values = _load_input(states, residual, columns, SIZE)
    gains = tl.load(weight + columns, columns < SIZE).to(tl.float32)

    threads, four = tl.arange(0, THREADS)[:, None], tl.arange(0, 4)[None, :]
    owned = threads * 4 + four if VECTORISED else threads + four * THREADS
    sums = tl.zeros([THREADS, 4], tl.float32)
    for first in tl.static_range(0, SIZE, 4 * THREADS):
        terms = _load_input(states, residual, first + owned, SIZE)
        sums += terms * terms
    totals = add_in_order(tl.zeros([THREADS], tl.float32), sums)
    total = fold_by_halves(fold_by_halves(totals.reshape(HEIGHT, WIDTH))[None, :])

    result = values * libdevice.rsqrt(total * mean_factor + eps)
    if STYLE == "llama":
        result = rounded(result, states.dtype.element_ty)
    if STYLE == "gemma":
        gains += 1.0
    tl.store(normed + row * SIZE + columns, result * gains, columns < SIZE)
    if residual is not None:
        tl.store(summed + row * SIZE + columns, values, columns < SIZE)
