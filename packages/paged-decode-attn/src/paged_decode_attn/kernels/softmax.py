"""The online softmax that every option and both schedules share. Logits are in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from .pages import Pool, load_parts, load_tile, tile_ids, tile_rows

LOG2_E = tl.constexpr(1.4426950408889634)
MINUS_INFINITY = tl.constexpr(float("-inf"))


class Queries(NamedTuple):
    main: tl.tensor
    tail: tl.tensor  # the channels past the largest power of two
    scale: tl.tensor
    positions: tl.tensor
    slopes: tl.tensor
    window: tl.tensor
    lookahead: tl.tensor
    softcap: tl.tensor


class Span(NamedTuple):
    """Keys of one row."""

    first: tl.tensor  # where the tiles start: `begin`, rounded down to a run
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def finite_or_zero(maximum: tl.tensor) -> tl.tensor:
    """What to subtract from logits, since -inf minus -inf would be NaN."""
    return tl.where(maximum == MINUS_INFINITY, 0.0, maximum)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, where the series is exact to fp32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 32, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def _score(queries: tl.tensor, keys: tl.tensor, scores: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.tiling.keys_first:
        scores = tl.dot(keys, tl.trans(queries), scores)
    else:
        scores = tl.dot(queries, tl.trans(keys), scores)
    return scores


@triton.jit
def _add_values(
    sums: tl.tuple, decay: tl.tensor, weights: tl.tensor, values: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    updated = ()
    for part in tl.static_range(len(sums)):
        tile, decayed = values[part], sums[part] * decay
        if V.tiling.keys_first:
            tile = tl.trans(tile) if V.heads.values_in_keys else tile
            updated += (tl.dot(tile, weights.to(tile.dtype), decayed),)
        else:
            updated += (tl.dot(weights.to(tile.dtype), tile, decayed),)
    return updated


@triton.jit
def _in_span(span: Span, first: tl.tensor, keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    inside = keys < span.end - first
    if V.window:
        inside &= keys >= span.begin - first
    return inside


@triton.jit
def _logits(
    scores: tl.tensor,
    queries: Queries,
    span: Span,
    first: tl.tensor,
    KEY_AXIS: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Scale, cap, bias and mask the scores of the tile that starts at key `first`."""
    keys = tl.expand_dims(tl.arange(0, V.tiling.keys), 1 - KEY_AXIS)
    positions = tl.expand_dims(queries.positions - first, KEY_AXIS)
    logits = scores * tl.expand_dims(queries.scale, KEY_AXIS)
    if V.softcap:
        logits = _tanh(logits) * (queries.softcap * LOG2_E)
    if V.alibi:
        logits -= tl.expand_dims(queries.slopes, KEY_AXIS) * tl.abs(keys - positions).to(tl.float32)
    if V.several_tokens:
        visible = keys <= tl.minimum(positions + queries.lookahead, span.end - first - 1)
        if V.window:
            visible &= keys > positions - queries.window
    else:
        visible = _in_span(span, first, keys, V)
    return tl.where(visible, logits, MINUS_INFINITY)


@triton.jit
def attend(
    queries: Queries, pool: Pool, table, ids: tl.tuple, span: Span, V: tl.constexpr
) -> tl.tuple:
    """Each query's `(sum of p * v, max logit, sum of p)`, with `p = 2 ** (logit - max logit)`.

    `ids` are the first tile's. A page id outside the pool makes the sum of p NaN.
    """
    H: tl.constexpr = V.heads
    QUERIES: tl.constexpr = V.tiling.queries
    KEYS: tl.constexpr = V.tiling.keys
    PARTS: tl.constexpr = V.tiling.parts
    CHANNELS: tl.constexpr = H.value_block // PARTS
    KEY_AXIS: tl.constexpr = 0 if V.tiling.keys_first else 1
    # With few queries, threads and warps share a query's keys, and a sum in each step is costly.
    SUM_LATE: tl.constexpr = QUERIES <= 16
    if V.tiling.keys_first:
        weighted = tl.zeros([CHANNELS, QUERIES], tl.float32)
        zeros = tl.zeros([KEYS, QUERIES], tl.float32)
    else:
        weighted = tl.zeros([QUERIES, CHANNELS], tl.float32)
        zeros = tl.zeros([QUERIES, KEYS], tl.float32)
    query_parts, sums = (queries.main,), (weighted,) * PARTS
    if PARTS == 2:
        query_parts = tl.split(tl.reshape(queries.main, [QUERIES, H.main_block // 2, 2]))
    maximum = tl.full([QUERIES], MINUS_INFINITY, tl.float32)
    totals = zeros if SUM_LATE else tl.zeros([QUERIES], tl.float32)
    largest_ids = tl.zeros_like(ids[0])

    for first in range(span.first, span.end, KEYS):
        key_rows = tile_rows(
            pool.key_cache, pool, ids, first, V.key_page_stride, V.key_token_stride, V
        )
        value_rows = tile_rows(
            pool.value_cache, pool, ids, first, V.value_page_stride, V.value_token_stride, V
        )
        for run in tl.static_range(len(ids)):
            largest_ids = tl.maximum(largest_ids, ids[run])
        # Carried by hand, the ids stay in registers and cost the pipeline no stage.
        ids = tile_ids(table, first + KEYS, span.end, V)
        live = _in_span(span, first, tl.arange(0, V.tiling.keys), V)
        keys = load_parts(key_rows, live, H.main_block, H.head_dim, 0, V)
        scores = zeros
        for part in tl.static_range(PARTS):
            scores = _score(query_parts[part], keys[part], scores, V)
        if H.tail_block:
            tail = load_tile(key_rows, live, H.main_block, H.tail_block, H.head_dim, 0, V)
            scores = _score(queries.tail, tail, scores, V)
        logits = _logits(scores, queries, span, first, KEY_AXIS, V)

        previous = maximum
        maximum = tl.maximum(previous, tl.max(logits, KEY_AXIS))
        shift = finite_or_zero(maximum)
        decay = tl.exp2(previous - shift)
        weights = tl.exp2(logits - tl.expand_dims(shift, KEY_AXIS))
        if SUM_LATE:
            totals = totals * tl.expand_dims(decay, KEY_AXIS) + weights
        else:
            totals = totals * decay + tl.sum(weights, KEY_AXIS)

        if H.values_in_keys:
            values = keys
        else:
            values = load_parts(value_rows, live, H.value_block, H.value_dim, 1 - KEY_AXIS, V)
        sums = _add_values(sums, tl.expand_dims(decay, KEY_AXIS), weights, values, V)

    total = tl.sum(totals, KEY_AXIS) if SUM_LATE else totals
    largest_id = tl.max(largest_ids) if V.run == 1 else largest_ids
    total = tl.where(largest_id >= pool.pages.to(largest_id.dtype), float("nan"), total)
    weighted = tl.trans(sums[0]) if V.tiling.keys_first else sums[0]
    if PARTS == 2:
        weighted = tl.interleave(weighted, tl.trans(sums[1]) if V.tiling.keys_first else sums[1])
    return weighted, maximum, total
