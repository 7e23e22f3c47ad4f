"""Attention for one token with eager's rounding points. Each dot adds in order, as cuBLAS does."""

import triton
import triton.language as tl

from .._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from .attention_tiles import (
    cache_rows,
    head_rows,
    load_cache,
    load_queries,
    masked_scores,
    mixed_values,
    place_of,
    scaled_values,
    store_result,
)
from .softmax import live_lengths, softmax_in_place, softmax_in_registers


@triton.jit(
    do_not_specialize=["length", "allowed_stride"], do_not_specialize_on_alignment=["allowed"]
)
def attend_short_rows(
    query,
    keys,
    values,
    allowed,
    sink,
    out,
    rotation,
    scale: float,
    softcap: float,
    softcap_inverse: float,
    value_scale: float,
    length: int,
    allowed_stride: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Everything in one launch, for at most `KEYS` keys. Each block of channels repeats the scores."""
    DTYPE: tl.constexpr = query.dtype.element_ty
    place = place_of(tl.program_id(0), V)
    positions = tl.arange(0, KEYS)
    first = tl.program_id(1) * CHANNELS
    channels = first + tl.arange(0, CHANNELS)
    if DEPENDENT:
        key_lines = cache_rows(keys, key_strides, place, positions) + first
        prefetch(key_lines, (positions < length) & (first < V.head_dim))
        prefetch(cache_rows(values, value_strides, place, positions) + first, positions < length)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)  # only now is the memory idle, for the next kernel's prefetch
    ring = None if rotation is None else tl.load(rotation).to(tl.int32)
    key_channels = tl.arange(0, V.key_block)
    key_tile = load_cache(
        keys, ring, key_strides, place, positions, length, key_channels, V.head_dim
    )
    value_tile = load_cache(
        values, ring, value_strides, place, positions, length, channels, V.value_dim
    )
    sinks = None if sink is None else tl.load(sink + place[2], place[3], other=0).to(tl.float32)
    queries = load_queries(query, query_strides, place, V)
    inside, masks = positions < length, place[0] * allowed_stride + positions
    mask = None if allowed is None else tl.load(allowed + masks, inside, other=0)
    scores = masked_scores(queries, key_tile, mask, inside, (scale, softcap, softcap_inverse), V)
    weights = softmax_in_registers(scores, sinks, length, DTYPE if V.round_shifted else tl.float32)
    result = tl.dot(weights.to(DTYPE), scaled_values(value_tile, value_scale, V))
    store_result(out, result, place, channels, V)


@triton.jit(
    do_not_specialize=["length", "allowed_stride"], do_not_specialize_on_alignment=["allowed"]
)
def attend_many_rows(
    query,
    keys,
    values,
    allowed,
    sink,
    out,
    scratch,
    rotation,
    filled,
    scale: float,
    softcap: float,
    softcap_inverse: float,
    value_scale: float,
    length: int,
    allowed_stride: tl.tensor,
    padded_length: int,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Everything in one launch, for rows that fill the card."""
    SHIFTED: tl.constexpr = query.dtype.element_ty if V.round_shifted else tl.float32
    place = place_of(tl.program_id(0), V)
    rows, live = head_rows(scratch, place, padded_length, V), place[3]
    wait_for_previous(DEPENDENT)
    ring = None if rotation is None else tl.load(rotation).to(tl.int32)
    end, padded_end = live_lengths(filled, length, padded_length)
    queries = load_queries(query, query_strides, place, V)
    tile = tl.arange(0, KEYS)
    masks = place[0] * allowed_stride + tile
    upcoming = tile if allowed is None else tl.load(allowed + masks, tile < end, other=0)
    for first in range(0, end, KEYS):
        positions, mask = first + tile, None if allowed is None else upcoming
        if allowed is not None:  # too small a load for Triton to pipeline
            upcoming = tl.load(allowed + masks + first + KEYS, positions + KEYS < end, other=0)
        key_tile = load_cache(
            keys, ring, key_strides, place, positions, end, tl.arange(0, V.key_block), V.head_dim
        )
        factors = scale, softcap, softcap_inverse
        scores = masked_scores(queries, key_tile, mask, positions < end, factors, V)
        tl.store(rows[:, None] + positions[None, :], scores, live[:, None])

    if DEPENDENT:  # the memory would idle during the softmax
        first_values = cache_rows(values, value_strides, place, tile)
        for line in tl.static_range(0, CHANNELS, 64):
            prefetch(first_values + line, (tile < end) & (line < V.value_dim))
    sinks = None if sink is None else tl.load(sink + place[2], live, other=0).to(tl.float32)
    softmax_in_place(rows, live, sinks, length, padded_end, SHIFTED)
    let_next_start(DEPENDENT)
    ends, channels = (end, padded_end), tl.arange(0, CHANNELS)
    result = mixed_values(
        rows, values, ring, value_strides, value_scale, place, ends, channels, V, KEYS
    )
    store_result(out, result, place, channels, V)


@triton.jit(
    do_not_specialize=["length", "allowed_stride"], do_not_specialize_on_alignment=["allowed"]
)
def score_keys(
    query,
    keys,
    allowed,
    scores,
    rotation,
    filled,
    scale: float,
    softcap: float,
    softcap_inverse: float,
    length: int,
    allowed_stride: tl.tensor,
    padded_length: int,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The first of three launches for longer rows. `padded_length` is a multiple of `KEYS`."""
    tiles = padded_length // KEYS
    place = place_of(tl.program_id(0) // tiles, V)
    first = tl.program_id(0) % tiles * KEYS
    positions = first + tl.arange(0, KEYS)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    if filled is not None:  # noqa: SIM102  # Triton evaluates both sides of an `and`
        if first >= tl.load(filled):
            return
    ring = None if rotation is None else tl.load(rotation).to(tl.int32)
    channels = tl.arange(0, V.key_block)
    key_tile = load_cache(keys, ring, key_strides, place, positions, length, channels, V.head_dim)
    queries = load_queries(query, query_strides, place, V)
    inside, masks = positions < length, place[0] * allowed_stride + positions
    mask = None if allowed is None else tl.load(allowed + masks, inside, other=0)
    result = masked_scores(queries, key_tile, mask, inside, (scale, softcap, softcap_inverse), V)
    rows = head_rows(scores, place, padded_length, V)
    tl.store(rows[:, None] + positions[None, :], result, place[3][:, None])


@triton.jit(do_not_specialize=["length"])
def mix_values(
    weights,
    values,
    out,
    rotation,
    filled,
    value_scale: float,
    length: int,
    padded_length: int,
    value_strides: tl.tuple,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The last of three launches."""
    BLOCKS: tl.constexpr = (V.value_dim + CHANNELS - 1) // CHANNELS
    place = place_of(tl.program_id(0) // BLOCKS, V)
    channels = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    rows = head_rows(weights, place, padded_length, V)
    wait_for_previous(DEPENDENT)
    ring = None if rotation is None else tl.load(rotation).to(tl.int32)
    let_next_start(DEPENDENT)
    ends = live_lengths(filled, length, padded_length)
    result = mixed_values(
        rows, values, ring, value_strides, value_scale, place, ends, channels, V, KEYS
    )
    store_result(out, result, place, channels, V)
