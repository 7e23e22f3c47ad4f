"""The online softmax that every option and both schedules share. Logits are in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.dependent_launch import prefetch
from .._runtime.fp8 import decode_fp8

LOG2_E = tl.constexpr(1.4426950408889634)
MINUS_INFINITY = tl.constexpr(float("-inf"))


class Pool(NamedTuple):
    """One KV head of the caches."""

    key_cache: tl.tensor
    value_cache: tl.tensor
    table: tl.tensor
    pages: tl.tensor


class Queries(NamedTuple):
    main: tl.tensor
    tail: tl.tensor  # the channels past the largest power of two
    scale: tl.tensor
    positions: tl.tensor
    slopes: tl.tensor


@triton.jit
def finite_or_zero(maximum: tl.tensor) -> tl.tensor:
    """What to subtract from logits, since -inf minus -inf would be NaN."""
    return tl.where(maximum == MINUS_INFINITY, 0.0, maximum)


@triton.jit
def load_channels(rows, FIRST: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    channels = FIRST + tl.arange(0, BLOCK)[None, :]
    if FIRST + BLOCK > END:
        tile = tl.load(rows[:, None] + channels, channels < END, other=0)
    else:
        tile = tl.load(rows[:, None] + channels)
    return tile


@triton.jit
def _load_cache(
    rows, FIRST: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    tile = load_channels(rows, FIRST, BLOCK, END)
    if V.heads.fp8:
        tile = decode_fp8(tile, V.e5m2, V.native_fp8)
    return tile


@triton.jit
def _look_up(
    pool: Pool, table, keys: tl.tensor, end: tl.tensor, V: tl.constexpr, CACHE: tl.constexpr
) -> tl.tuple:
    """Pointers to the keys' K and V rows. Clamping costs far fewer instructions than masking.

    Keys past the end repeat the last one, and a bad page id becomes the pool's last page.
    """
    keys = tl.minimum(keys, end - 1).to(tl.uint32)
    pages = tl.load(table + keys // V.page_size, cache_modifier=CACHE).to(tl.uint32)
    pages = tl.minimum(pages, (pool.pages - 1).to(tl.uint32)).to(tl.int64)
    offsets = (keys % V.page_size).to(tl.int64)
    key_rows = pool.key_cache + (pages * V.key_page_stride + offsets * V.key_token_stride)
    value_rows = pool.value_cache + (pages * V.value_page_stride + offsets * V.value_token_stride)
    return key_rows, value_rows


@triton.jit
def _find_bad_pages(pool: Pool, table, begin: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Flags, of which one is set if any page id is bad. This also brings the ids into the L1."""
    BLOCK: tl.constexpr = 64 * V.tiling.warps
    bad = tl.zeros([BLOCK], tl.int1)
    end_page = tl.where(begin < end, (end - 1) // V.page_size + 1, 0)
    for first in tl.range(begin // V.page_size, end_page, BLOCK, num_stages=1):
        columns = first + tl.arange(0, BLOCK)
        pages = tl.load(table + columns, columns < end_page, other=0)
        bad |= (pages < 0) | (pages >= pool.pages)
    return bad


@triton.jit
def _prefetch_rows(rows, live: tl.tensor, DIM: tl.constexpr, V: tl.constexpr) -> None:
    LINE: tl.constexpr = V.tiling.line // (1 if V.heads.fp8 else 2)
    for channel in tl.static_range(0, DIM, LINE):
        prefetch(rows + channel, live)


@triton.jit
def prefetch_keys(
    pool: Pool, table_start: tl.tensor, begin: tl.tensor, end: tl.tensor, V: tl.constexpr
) -> None:
    if begin < end:
        keys = begin + tl.arange(0, V.tiling.prefetched_keys)
        key_rows, value_rows = _look_up(pool, pool.table + table_start, keys, end, V, ".cg")
        _prefetch_rows(key_rows, keys < end, V.heads.head_dim, V)
        if not V.heads.values_in_keys:
            _prefetch_rows(value_rows, keys < end, V.heads.value_dim, V)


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
def attend(
    queries: Queries,
    pool: Pool,
    table_start: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    lookahead: tl.tensor,
    softcap: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Each query's `(sum of p * v, max logit, sum of p)` over the keys from `begin` to `end`.

    Here `p = 2 ** (logit - max logit)`. A page id outside the pool makes the sum of p NaN.
    """
    QUERIES: tl.constexpr = V.tiling.queries
    KEYS: tl.constexpr = V.tiling.keys
    CHANNELS: tl.constexpr = V.heads.value_block
    KEY_AXIS: tl.constexpr = 0 if V.tiling.keys_first else 1
    QUERY_AXIS: tl.constexpr = 1 - KEY_AXIS
    # With few queries the warps share the keys, and a sum in each step would need a barrier.
    SUM_LATE: tl.constexpr = QUERIES <= 16
    if V.tiling.keys_first:
        weighted = tl.zeros([CHANNELS, QUERIES], tl.float32)
        zeros = tl.zeros([KEYS, QUERIES], tl.float32)
    else:
        weighted = tl.zeros([QUERIES, CHANNELS], tl.float32)
        zeros = tl.zeros([QUERIES, KEYS], tl.float32)
    maximum = tl.full([QUERIES], MINUS_INFINITY, tl.float32)
    totals = zeros if SUM_LATE else tl.zeros([QUERIES], tl.float32)
    table = pool.table + table_start
    bad_pages = _find_bad_pages(pool, table, begin, end, V)

    for first in range(begin, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        key_rows, value_rows = _look_up(pool, table, keys, end, V, "")
        key_tile = _load_cache(key_rows, 0, V.heads.main_block, V.heads.head_dim, V)
        logits = _score(queries.main, key_tile, zeros, V)
        if V.heads.tail_block:
            tail = _load_cache(key_rows, V.heads.main_block, V.heads.tail_block, V.heads.head_dim, V)
            logits = _score(queries.tail, tail, logits, V)

        logits *= tl.expand_dims(queries.scale, KEY_AXIS)
        if V.softcap:
            logits = _tanh(logits) * (softcap * LOG2_E)
        visible = tl.expand_dims(keys, QUERY_AXIS) < end
        ahead = tl.expand_dims(keys, QUERY_AXIS) - tl.expand_dims(queries.positions, KEY_AXIS)
        if V.alibi:
            logits -= tl.expand_dims(queries.slopes, KEY_AXIS) * tl.abs(ahead).to(tl.float32)
        if V.several_tokens:
            last = tl.minimum(queries.positions + lookahead, end - 1)
            visible = tl.expand_dims(keys, QUERY_AXIS) <= tl.expand_dims(last, KEY_AXIS)
            if V.window:
                visible &= ahead > -window
        logits = tl.where(visible, logits, MINUS_INFINITY)

        previous = maximum
        maximum = tl.maximum(previous, tl.max(logits, KEY_AXIS))
        shift = finite_or_zero(maximum)
        decay = tl.exp2(previous - shift)
        weights = tl.exp2(logits - tl.expand_dims(shift, KEY_AXIS))
        if SUM_LATE:
            totals = totals * tl.expand_dims(decay, KEY_AXIS) + weights
        else:
            totals = totals * decay + tl.sum(weights, KEY_AXIS)

        if V.heads.values_in_keys:
            value_tile = key_tile
        else:
            value_tile = _load_cache(value_rows, 0, V.heads.value_block, V.heads.value_dim, V)
        weighted *= tl.expand_dims(decay, KEY_AXIS)
        if V.tiling.keys_first:
            weighted = tl.dot(tl.trans(value_tile), weights.to(value_tile.dtype), weighted)
        else:
            weighted = tl.dot(weights.to(value_tile.dtype), value_tile, weighted)

    total = tl.sum(totals, KEY_AXIS) if SUM_LATE else totals
    total = tl.where(tl.max(bad_pages.to(tl.int32)) > 0, float("nan"), total)
    if V.tiling.keys_first:
        weighted = tl.trans(weighted)
    return weighted, maximum, total
