"""Which keys a query sees, and what becomes of its scores. Logits are in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._kernels.softmax import LOG2_E, MINUS_INFINITY
from .rows import Batch, Row, queries_served


class Span(NamedTuple):
    """Keys of one row."""

    first: tl.tensor  # where the tiles start: `begin`, rounded down to a run
    begin: tl.tensor
    end: tl.tensor


class Scoring(NamedTuple):
    """How a tile of queries turns scores into logits."""

    scale: tl.tensor
    positions: tl.tensor
    slopes: tl.tensor
    window: tl.tensor
    lookahead: tl.tensor
    softcap: tl.tensor


@triton.jit
def first_position(row: Row, P: tl.constexpr) -> tl.tensor:
    """Where the row's first new token stands among its keys."""
    return row.length - row.tokens if P.new_tokens_cached else row.length


@triton.jit
def keys_seen(
    batch: Batch, row: Row, query_tile: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> Span:
    """The keys that any query of the tile sees."""
    begin, end = tl.zeros_like(row.length), row.length
    first_token = 0
    if P.several_tokens:
        first_query = query_tile * W.tiling.queries
        first_token = first_query // P.heads.group
        end_token = tl.minimum(
            (first_query + W.tiling.queries - 1) // P.heads.group + 1, row.tokens
        )
        end = tl.minimum(first_position(row, P) + end_token + batch.lookahead, end)
        end = tl.where(first_query < queries_served(row, P, W), end, 0)
    if P.window:
        begin = tl.maximum(first_position(row, P) + first_token + 1 - batch.window, 0)
    end = tl.maximum(begin, end)
    return Span(tl.where(begin < end, begin & -W.run, end), begin, end)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, where the series is exact to fp32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 32, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def in_span(span: Span, first: tl.tensor, keys: tl.tensor, P: tl.constexpr) -> tl.tensor:
    inside = keys < span.end - first
    if P.window:
        inside &= keys >= span.begin - first
    return inside


@triton.jit
def logits_of(
    scores: tl.tensor,
    scoring: Scoring,
    span: Span,
    first: tl.tensor,
    keys: tl.tensor,
    KEY_AXIS: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """Scale, cap, bias and mask the scores of `keys`, which count from key `first`."""
    keys = tl.expand_dims(keys, 1 - KEY_AXIS)
    positions = tl.expand_dims(scoring.positions - first, KEY_AXIS)
    logits = scores * tl.expand_dims(scoring.scale, KEY_AXIS)
    if P.softcap:
        logits = _tanh(logits) * (scoring.softcap * LOG2_E)
    if P.alibi:
        logits -= tl.expand_dims(scoring.slopes, KEY_AXIS) * tl.abs(keys - positions).to(tl.float32)
    if P.several_tokens:
        visible = keys <= tl.minimum(positions + scoring.lookahead, span.end - first - 1)
        if P.window:
            visible &= keys > positions - scoring.window
    else:
        visible = in_span(span, first, keys, P)
    return tl.where(visible, logits, MINUS_INFINITY)
