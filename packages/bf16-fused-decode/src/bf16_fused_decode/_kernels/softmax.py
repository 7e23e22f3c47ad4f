"""Softmax with ATen's order of summation; see `_orders.aten.SoftmaxOrder`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .exact import add_in_order, fold_by_halves, rounded

MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def live_lengths(filled, length: tl.tensor, padded_length: tl.tensor) -> tl.tuple:
    """Keys past the first `filled` are masked and would add exact zeros, so they are left out."""
    if filled is not None:
        length = tl.minimum(tl.load(filled), length).to(tl.int32)
        padded_length = tl.cdiv(length, 32) * 32
    return length, padded_length


@triton.jit
def exponential(scores: tl.tensor, maximum: tl.tensor, SHIFTED: tl.constexpr) -> tl.tensor:
    """`SHIFTED` is the dtype in which the model holds `score - max`."""
    return libdevice.exp(rounded(scores - maximum, SHIFTED))


@triton.jit
def _totals(
    sums: tl.tensor, maximum: tl.tensor, sinks, length: tl.tensor, SHIFTED: tl.constexpr
) -> tl.tensor:
    """From the `[heads, 32]` sums of the lanes. A sink comes last in its lane."""
    if sinks is not None:
        sink_weights = exponential(sinks, maximum, SHIFTED)[:, None]
        sums += tl.where(tl.arange(0, 32)[None, :] == length % 32, sink_weights, 0.0)
    return fold_by_halves(sums)[:, None]


@triton.jit
def softmax_in_registers(
    scores: tl.tensor, sinks, length: tl.tensor, SHIFTED: tl.constexpr
) -> tl.tensor:
    """For `[heads, keys]` scores that are -inf past `length`, and `[heads]` sinks or None."""
    HEADS: tl.constexpr = scores.shape[0]
    ROUNDS: tl.constexpr = scores.shape[1] // 32
    maximum = tl.max(scores, 1)
    if sinks is not None:
        maximum = tl.maximum(maximum, sinks)
    weights = exponential(scores, maximum[:, None], SHIFTED)
    by_lane = weights.reshape(HEADS, ROUNDS, 32).permute(0, 2, 1).reshape(HEADS * 32, ROUNDS)
    sums = add_in_order(tl.zeros([HEADS * 32], tl.float32), by_lane).reshape(HEADS, 32)
    return tl.div_rn(weights, _totals(sums, maximum, sinks, length, SHIFTED))


@triton.jit
def _load_block(rows: tl.tuple, columns: tl.tensor) -> tl.tensor:
    starts, live, end = rows
    return tl.load(starts + columns, live & (columns < end), other=MINUS_INFINITY).to(tl.float32)


@triton.jit
def softmax_in_place(
    starts, live: tl.tensor, sinks, length: tl.tensor, end: tl.tensor, SHIFTED: tl.constexpr
) -> None:
    """The same for `live` rows that this program has stored, with -inf from `length` to `end`."""
    HEADS: tl.constexpr = starts.shape[0]
    BLOCK: tl.constexpr = 1024 // HEADS
    UNROLLED: tl.constexpr = min(BLOCK // 32, 8)
    rows, columns = (starts[:, None], live[:, None], end), tl.arange(0, BLOCK)
    tl.debug_barrier()
    maxima = tl.full([HEADS, BLOCK], MINUS_INFINITY, tl.float32)
    for first in range(0, end, BLOCK):
        maxima = tl.maximum(maxima, _load_block(rows, first + columns))
    maximum = tl.where(live, tl.max(maxima, 1), 0.0)
    if sinks is not None:
        maximum = tl.maximum(maximum, sinks)
    sums = tl.zeros([HEADS, 32], tl.float32)
    for first in range(0, end, 32 * UNROLLED):
        for step in tl.static_range(UNROLLED):
            scores = _load_block(rows, first + 32 * step + tl.arange(0, 32))
            sums += exponential(scores, maximum[:, None], SHIFTED)
    totals = tl.where(live[:, None], _totals(sums, maximum, sinks, length, SHIFTED), 1.0)
    tl.debug_barrier()
    for first in range(0, end, BLOCK):
        weights = exponential(_load_block(rows, first + columns), maximum[:, None], SHIFTED)
        inside = live[:, None] & (first + columns < end)
        tl.store(starts[:, None] + first + columns, tl.div_rn(weights, totals), inside)
    tl.debug_barrier()


@triton.jit
def _load_scores(scores, sink, columns: tl.tensor, length: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The row with its sink as one more element, and -inf from `end` on."""
    live = (columns >= 0) & (columns < tl.minimum(length, end))
    values = tl.load(scores + columns, live, other=MINUS_INFINITY).to(tl.float32)
    if sink is not None:
        values = tl.where((columns == length) & (length < end), sink, values)
    return values


@triton.jit
def _lane_sums(
    scores,
    sink,
    maximum: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    row: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR_TAIL: tl.constexpr,
    SHIFTED: tl.constexpr,
) -> tl.tensor:
    stop = length if sink is None else size
    lanes = tl.arange(0, LANES)
    sums = tl.zeros([LANES], tl.float32)
    start = 0
    if VECTOR > 1:
        # A row that starts between two vectors has its first round taken one by one.
        misalignment = (row * size % VECTOR).to(tl.int32)
        if misalignment > 0:
            first_round = _load_scores(scores, sink, lanes - misalignment, length, size)
            sums += exponential(first_round, maximum, SHIFTED)
            start = LANES - misalignment
        end = size - (size - start) % (VECTOR * LANES) if SCALAR_TAIL else size
        for first in range(start, tl.minimum(end, stop), VECTOR * LANES):
            for element in tl.static_range(VECTOR):
                values = _load_scores(scores, sink, first + lanes * VECTOR + element, length, end)
                sums += exponential(values, maximum, SHIFTED)
        start = end
    UNROLLED: tl.constexpr = 8 if LANES == 32 else 2
    for first in range(start, stop, UNROLLED * LANES):
        for step in tl.static_range(UNROLLED):
            values = _load_scores(scores, sink, first + step * LANES + lanes, length, size)
            sums += exponential(values, maximum, SHIFTED)
    return sums


@triton.jit(do_not_specialize=["length", "size"])
def softmax_rows(
    scores,
    sink,
    weights,
    filled,
    length: int,
    size: int,
    padded_length: int,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR_TAIL: tl.constexpr,
    ROUND_SHIFTED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One row a program. Scores must be -inf up to `padded_length`; weights become 0 there.

    `size` is that of eager's row, with its sink or with masked keys that are not stored.
    """
    SHIFTED: tl.constexpr = scores.dtype.element_ty if ROUND_SHIFTED else tl.float32
    row = tl.program_id(0).to(tl.int64)
    scores += row * padded_length
    weights += row * padded_length
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    logit = None if sink is None else tl.load(sink + row % HEADS).to(tl.float32)
    length, padded_length = live_lengths(filled, length, padded_length)
    maxima = tl.full([BLOCK], MINUS_INFINITY, tl.float32)
    for first in range(0, padded_length, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(scores + columns, columns < padded_length, other=MINUS_INFINITY)
        maxima = tl.maximum(maxima, values.to(tl.float32))
    maximum = tl.max(maxima)
    if sink is not None:
        maximum = tl.maximum(maximum, logit)

    sums = _lane_sums(
        scores, logit, maximum, length, size, row, LANES, VECTOR, SCALAR_TAIL, SHIFTED
    )
    total = fold_by_halves(fold_by_halves(sums.reshape(LANES // 32, 32))[None, :])
    tl.debug_barrier()  # the weights may overwrite scores that another warp is still summing
    for first in range(0, padded_length, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(scores + columns, columns < padded_length).to(tl.float32)
        result = tl.div_rn(exponential(values, maximum, SHIFTED), total)
        tl.store(weights + columns, result, columns < padded_length)
