"""Attention for one token with eager's rounding points. Each dot adds in order, as cuBLAS does."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from ..._runtime.device.relocation import relocated
from .attention_tiles import (
    head_rows,
    load_queries,
    masked_scores,
    mixed_values,
    place_of,
    scaled_values,
    store_result,
    store_scores,
)
from .pages import is_key, key_rows, load_rows, look_up, wait_for_span
from .softmax import softmax_in_place, softmax_in_registers

_SIZES = ["length", "allowed_stride", "span_stride"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["allowed"])
def attend_short_rows(
    query, keys, values, allowed, sink, out, address, table, holes, spans,
    scale: float, softcap: float, softcap_inverse: float, value_scale: float,
    length: int, allowed_stride: tl.tensor, span_stride: int,
    query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple,
    V: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Everything in one launch, for at most `KEYS` keys. Each block of channels repeats the scores."""
    DTYPE: tl.constexpr = query.dtype.element_ty
    place = place_of(tl.program_id(0), V)
    positions = tl.arange(0, KEYS)
    first = tl.program_id(1) * CHANNELS
    channels = first + tl.arange(0, CHANNELS)
    keys, values = relocated(keys, values, address)
    span = wait_for_span(spans, span_stride, place[0], None, length, False)
    entries = look_up(table, holes, span, positions)
    live = is_key(table, entries, span, positions)
    key_sources = key_rows(keys, key_strides, place, table, entries, span, positions)
    value_sources = key_rows(values, value_strides, place, table, entries, span, positions)
    if DEPENDENT:
        prefetch(key_sources + first, live & (first < V.head_dim))
        prefetch(value_sources + first, live)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)  # only now is the memory idle, for the next kernel's prefetch
    key_tile = load_rows(key_sources, live, tl.arange(0, V.key_block), V.head_dim)
    value_tile = load_rows(value_sources, live, channels, V.value_dim)
    sinks = None if sink is None else tl.load(sink + place[2], place[3], other=0).to(tl.float32)
    queries = load_queries(query, query_strides, place, V)
    masks = place[0] * allowed_stride + positions
    mask = None if allowed is None else tl.load(allowed + masks, live, other=0)
    scores = masked_scores(queries, key_tile, mask, live, (scale, softcap, softcap_inverse), V)
    weights = softmax_in_registers(scores, sinks, length, DTYPE if V.round_shifted else tl.float32)
    result = tl.dot(weights.to(DTYPE), scaled_values(value_tile, value_scale, V))
    store_result(out, result, place, channels, V)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["allowed"])
def attend_many_rows(
    query, keys, values, allowed, sink, out, scratch, filled, address, table, holes, spans,
    scale: float, softcap: float, softcap_inverse: float, value_scale: float,
    length: int, allowed_stride: tl.tensor, span_stride: int, padded_length: int,
    query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple,
    V: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Everything in one launch, for rows that fill the card."""
    SHIFTED: tl.constexpr = query.dtype.element_ty if V.round_shifted else tl.float32
    place = place_of(tl.program_id(0), V)
    rows, live = head_rows(scratch, place, padded_length, V), place[3]
    keys, values = relocated(keys, values, address)
    span = wait_for_span(spans, span_stride, place[0], filled, length, DEPENDENT)
    store_scores(
        rows, load_queries(query, query_strides, place, V), keys, key_strides, table, holes,
        None if allowed is None else allowed + place[0] * allowed_stride,
        place, span, span.begin, KEYS, (scale, softcap, softcap_inverse), V, KEYS,
    )  # fmt: skip
    if DEPENDENT:  # the memory would idle during the softmax
        tile = span.begin + tl.arange(0, KEYS)
        entries = look_up(table, holes, span, tile)
        first_values = key_rows(values, value_strides, place, table, entries, span, tile)
        for line in tl.static_range(0, CHANNELS, 64):
            prefetch(first_values + line, (tile < span.end) & (line < V.value_dim))
    sinks = None if sink is None else tl.load(sink + place[2], live, other=0).to(tl.float32)
    softmax_in_place(rows, live, sinks, span, SHIFTED)
    let_next_start(DEPENDENT)
    channels = tl.arange(0, CHANNELS)
    result = mixed_values(
        rows, values, value_strides, table, holes, value_scale, place, span, channels, V, KEYS
    )
    store_result(out, result, place, channels, V)


@triton.jit(do_not_specialize=[*_SIZES, "splits"], do_not_specialize_on_alignment=["allowed"])
def score_keys(
    query, keys, allowed, scores, filled, address, table, holes, spans,
    scale: float, softcap: float, softcap_inverse: float,
    length: int, allowed_stride: tl.tensor, span_stride: int, padded_length: int, splits: int,
    query_strides: tl.tuple, key_strides: tl.tuple,
    V: tl.constexpr, KEYS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The first of three launches for longer rows. So many `splits` take a row's tiles in turn."""
    places = tl.num_programs(0) // splits
    place = place_of(tl.program_id(0) % places, V)
    let_next_start(DEPENDENT)
    keys = relocated(keys, keys, address)[0]
    span = wait_for_span(spans, span_stride, place[0], filled, length, DEPENDENT)
    first = span.begin + tl.program_id(0) // places * KEYS
    if first < span.end:
        store_scores(
            head_rows(scores, place, padded_length, V), load_queries(query, query_strides, place, V),
            keys, key_strides, table, holes,
            None if allowed is None else allowed + place[0] * allowed_stride,
            place, span, first, splits * KEYS, (scale, softcap, softcap_inverse), V, KEYS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["length", "span_stride"])
def mix_values(
    weights, keys, values, out, filled, address, table, holes, spans, value_scale: float,
    length: int, span_stride: int, padded_length: int, value_strides: tl.tuple,
    V: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The last of three launches."""
    BLOCKS: tl.constexpr = (V.value_dim + CHANNELS - 1) // CHANNELS
    place = place_of(tl.program_id(0) // BLOCKS, V)
    channels = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    rows = head_rows(weights, place, padded_length, V)
    values = relocated(keys, values, address)[1]
    span = wait_for_span(spans, span_stride, place[0], filled, length, DEPENDENT)
    let_next_start(DEPENDENT)
    result = mixed_values(
        rows, values, value_strides, table, holes, value_scale, place, span, channels, V, KEYS
    )
    store_result(out, result, place, channels, V)
