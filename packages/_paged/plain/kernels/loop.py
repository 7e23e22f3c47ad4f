"""The online softmax over a span of keys, which every option and both families share."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...._runtime.device.formats import load
from ...._runtime.device.fp8 import decode_fp8
from ...._runtime.device.v4 import is_v4
from ...._runtime.formats import SCALED_LAYOUTS
from ...kernels.masks import Scoring, Span, in_span, keys_all_see, logits_of, masked
from ...kernels.order import (
    fold_statistics,
    fold_sums,
    multiply_add,
    next_edge,
    tile_totals,
    total_of,
)
from ...kernels.pool import Pool, is_listed
from ...kernels.queries import QuerySource, head_scale, into_fp16_range, query_rows, scoring_of
from ...kernels.results import Partials, store_partials
from ...kernels.rows import Row
from ...kernels.selection import Extra, is_known, joined_ids, load_selected
from ...kernels.softmax import MINUS_INFINITY, above_zero, factor_and_shift, finite_or_zero
from ...problem import Problem
from .pages import ids_from, in_plain_steps, load_parts, opaque, pages_left, tile_ids, tile_rows


class Queries(NamedTuple):
    main: tl.tensor
    tail: tl.tensor  # the channels past the largest power of two
    scoring: Scoring


class Slots(NamedTuple):
    """Where a batch-invariant span leaves the state of each segment but its last."""

    partials: Partials
    first: tl.tensor  # each query's index
    step: tl.tensor  # to the next segment's; 0 if the span starts its row, and so folds them
    live: tl.tensor


@triton.jit
def _load_channels(rows, FIRST: tl.constexpr, BLOCK: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Of queries. One in e4m3 is widened exactly, like the keys."""
    KEY_FORMAT: tl.constexpr = P.key_format
    ELEMENT: tl.constexpr = KEY_FORMAT.element
    channels = FIRST + tl.arange(0, BLOCK)[None, :]
    queries = tl.load(rows[:, None] + channels, channels < KEY_FORMAT.channels, other=0)
    if P.fp8_query:
        queries = opaque(decode_fp8(queries, ELEMENT))
    return queries


@triton.constexpr_function
def _meets_fp16(P: Problem) -> bool:
    """Whether the keys are widened to fp16, and not to the query's dtype."""
    if P.order:
        return P.order.parts > 1
    return P.key_format.element.bytes == 1 and P.key_format.layout not in SCALED_LAYOUTS


@triton.constexpr_function
def _scales_late(P: Problem) -> bool:
    return P.order is not None and P.order.late_scale


@triton.jit
def _load_queries(
    source: QuerySource,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    P: tl.constexpr,
) -> Queries:
    rows = query_rows(source, index, row, kv_head, queries, P)
    main = _load_channels(rows[0], 0, P.heads.main_block, P)
    tail = main
    if P.heads.tail_block:
        tail = _load_channels(rows[1], P.heads.main_block, P.heads.tail_block, P)
    scales = tl.zeros(queries.shape, tl.float32) + head_scale(source, kv_head, P)
    if _scales_late(P):  # the largest score must be the largest logit
        signs = tl.where(scales < 0, -1.0, 1.0)[:, None]
        main, tail = (main * signs).to(main.dtype), (tail * signs).to(tail.dtype)
        scales = tl.abs(scales)
    if _meets_fp16(P) and main.dtype == tl.bfloat16:
        largest = tl.max(tl.abs(main.to(tl.float32)), 1)
        if P.heads.tail_block:
            largest = tl.maximum(largest, tl.max(tl.abs(tail.to(tl.float32)), 1))
        up, down = into_fp16_range(largest)
        main = (main.to(tl.float32) * up[:, None]).to(tl.float16)
        tail = (tail.to(tl.float32) * up[:, None]).to(tl.float16)
        scales *= down
    if _scales_late(P):
        scales = above_zero(scales)
    return Queries(main, tail, scoring_of(source, index, row, kv_head, queries, scales, P))


@triton.jit
def _score(queries: tl.tensor, keys: tl.tensor, scores: tl.tensor, W: tl.constexpr) -> tl.tensor:
    if W.tiling.keys_first:
        scores = tl.dot(keys, queries, scores)
    else:
        scores = tl.dot(queries, tl.trans(keys), scores)
    return scores


@triton.jit
def _add_values(
    sums: tl.tuple,
    decay: tl.tensor,
    weights: tl.tensor,
    values: tl.tuple,
    P: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    updated = ()
    for part in tl.static_range(len(sums)):
        tile, decayed = values[part], sums[part] * decay
        if W.tiling.keys_first:
            tile = tl.trans(tile) if P.heads.values_in_keys else tile
            updated += (tl.dot(tile, weights.to(tile.dtype), decayed),)
        else:
            updated += (tl.dot(weights.to(tile.dtype), tile, decayed),)
    return updated


@triton.jit
def _fold_segment(
    folded: tl.tuple, sums: tl.tuple, maximum: tl.tensor, totals: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    maximum, total, decay, weight = fold_statistics(folded, (sums, maximum, total_of(totals, AXIS)))
    decay, weight, parts = tl.expand_dims(decay, AXIS), tl.expand_dims(weight, AXIS), ()
    for part in tl.static_range(len(sums)):
        parts += (fold_sums(folded[0][part], decay, sums[part], weight),)
    return parts, maximum, total


@triton.jit
def _dealt_out(queries: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """The channels, in turn to each part."""
    if PARTS == 1:
        parts = (queries,)
    else:
        even, odd = tl.split(queries.reshape(queries.shape[0], queries.shape[1] // 2, 2))
        evens, odds, parts = _dealt_out(even, PARTS // 2), _dealt_out(odd, PARTS // 2), ()
        for part in tl.static_range(PARTS // 2):
            parts += (evens[part], odds[part])
    return parts


@triton.jit
def _by_query(sums: tl.tuple, W: tl.constexpr) -> tl.tensor:
    if len(sums) == 1:
        weighted = tl.trans(sums[0]) if W.tiling.keys_first else sums[0]
    elif len(sums) == 2:
        weighted = tl.interleave(_by_query((sums[0],), W), _by_query((sums[1],), W))
    else:
        weighted = tl.interleave(_by_query((sums[0], sums[2]), W), _by_query((sums[1], sums[3]), W))
    return weighted


@triton.jit
def attend(
    source: QuerySource,
    pool: Pool,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    first_query: tl.tensor,
    span: Span,
    slots: Slots,
    P: tl.constexpr,
    W: tl.constexpr,
    extra: Extra = None,
) -> tl.tuple:
    """The state of a tile of queries. A bad row or a page id outside the pool makes its sum NaN."""
    H: tl.constexpr = P.heads
    KEY_FORMAT: tl.constexpr = P.key_format
    VALUE_FORMAT: tl.constexpr = P.value_format
    QUERIES: tl.constexpr = W.tiling.queries
    KEYS: tl.constexpr = W.tiling.keys
    PARTS: tl.constexpr = W.tiling.parts
    CHANNELS: tl.constexpr = H.value_block // PARTS
    KEY_AXIS: tl.constexpr = 0 if W.tiling.keys_first else 1
    # With few queries, threads and warps share a query's keys, and a sum in each step is costly.
    SUM_LATE: tl.constexpr = QUERIES <= 16
    RAW_SCORES: tl.constexpr = _scales_late(P) and not (P.softcap or P.alibi)
    if W.tiling.keys_first:
        weighted = tl.zeros([CHANNELS, QUERIES], tl.float32)
        zeros = tl.zeros([KEYS, QUERIES], tl.float32)
    else:
        weighted = tl.zeros([QUERIES, CHANNELS], tl.float32)
        zeros = tl.zeros([QUERIES, KEYS], tl.float32)
    table = pool.table + row.table_start
    ids = tile_ids(table, extra, span.first, span.end, P, W)  # in flight together with the queries
    queries = _load_queries(source, index, row, kv_head, first_query + tl.arange(0, QUERIES), P)
    clear_begin, clear_end = keys_all_see(span, queries.scoring, first_query, QUERIES, P)
    query_parts, sums = _dealt_out(queries.main, PARTS), (weighted,) * PARTS
    query_parts += (queries.tail,)
    if W.tiling.keys_first:  # inside the loop, Triton 3.9 would store them anew at each step
        query_parts = [tl.trans(tile) for tile in query_parts]
    maximum = tl.full([QUERIES], MINUS_INFINITY, tl.float32)
    totals = zeros if SUM_LATE else tl.zeros([QUERIES], tl.float32)
    largest_ids = tl.zeros_like(ids[0])
    if P.batch_invariant:
        empty = sums, maximum, tl.zeros_like(maximum)
        folded, top, edge, stored = empty, maximum, next_edge(row, span.first, P), 0
        totals = tl.zeros_like(tile_totals(zeros, KEY_AXIS, P))
        if P.window:
            ids = ids_from(ids, span.first, span.begin, W)

    for first in range(span.first, span.end, KEYS):
        if extra is not None:
            ids = (joined_ids(pool, extra, first + tl.arange(0, KEYS), ids[0]),)
        live = in_span(span, first, tl.arange(0, KEYS), P)
        if P.sparse:
            live &= is_listed(ids[0])
            ids = (tl.where(live, ids[0], 0),)
        for run in tl.static_range(len(ids)):
            largest_ids = tl.maximum(largest_ids, ids[run])
        readable = Pool(pool.key_cache, pool.value_cache, table, pages_left(pool, largest_ids, W))
        key_rows = tile_rows(
            pool.key_cache, pool.key_scales, readable, ids, first, KEY_FORMAT, P, W
        )
        value_rows = tile_rows(
            pool.value_cache, pool.value_scales, readable, ids, first, VALUE_FORMAT, P, W
        )
        # Carried by hand, the ids stay in registers and cost the pipeline no stage.
        own_ids, ids = ids, tile_ids(table, extra, first + KEYS, span.end, P, W)
        if is_v4(KEY_FORMAT):
            keys = (load_selected(pool, extra, own_ids[0], live, P),)
        else:
            keys = load_parts(key_rows, live, H.main_block, 0, KEY_FORMAT, P, W)
        if KEY_FORMAT.element.bytes == 1 and not _meets_fp16(P):
            keys = (in_plain_steps(keys[0].to(queries.main.dtype), KEY_FORMAT, P),)
        scores = zeros
        for part in tl.static_range(PARTS):
            scores = _score(query_parts[part], keys[part], scores, W)
        if H.tail_block:
            tail = load(key_rows[0][:, None], live[:, None], H.main_block, H.tail_block, KEY_FORMAT)
            tail = in_plain_steps(tail.to(queries.tail.dtype), KEY_FORMAT, P)
            scores = _score(query_parts[PARTS], tail, scores, W)
        logits = scores
        if not RAW_SCORES:
            logits = logits_of(scores, queries.scoring, first, tl.arange(0, KEYS), KEY_AXIS, P)
        # A branch costs a small tile more than a plain mask does.
        at_edge = (
            (first < clear_begin) | (first + KEYS > clear_end)
            if W.has_task_list or P.tree
            else True
        )
        if P.sparse:
            logits = tl.where(tl.expand_dims(live, 1 - KEY_AXIS), logits, MINUS_INFINITY)
        elif at_edge:
            logits = masked(logits, queries.scoring, span, first, tl.arange(0, KEYS), KEY_AXIS, P)

        previous = maximum
        if RAW_SCORES:
            top = tl.maximum(top, tl.max(logits, KEY_AXIS))
            maximum = tl.maximum(previous, top * queries.scoring.scale)
            factor, shift = factor_and_shift(top, queries.scoring.scale)
            decay = tl.exp2(previous - finite_or_zero(maximum))
            factor, shift = tl.expand_dims(factor, KEY_AXIS), tl.expand_dims(shift, KEY_AXIS)
            weights = tl.exp2(multiply_add(logits, factor, shift))
        else:
            maximum = tl.maximum(previous, tl.max(logits, KEY_AXIS))
            shift = finite_or_zero(maximum)
            decay = tl.exp2(previous - shift)
            weights = tl.exp2(logits - tl.expand_dims(shift, KEY_AXIS))
        if P.batch_invariant:
            added = tile_totals(weights, KEY_AXIS, P)
            totals = multiply_add(totals, tl.expand_dims(decay, KEY_AXIS), added)
        elif SUM_LATE:
            totals = totals * tl.expand_dims(decay, KEY_AXIS) + weights
        else:
            totals = totals * decay + tl.sum(weights, KEY_AXIS)

        if H.values_in_keys:
            values = keys
        else:
            values = load_parts(value_rows, live, H.value_block, 1 - KEY_AXIS, VALUE_FORMAT, P, W)
        sums = _add_values(sums, tl.expand_dims(decay, KEY_AXIS), weights, values, P, W)
        if P.batch_invariant:  # noqa: SIM102  # Triton compiles both sides of an `and`
            # A loop for each segment would drain the pipeline at its end.
            if (first + KEYS == edge) & (edge < span.end):
                folded = _fold_segment(folded, sums, maximum, totals, KEY_AXIS)
                sums, maximum, top, totals = empty[0], empty[1], empty[1], tl.zeros_like(totals)
                edge = next_edge(row, edge, P)
                if not W.has_task_list:  # noqa: SIM102
                    if slots.step > 0:
                        store_partials(
                            slots.partials, (_by_query(folded[0], W), folded[1], folded[2]),
                            slots.first + stored, slots.live, tl.arange(0, H.value_block), P,
                        )  # fmt: skip
                        folded, stored = empty, stored + slots.step

    if P.batch_invariant:
        sums, maximum, total = _fold_segment(folded, sums, maximum, totals, KEY_AXIS)
    else:
        total = tl.sum(totals, KEY_AXIS) if SUM_LATE else totals
    largest_id = tl.max(largest_ids) if W.run == 1 else largest_ids
    good = row.valid & is_known(pool, largest_id, P)
    total = tl.where(good, total, float("nan"))
    return _by_query(sums, W), maximum, total
