"""Which keys a query sees, and what becomes of its scores. Logits are in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import Batch, Row, queries_served
from .softmax import LOG2_E, MINUS_INFINITY

_TREE_BITS = tl.constexpr(64)


class Span(NamedTuple):
    """Keys of one row."""

    first: tl.tensor  # where the tiles start: `begin`, rounded down to a run or to a fixed tile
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
    first_new: tl.tensor  # the position of the row's first new token
    tokens: tl.tensor
    tree: tl.tensor  # points at the row's mask, a word for each token
    branches: tl.tensor  # each query's word


@triton.jit
def first_position(row: Row, P: tl.constexpr) -> tl.tensor:
    """Where the row's first new token stands among its keys."""
    return row.length - row.tokens if P.new_tokens_cached else row.length


@triton.jit
def keys_seen(
    batch: Batch, row: Row, query_tile: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> Span:
    """The keys that any query of the tile sees."""
    begin, end = row.first_key, row.length
    first_query, first_token = query_tile * W.tiling.queries, 0
    if P.several_tokens and not P.tree:
        first_token = first_query // P.heads.group
        end_token = (first_query + W.tiling.queries - 1) // P.heads.group + 1
        end_token = tl.minimum(end_token, row.tokens)
        end = tl.minimum(first_position(row, P) + end_token + batch.lookahead, end)
    if P.several_tokens or P.ragged:
        end = tl.where(first_query < queries_served(batch, row, P), end, 0)
    if P.window:
        begin = tl.maximum(first_position(row, P) + first_token + 1 - batch.window, begin)
    end = tl.maximum(begin, end)
    if P.batch_invariant:
        first = row.first_key + ((begin - row.first_key) & -W.tiling.keys)
        span = Span(tl.where(begin < end, first, end), begin, end)
    else:
        span = Span(tl.where(begin < end, begin & -W.run, end), begin, end)
    return span


@triton.jit
def keys_all_see(
    span: Span, scoring: Scoring, first_query: tl.tensor, QUERIES: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """The range of keys that need no mask for any of these queries."""
    begin, end = span.begin, scoring.first_new
    last_token = tl.minimum((first_query + QUERIES - 1) // P.heads.group, scoring.tokens - 1)
    if P.tree:  # no difference is clamped here; `key_tiles` says why
        last_token = scoring.tokens - 1
        end = tl.minimum(end + scoring.tokens, span.end + scoring.tokens) - scoring.tokens
    else:
        end = tl.minimum(end + first_query // P.heads.group + scoring.lookahead + 1, span.end)
    if P.window:
        after = scoring.first_new + last_token + 1
        begin = tl.maximum(after, begin + scoring.window) - scoring.window
    return begin, end


@triton.jit
def depth_in_tree(words: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """One less than the count of a word's bits, of the first `tokens`."""
    bits = words.to(tl.uint64) << (-tl.minimum(tokens, _TREE_BITS) + _TREE_BITS).to(tl.uint64)
    count = _ones(bits.to(tl.uint32)) + _ones((bits >> 32).to(tl.uint32))
    return tl.maximum(count - 1, 0)


@triton.jit
def _ones(bits: tl.tensor) -> tl.tensor:
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _key_places(scoring: Scoring, first: tl.tensor, keys: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The keys' positions less `first`. In a tree, a new token stands at its depth."""
    if P.tree:
        token = first + keys - scoring.first_new
        new = (token >= 0) & (token < scoring.tokens)
        depths = depth_in_tree(tl.load(scoring.tree + token, new, other=0), scoring.tokens)
        keys = tl.where(new, keys - token + depths, keys)
    return keys


@triton.jit
def _bits_from(words: tl.tensor, first: tl.tensor) -> tl.tensor:
    """32 bits of each word. Those before its bit 0 are zeros, and those past its end are any."""
    later = words >> tl.minimum(tl.maximum(first, 0), _TREE_BITS - 1)
    return (later << tl.minimum(tl.maximum(-first, 0), 32)).to(tl.int32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, where the series is exact to fp32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 32, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def in_span(span: Span, first: tl.tensor, keys: tl.tensor, P: tl.constexpr) -> tl.tensor:
    inside = keys < span.end - first
    if P.window or P.first_keys:
        inside &= keys >= span.begin - first
    return inside


@triton.jit
def logits_of(
    scores: tl.tensor,
    scoring: Scoring,
    first: tl.tensor,
    keys: tl.tensor,
    KEY_AXIS: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """Scale, cap and bias the scores of `keys`, which count from key `first`."""
    logits = scores * tl.expand_dims(scoring.scale, KEY_AXIS)
    if P.softcap:
        logits = _tanh(logits) * (scoring.softcap * LOG2_E)
    if P.alibi:
        places = tl.expand_dims(_key_places(scoring, first, keys, P), 1 - KEY_AXIS)
        distances = tl.abs(places - tl.expand_dims(scoring.positions - first, KEY_AXIS))
        logits -= tl.expand_dims(scoring.slopes, KEY_AXIS) * distances.to(tl.float32)
    return logits


@triton.jit
def masked(
    logits: tl.tensor,
    scoring: Scoring,
    span: Span,
    first: tl.tensor,
    keys: tl.tensor,
    KEY_AXIS: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    # A thread's columns of a dot differ from another's only in these bits. The rest is constant, so
    # tests of it take no register for each column.
    OWN_BITS: tl.constexpr = 6 if KEY_AXIS else 0
    columns = tl.expand_dims(keys, 1 - KEY_AXIS)
    constants, own = columns & ~OWN_BITS, columns & OWN_BITS
    positions = tl.expand_dims(scoring.positions - first, KEY_AXIS)
    if P.several_tokens:
        last = span.end - first - 1
        if not P.tree:
            last = tl.minimum(positions + scoring.lookahead, last)
        visible = constants <= last - own
        if P.first_keys or (P.tree and P.window):
            visible &= constants >= span.begin - first - own
    else:
        visible = in_span(span, first, columns, P)
    if P.tree:
        tokens = first - scoring.first_new + (constants & -32) + own
        hidden = _bits_from(~tl.expand_dims(scoring.branches, KEY_AXIS), tokens)
        visible &= hidden & (1 << (constants & 31)) == 0
    if P.window and P.several_tokens:
        places = tl.expand_dims(_key_places(scoring, first, keys, P), 1 - KEY_AXIS)
        visible &= places > positions - scoring.window
    return tl.where(visible, logits, MINUS_INFINITY)
