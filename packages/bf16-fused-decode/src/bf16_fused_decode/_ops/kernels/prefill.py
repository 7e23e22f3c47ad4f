"""Causal attention for many tokens with eager's bits, in memory that is linear in the text.

Eager rounds each weight after dividing it by its row's sum, so no pass can be saved by rescaling:
one finds the maximum, one the sum, and one mixes the values. Each computes the scores anew.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .attention_tiles import scaled_scores
from .exact import fold_by_halves, rounded
from .pages import load_rows
from .softmax import MINUS_INFINITY


class Block(NamedTuple):
    """Some queries of one head, and their keys."""

    queries: tl.tensor
    places: tl.tensor
    keys: tl.tensor
    key_stride: tl.tensor
    is_token: tl.tensor
    stored: tl.tensor
    window: tl.tensor
    factors: tl.tuple
    clear_begin: tl.tensor  # each query sees all keys from here ...
    clear_end: tl.tensor  # ... up to here


@triton.jit
def _products(block: Block, positions: tl.tensor, V: tl.constexpr) -> tl.tensor:
    rows = block.keys + positions.to(tl.int64) * block.key_stride
    key_tile = load_rows(rows, positions < block.stored, tl.arange(0, V.key_block), V.head_dim)
    return tl.dot(block.queries, tl.trans(key_tile))


@triton.jit
def _visible(block: Block, positions: tl.tensor) -> tl.tensor:
    flags = tl.load(block.is_token + positions, positions < block.stored, other=0)
    key_places = tl.where(flags != 0, positions, block.stored)  # padding lies after every query
    return (block.places[:, None] - key_places[None, :]).to(tl.uint32) < block.window.to(tl.uint32)


@triton.jit
def _scores(
    block: Block, first: tl.tensor, stride: tl.tensor, KEYS: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Masked scores in fp32, and -inf past the stored keys."""
    DTYPE: tl.constexpr = block.queries.dtype
    positions = first + stride * tl.arange(0, KEYS)
    products = _products(block, positions, V)
    if V.exact_scale:
        scores = rounded(products, DTYPE) * block.factors[0]
    else:
        scores = scaled_scores(products, block.factors, DTYPE, V.softcap)
    if (first < block.clear_begin) | (first + stride * KEYS > block.clear_end):
        hidden = tl.where(positions < block.stored, V.lowest, MINUS_INFINITY)[None, :]
        if tl.float16 == DTYPE:  # whose lowest value does not swallow every score
            hidden = rounded(scores + hidden, tl.float16)
        scores = tl.where(_visible(block, positions), scores, hidden)
    return scores


@triton.jit
def _row_maxima(block: Block, start: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tensor:
    KEYS: tl.constexpr = V.keys
    maxima = tl.full((V.queries, KEYS), MINUS_INFINITY, tl.float32)
    for first in range(start, end, KEYS):
        if V.monotonic:  # so the largest product makes the largest score
            positions = first + tl.arange(0, KEYS)
            scores = _products(block, positions, V)
            if (first < block.clear_begin) | (first + KEYS > block.clear_end):
                scores = tl.where(_visible(block, positions), scores, MINUS_INFINITY)
        else:
            scores = _scores(block, first, 1, KEYS, V)
        maxima = tl.maximum(maxima, scores)
    maximum = tl.max(maxima, 1)
    if V.monotonic:
        maximum = scaled_scores(maximum, block.factors, block.queries.dtype, False)
    return tl.maximum(maximum, V.lowest)[:, None]


@triton.jit
def _tiles_of_lanes(
    lane: tl.tensor, start: tl.tensor, end: tl.tensor, vectors_end: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """How many the lanes from this one on take by vectors, and in all. Each takes one at least."""
    ROUND: tl.constexpr = V.lanes * V.vector
    reach = tl.minimum(end, vectors_end) - start // ROUND * ROUND - lane * V.vector
    by_vectors = tl.cdiv(tl.maximum(reach, 0), ROUND) * V.vector
    singles = end - tl.maximum(start // V.lanes * V.lanes, vectors_end) - lane
    return by_vectors, tl.maximum(by_vectors + tl.cdiv(tl.maximum(singles, 0), V.lanes), 1)


@triton.jit
def _row_sums(
    block: Block,
    maximum: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """In the order of ATen's softmax over `length` keys, by taking a few of its warps at a time.

    One loop serves them all, since each new one would drain the pipeline.
    """
    QUERIES: tl.constexpr = V.queries
    ROUND: tl.constexpr = V.lanes * V.vector
    LANES: tl.constexpr = min(V.lanes, V.keys)
    WARPS: tl.constexpr = LANES // 32
    vectors_end = end * 0
    if V.vector > 1:
        vectors_end = length - length % ROUND if V.scalar_tail else length
    first_lanes = tl.arange(0, V.lanes // LANES) * LANES
    counts = _tiles_of_lanes(first_lanes, start, end, vectors_end, V)[1]
    totals = tl.zeros((QUERIES, 32), tl.float32)
    sums, lane, step = tl.zeros((QUERIES, LANES), tl.float32), end * 0, end * 0
    for _ in range(tl.sum(tl.where(first_lanes < end, counts, 0))):
        by_vectors, count = _tiles_of_lanes(lane, start, end, vectors_end, V)
        first = tl.maximum(start // V.lanes * V.lanes, vectors_end) + lane
        first, stride = first + (step - by_vectors) * V.lanes, 1
        if V.vector > 1:
            in_vector = (
                (start // ROUND + step // V.vector) * ROUND + lane * V.vector + step % V.vector
            )
            first = tl.where(step < by_vectors, in_vector, first)
            stride = tl.where(step < by_vectors, V.vector, 1)
        is_last, warp = step == count - 1, lane // 32
        lane, step = tl.where(is_last, lane + LANES, lane), tl.where(is_last, 0, step + 1)
        sums += libdevice.exp(_scores(block, first, stride, LANES, V) - maximum)
        if V.lanes > 32:  # noqa: SIM102  # Triton compiles both sides of an `and`
            if is_last:
                folded = fold_by_halves(sums.reshape(QUERIES * WARPS, 32)).reshape(
                    QUERIES, 1, WARPS
                )
                spread = tl.broadcast_to(folded, QUERIES, 32 // WARPS, WARPS).reshape(QUERIES, 32)
                totals = tl.where(
                    tl.arange(0, 32)[None, :] // WARPS * WARPS == warp, spread, totals
                )
                sums = tl.zeros_like(sums)
    return fold_by_halves(totals if V.lanes > 32 else sums)[:, None]


@triton.jit
def _after_last_padding(is_token, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    latest = tl.zeros([1024], tl.int32)
    for first in range(start, end, 1024):
        positions = first + tl.arange(0, 1024)
        flags = tl.load(is_token + positions, positions < end, other=1)
        latest = tl.where(flags == 0, positions + 1, latest)
    return tl.maximum(tl.max(latest), start)


@triton.jit
def _divided(terms: tl.tensor, total: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """True division, by one correction of the product with a correctly rounded inverse."""
    guess = terms * inverse
    return tl.fma(
        tl.fma(guess, tl.broadcast_to(-total, terms.shape), terms),
        tl.broadcast_to(inverse, terms.shape),
        guess,
    )


@triton.jit(
    do_not_specialize=[
        "tokens",
        "past",
        "window",
        "length",
        "skipped",
        "span_stride",
        "is_token_stride",
    ],
    do_not_specialize_on_alignment=["is_token"],
)
def attend_prompt(
    query,
    keys,
    values,
    is_token,
    bounds,
    spans,
    out,
    scale: float,
    softcap: float,
    softcap_inverse: float,
    tokens: int,
    past: int,
    window: int,
    length: int,
    skipped: int,
    span_stride: int,
    is_token_stride: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program serves a block of one head's queries. The blocks with most keys come first."""
    QUERIES: tl.constexpr = V.queries
    KEYS: tl.constexpr = V.keys
    CHANNELS: tl.constexpr = V.value_block
    blocks = tl.cdiv(tokens, QUERIES)
    every_head = tl.num_programs(0) // blocks
    first_token = (blocks - 1 - tl.program_id(0) // every_head) * QUERIES
    batch = (tl.program_id(0) % every_head // V.heads).to(tl.int64)
    head = (tl.program_id(0) % V.heads).to(tl.int64)
    if bounds is None:
        query += batch * query_strides[0]
        earlier, first_key = batch * tokens, 0
    else:
        earlier = tl.load(bounds + batch).to(tl.int64)
        tokens = tl.load(bounds + batch + 1) - earlier.to(tl.int32)
        query += earlier * query_strides[2]
        past = tl.load(spans + batch + 2 * span_stride) - skipped - tokens
        first_key = tl.maximum(tl.load(spans + batch + span_stride) - skipped, 0)
    if first_token >= tokens:
        return
    indices = first_token + tl.arange(0, QUERIES)
    live, places, stored = indices < tokens, past + indices, past + tokens
    query += head * query_strides[1]
    keys += batch * key_strides[0] + head // V.group * key_strides[1]
    values += batch * value_strides[0] + head // V.group * value_strides[1]
    is_token += batch * is_token_stride
    rows = query + indices.to(tl.int64) * query_strides[2]
    queries = load_rows(rows, live, tl.arange(0, V.key_block), V.head_dim)

    # A query of padding may see no key. Eager then spreads its weight over the whole cache.
    padded = tl.min((tl.load(is_token + places, live, other=1) != 0).to(tl.int32)) == 0
    start = tl.where(
        padded, 0, tl.maximum(past + first_token + 1 - window, first_key) // KEYS * KEYS
    )
    end = tl.where(padded, stored, tl.minimum(past + first_token + QUERIES, stored))

    last_place = past + first_token + QUERIES - 1
    block = Block(
        queries, places, keys, key_strides[2], is_token, stored, window,
        (scale, softcap, softcap_inverse),
        tl.maximum(_after_last_padding(is_token, start, end), last_place + 1 - window),
        past + first_token + 1,
    )  # fmt: skip
    maximum = _row_maxima(block, start, end, V)
    unstored = (length - stored).to(tl.float32) * libdevice.exp(V.lowest - maximum)
    total = _row_sums(block, maximum, start, end, length, V) + unstored
    inverse = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)

    channels = tl.arange(0, CHANNELS)
    result = tl.zeros((QUERIES, CHANNELS), tl.float32)
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        weights = _divided(
            libdevice.exp(_scores(block, first, 1, KEYS, V) - maximum), total, inverse
        )
        value_rows = values + positions.to(tl.int64) * value_strides[2]
        value_tile = load_rows(value_rows, positions < stored, channels, V.value_dim)
        result = tl.dot(weights.to(queries.dtype), value_tile, result)
    out += ((earlier + indices) * V.heads + head)[:, None] * V.value_dim
    tl.store(out + channels[None, :], result, live[:, None] & (channels < V.value_dim))
