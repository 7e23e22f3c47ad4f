"""RMS norm with ATen's order of summation."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from ..._runtime.device.strided import row_offset
from .exact import add_in_order, fold_by_halves, rounded


@triton.jit
def _load_input(states, residual, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    values = tl.load(states + columns, columns < SIZE, other=0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + columns, columns < SIZE, other=0).to(tl.float32)
        values = rounded(values, states.dtype.element_ty)
    return values


@triton.jit
def inverse_rms(
    states,
    residual,
    eps: tl.tensor,
    mean_factor: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """`states` points at one row, or is a column that does so for each thread of each row.

    `ORDER` is an `orders.aten.MeanOrder`.
    """
    WIDTH: tl.constexpr = ORDER.width
    HEIGHT: tl.constexpr = ORDER.height
    THREADS: tl.constexpr = WIDTH * HEIGHT
    threads, four = tl.arange(0, ROWS * THREADS)[:, None], tl.arange(0, 4)[None, :]
    if ROWS > 1:
        threads %= THREADS
    owned = threads * 4 + four if ORDER.vectorised else threads + four * THREADS
    sums = tl.zeros([ROWS * THREADS, 4], tl.float32)
    for first in tl.static_range(0, SIZE, 4 * THREADS):
        terms = _load_input(states, residual, first + owned, SIZE)
        sums += terms * terms
    totals = add_in_order(tl.zeros([ROWS * THREADS], tl.float32), sums)
    totals = fold_by_halves(totals.reshape(ROWS * HEIGHT, WIDTH))
    totals = fold_by_halves(totals[None, :] if ROWS == 1 else totals.reshape(ROWS, HEIGHT))
    return libdevice.rsqrt(totals * mean_factor + eps)


@triton.jit
def with_gains(normalised: tl.tensor, gains: tl.tensor, STYLE: tl.constexpr) -> tl.tensor:
    if STYLE == "llama":
        normalised = rounded(normalised, gains.dtype)
    return normalised * (gains.to(tl.float32) + 1.0 if STYLE == "gemma" else gains.to(tl.float32))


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
    ORDER: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One row a program."""
    row = tl.program_id(0).to(tl.int64)
    states += row_offset(row, (size_1, size_2, size_3), states_strides)
    if residual is not None:
        residual += row_offset(row, (size_1, size_2, size_3), residual_strides)
    columns = tl.arange(0, BLOCK)
    let_next_start(DEPENDENT)
    if DEPENDENT:
        lines = tl.arange(0, (BLOCK + 63) // 64) * 64
        prefetch(weight + lines, (lines < SIZE) & (row == 0))
    wait_for_previous(DEPENDENT)
    values = _load_input(states, residual, columns, SIZE)
    gains = tl.load(weight + columns, columns < SIZE)
    inverse = inverse_rms(states, residual, eps, mean_factor, 1, SIZE, ORDER)
    result = with_gains(values * inverse, gains, STYLE)
    tl.store(normed + row * SIZE + columns, result, columns < SIZE)
    if residual is not None:
        tl.store(summed + row * SIZE + columns, values, columns < SIZE)
