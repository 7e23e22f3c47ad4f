"""Softmax with ATen's order of summation; see `orders.aten.SoftmaxOrder`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..._runtime.device.dependent_launch import let_next_start
from .exact import add_in_order, fold_by_halves, rounded
from .pages import Span, padded_end, wait_for_span

MINUS_INFINITY = tl.constexpr(float("-inf"))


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
def softmax_in_place(starts, live: tl.tensor, sinks, span: Span, SHIFTED: tl.constexpr) -> None:
    """The same for `live` rows that this program has stored, with -inf up to the padded end."""
    end = padded_end(span)
    HEADS: tl.constexpr = starts.shape[0]
    BLOCK: tl.constexpr = 1024 // HEADS
    UNROLLED: tl.constexpr = min(BLOCK // 32, 8)
    rows, columns = (starts[:, None], live[:, None], end), tl.arange(0, BLOCK)
    tl.debug_barrier()
    maxima = tl.full([HEADS, BLOCK], MINUS_INFINITY, tl.float32)
    for first in range(span.begin, end, BLOCK):
        maxima = tl.maximum(maxima, _load_block(rows, first + columns))
    maximum = tl.where(live, tl.max(maxima, 1), 0.0)
    if sinks is not None:
        maximum = tl.maximum(maximum, sinks)
    sums = tl.zeros([HEADS, 32], tl.float32)
    for first in range(span.begin, end, 32 * UNROLLED):
        for step in tl.static_range(UNROLLED):
            scores = _load_block(rows, first + 32 * step + tl.arange(0, 32))
            sums += exponential(scores, maximum[:, None], SHIFTED)
    totals = tl.where(live[:, None], _totals(sums, maximum, sinks, span.size, SHIFTED), 1.0)
    tl.debug_barrier()
    for first in range(span.begin, end, BLOCK):
        weights = exponential(_load_block(rows, first + columns), maximum[:, None], SHIFTED)
        inside = live[:, None] & (first + columns < end)
        tl.store(starts[:, None] + first + columns, tl.div_rn(weights, totals), inside)
    tl.debug_barrier()


@triton.jit
def _load_scores(scores, sink, columns: tl.tensor, span: Span, end: tl.tensor) -> tl.tensor:
    """The row with its sink as one more element, and -inf from `end` on."""
    live = (columns >= span.begin) & (columns < tl.minimum(span.end, end))
    values = tl.load(scores + columns, live, other=MINUS_INFINITY).to(tl.float32)
    if sink is not None:
        values = tl.where((columns == span.size) & (span.size < end), sink, values)
    return values


@triton.jit
def _lane_sums(
    scores,
    sink,
    maximum: tl.tensor,
    span: Span,
    row: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    SCALAR_TAIL: tl.constexpr,
    SHIFTED: tl.constexpr,
) -> tl.tensor:
    size = span.size if sink is None else span.size + 1
    stop = span.end if sink is None else size
    lanes = tl.arange(0, LANES)
    sums = tl.zeros([LANES], tl.float32)
    start = span.begin // (VECTOR * LANES) * (VECTOR * LANES)
    if VECTOR > 1:
        # A row that starts between two vectors has its first round taken one by one.
        misalignment = row.to(tl.int32) % VECTOR * size % VECTOR
        if misalignment > 0:
            first_round = _load_scores(scores, sink, lanes - misalignment, span, size)
            sums += exponential(first_round, maximum, SHIFTED)
            start = LANES - misalignment
        end = size - (size - start) % (VECTOR * LANES) if SCALAR_TAIL else size
        for first in range(start, tl.minimum(end, stop), VECTOR * LANES):
            for element in tl.static_range(VECTOR):
                values = _load_scores(scores, sink, first + lanes * VECTOR + element, span, end)
                sums += exponential(values, maximum, SHIFTED)
        start = end
    UNROLLED: tl.constexpr = 8 if LANES == 32 else 2
    for first in range(start, stop, UNROLLED * LANES):
        for step in tl.static_range(UNROLLED):
            values = _load_scores(scores, sink, first + step * LANES + lanes, span, size)
            sums += exponential(values, maximum, SHIFTED)
    return sums


@triton.jit(do_not_specialize=["length", "span_stride"])
def softmax_rows(
    scores, sink, weights, filled, spans, span_stride: int, length: int, padded_length: int,
    HEADS: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, SCALAR_TAIL: tl.constexpr,
    ROUND_SHIFTED: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """One row a program. Scores must be -inf up to the padded end; weights become 0 there."""
    SHIFTED: tl.constexpr = scores.dtype.element_ty if ROUND_SHIFTED else tl.float32
    row = tl.program_id(0).to(tl.int64)
    scores += row * padded_length
    weights += row * padded_length
    let_next_start(DEPENDENT)
    span = wait_for_span(spans, span_stride, row // HEADS, filled, length, DEPENDENT)
    logit = None if sink is None else tl.load(sink + row % HEADS).to(tl.float32)
    maxima, end = tl.full([BLOCK], MINUS_INFINITY, tl.float32), padded_end(span)
    for first in range(span.begin, end, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(scores + columns, columns < end, other=MINUS_INFINITY)
        maxima = tl.maximum(maxima, values.to(tl.float32))
    maximum = tl.max(maxima)
    if sink is not None:
        maximum = tl.maximum(maximum, logit)

    sums = _lane_sums(scores, logit, maximum, span, row, LANES, VECTOR, SCALAR_TAIL, SHIFTED)
    total = fold_by_halves(fold_by_halves(sums.reshape(LANES // 32, 32))[None, :])
    tl.debug_barrier()  # the weights may overwrite scores that another warp is still summing
    for first in range(span.begin, end, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(scores + columns, columns < end).to(tl.float32)
        result = tl.div_rn(exponential(values, maximum, SHIFTED), total)
        tl.store(weights + columns, result, columns < end)
