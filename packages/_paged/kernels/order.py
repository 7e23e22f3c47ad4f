"""The steps of a batch-invariant sum, which every family takes alike.

A row's keys are cut at fixed distances from its first one into tiles, and those into segments. Each
segment has an online softmax of its own, and their states are folded from the left. A masked tile
and an empty state change no bit, so a query does not notice keys that only its neighbours see.

These kernels are compiled without fusion, so each operation rounds as it is written.
"""

import triton
import triton.language as tl

from ..problem import Order
from .masks import Span
from .rows import Row
from .softmax import finite_or_zero

_HEADROOM = tl.constexpr(8.0)  # in powers of two


@triton.constexpr_function
def _size(order: Order, doubled: int) -> int:
    return order.segment_keys << doubled


@triton.constexpr_function
def _surplus(order: Order, doubled: int) -> int:
    """How many more segments a row has than if all had this size."""
    return sum(order.doublings[n] // (order.segment_keys << n + 1) for n in range(doubled))


@triton.jit
def segment_at(row: Row, key: tl.tensor, P: tl.constexpr) -> tl.tensor:
    ORDER: tl.constexpr = P.order
    position = tl.cast(key - row.first_key, tl.uint32)
    segment = position // _size(ORDER, 0)
    for doubled in tl.static_range(1, len(P.order.doublings) + 1):
        segment = tl.minimum(segment, position // _size(ORDER, doubled) + _surplus(ORDER, doubled))
    return segment.to(tl.int32)


@triton.jit
def segment_start(row: Row, segment: tl.tensor, P: tl.constexpr) -> tl.tensor:
    ORDER: tl.constexpr = P.order
    position = segment * _size(ORDER, 0)
    for doubled in tl.static_range(1, len(P.order.doublings) + 1):
        start = (segment - _surplus(ORDER, doubled)) * _size(ORDER, doubled)
        position = tl.maximum(position, start)
    return row.first_key + position


@triton.jit
def next_edge(row: Row, key: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The start of the segment after the key's."""
    position = key - row.first_key
    last = position | (P.order.segment_keys - 1)
    for doubled in tl.static_range(len(P.order.doublings)):
        last |= tl.where(position >= P.order.doublings[doubled], P.order.segment_keys << doubled, 0)
    return row.first_key + last + 1


@triton.jit
def last_segment(row: Row, span: Span, P: tl.constexpr) -> tl.tensor:
    return segment_at(row, tl.maximum(span.end - 1, span.first), P)


@triton.jit
def segment_from(row: Row, span: Span, first: tl.tensor, P: tl.constexpr) -> Span:
    """The span's keys from `first` to the end of its segment."""
    return Span(first, span.begin, tl.minimum(next_edge(row, first, P), span.end))


@triton.jit
def piece_of(row: Row, span: Span, kept: tl.tensor, piece: tl.tensor, P: tl.constexpr) -> Span:
    """Piece 0 folds the segments up to `kept`. Each later one has a single segment."""
    first = tl.where(piece > 0, segment_start(row, kept + piece, P), 0)
    end = tl.minimum(segment_start(row, kept + piece + 1, P), span.end)
    return Span(tl.maximum(first, span.first), span.begin, end)


@triton.jit
def _pairs_added(terms: tl.tensor, APART: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """A sum of two has one order, while that of a longer `tl.sum` follows the layout."""
    COUNT: tl.constexpr = terms.shape[AXIS]
    QUERIES: tl.constexpr = terms.shape[1 - AXIS]
    if AXIS == 0:
        pairs = terms.reshape(COUNT // (2 * APART), 2, APART, QUERIES)
        halved = tl.sum(pairs, 1).reshape(COUNT // 2, QUERIES)
    else:
        pairs = terms.reshape(QUERIES, COUNT // (2 * APART), 2, APART)
        halved = tl.sum(pairs, 2).reshape(QUERIES, COUNT // 2)
    return halved


@triton.jit
def _halved_to(terms: tl.tensor, COUNT: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(6):
        if terms.shape[AXIS] > COUNT:
            terms = _pairs_added(terms, terms.shape[AXIS] // 2, AXIS)
    return terms


@triton.jit
def tile_totals(weights: tl.tensor, KEY_AXIS: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """A tile's share of each running total. One thread holds keys that are 8 apart, on either axis."""
    return _halved_to(_pairs_added(weights, 8, KEY_AXIS), P.order.totals, KEY_AXIS)


@triton.jit
def total_of(totals: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(_halved_to(totals, 2, KEY_AXIS), KEY_AXIS)


@triton.jit
def multiply_add(terms: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """With one rounding. Gluon's fma does not broadcast."""
    return tl.fma(terms, tl.broadcast(factor, terms)[0], tl.broadcast(addend, terms)[0])


@triton.jit
def fold_statistics(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """The maximum and the total of two states, and the factors of their sums.

    The earlier maximum stays unless the later is far above it. So most folds are a plain addition.
    """
    maximum = tl.where(later[1] > earlier[1] + _HEADROOM, later[1], earlier[1])
    shift = finite_or_zero(maximum)
    decay, weight = tl.exp2(earlier[1] - shift), tl.exp2(later[1] - shift)
    return maximum, multiply_add(earlier[2], decay, later[2] * weight), decay, weight


@triton.jit
def scaled(sums: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Subnormal numbers count as 0, as they do in an atomic addition."""
    return tl.inline_asm_elementwise(
        "mul.rn.ftz.f32 $0, $1, $2;", "=f,f,f", [sums, factor], tl.float32, True, 1
    )


@triton.jit
def fold_sums(
    earlier: tl.tensor, decay: tl.tensor, later: tl.tensor, weight: tl.tensor
) -> tl.tensor:
    return scaled(earlier, decay) + scaled(later, weight)


@triton.jit
def fold(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    maximum, total, decay, weight = fold_statistics(earlier, later)
    return fold_sums(earlier[0], decay[:, None], later[0], weight[:, None]), maximum, total
