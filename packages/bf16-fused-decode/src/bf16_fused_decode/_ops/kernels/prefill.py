"""Causal attention for many tokens with eager's bits, in memory that is linear in the text.

Eager rounds each weight after dividing it by its row's sum, so no pass can be saved by rescaling:
one finds the maximum, one the sum, and one mixes the values. Each computes the scores anew.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .attention_tiles import scaled_scores
from .exact import fold_by_halves, rounded
from .pages import load_rows
from .softmax import MINUS_INFINITY


@triton.jit
def _scores(row: tl.tuple, positions: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Masked scores in fp32, and -inf past the stored keys."""
    queries, places, keys, key_stride, is_token, stored, window, factors = row
    exists = positions < stored
    rows = keys + positions.to(tl.int64) * key_stride
    key_tile = load_rows(rows, exists, tl.arange(0, V.key_block), V.head_dim)
    scores = scaled_scores(queries, key_tile, factors, V.softcap)
    # Padding counts as lying after every query.
    key_places = tl.where(tl.load(is_token + positions, exists, other=0) != 0, positions, stored)
    visible = (places[:, None] - key_places[None, :]).to(tl.uint32) < window.to(tl.uint32)
    hidden = tl.where(exists, V.lowest, MINUS_INFINITY)[None, :]
    if queries.dtype == tl.float16:  # whose lowest value does not swallow every score
        hidden = rounded(scores + hidden, tl.float16)
    return tl.where(visible, scores, hidden)


@triton.jit
def _row_sums(
    row: tl.tuple,
    maximum: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """In the order of ATen's softmax over `length` keys, by taking one of its warps at a time."""
    ROUND: tl.constexpr = V.lanes * V.vector
    lanes = tl.arange(0, 32)
    vectors_end = 0
    if V.vector > 1:
        vectors_end = length - length % ROUND if V.scalar_tail else length
    totals = tl.zeros((maximum.shape[0], 32), tl.float32)
    for warp in range(tl.minimum(V.lanes // 32, tl.cdiv(end, 32))):
        sums = tl.zeros(totals.shape, tl.float32)
        if V.vector > 1:
            base = warp * 32 * V.vector
            rounds = tl.cdiv(tl.maximum(tl.minimum(end, vectors_end) - base, 0), ROUND)
            for step in range(start // ROUND * V.vector, rounds * V.vector):
                positions = step // V.vector * ROUND + base + lanes * V.vector + step % V.vector
                scores = _scores(row, positions, V)
                sums += tl.where(positions < vectors_end, libdevice.exp(scores - maximum), 0.0)
        if V.vector == 1 or V.scalar_tail:
            singles = tl.maximum(start // V.lanes * V.lanes, vectors_end) + warp * 32
            for first in range(singles, end, V.lanes):
                sums += libdevice.exp(_scores(row, first + lanes, V) - maximum)
        totals = tl.where(lanes[None, :] == warp, fold_by_halves(sums)[:, None], totals)
    return fold_by_halves(totals)[:, None]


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
    factors = (scale, softcap, softcap_inverse)
    row = (queries, places, keys, key_strides[2], is_token, stored, window, factors)

    # A query of padding may see no key. Eager then spreads its weight over the whole cache.
    padded = tl.min((tl.load(is_token + places, live, other=1) != 0).to(tl.int32)) == 0
    start = tl.where(
        padded, 0, tl.maximum(past + first_token + 1 - window, first_key) // KEYS * KEYS
    )
    end = tl.where(padded, stored, tl.minimum(past + first_token + QUERIES, stored))

    maxima = tl.full((QUERIES, KEYS), V.lowest, tl.float32)
    for first in range(start, end, KEYS):
        maxima = tl.maximum(maxima, _scores(row, first + tl.arange(0, KEYS), V))
    maximum = tl.max(maxima, 1)[:, None]
    unstored = (length - stored).to(tl.float32) * libdevice.exp(V.lowest - maximum)
    total = _row_sums(row, maximum, start, end, length, V) + unstored
    inverse = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)

    channels = tl.arange(0, CHANNELS)
    result = tl.zeros((QUERIES, CHANNELS), tl.float32)
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        weights = _divided(libdevice.exp(_scores(row, positions, V) - maximum), total, inverse)
        value_rows = values + positions.to(tl.int64) * value_strides[2]
        value_tile = load_rows(value_rows, positions < stored, channels, V.value_dim)
        result = tl.dot(weights.to(queries.dtype), value_tile, result)
    out += ((earlier + indices) * V.heads + head)[:, None] * V.value_dim
    tl.store(out + channels[None, :], result, live[:, None] & (channels < V.value_dim))
