"""What the attention kernels share. `V` is an `_ops.attention._Variant`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .exact import rounded
from .pages import Span, is_key, key_rows, load_rows, look_up, padded_end
from .softmax import MINUS_INFINITY


@triton.jit
def place_of(index: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The batch row, the KV head, a block of its query heads, and which of those exist."""
    BLOCKS: tl.constexpr = (V.group + V.head_block - 1) // V.head_block
    members = index % BLOCKS * V.head_block + tl.arange(0, V.head_block)
    kv_head = (index // BLOCKS % V.kv_heads).to(tl.int64)
    row = (index // (BLOCKS * V.kv_heads)).to(tl.int64)
    return row, kv_head, kv_head * V.group + members, members < V.group


@triton.jit
def scaled_scores(
    products: tl.tensor, factors: tl.tuple, DTYPE: tl.constexpr, CAPPED: tl.constexpr
) -> tl.tensor:
    scale, softcap, softcap_inverse = factors
    scores = rounded(rounded(products, DTYPE) * scale, DTYPE)
    if CAPPED:
        scores = rounded(libdevice.tanh(rounded(scores * softcap_inverse, DTYPE)), DTYPE)
        scores = rounded(scores * softcap, DTYPE)
    return scores


@triton.jit
def load_queries(query, strides: tl.tuple, place: tl.tuple, V: tl.constexpr) -> tl.tensor:
    rows = query + place[0] * strides[0] + place[2] * strides[1]
    return load_rows(rows, place[3], tl.arange(0, V.key_block), V.head_dim)


@triton.jit
def masked_scores(
    queries: tl.tensor,
    key_tile: tl.tensor,
    mask,
    inside: tl.tensor,
    factors: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """Masked scores in fp32, and -inf for the keys that are not `inside` the row."""
    scores = scaled_scores(tl.dot(queries, tl.trans(key_tile)), factors, queries.dtype, V.softcap)
    if mask is not None:
        if V.additive_mask:
            bias = mask.to(tl.float32)
        else:
            bias = tl.where(mask, 0.0, V.lowest)
            # Triton gives a dot that it traces to an 8-bit load a wider operand layout, which
            # reorders the sum. It cannot trace through this reduction, which changes no value.
            bias = tl.max(tl.join(bias, bias), 1)
        scores = rounded(scores + bias[None, :], queries.dtype)
    return tl.where(inside[None, :], scores, MINUS_INFINITY)


@triton.jit
def scaled_values(value_tile: tl.tensor, value_scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.scaled_values:
        value_tile = (value_tile.to(tl.float32) * value_scale).to(value_tile.dtype)
    return value_tile


@triton.jit
def head_rows(buffer, place: tl.tuple, length: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where the place's heads start in a contiguous `[B, Hq, length]`."""
    return buffer + (place[0] * (V.kv_heads * V.group) + place[2]) * length


@triton.jit
def store_scores(
    rows, queries: tl.tensor, keys, key_strides: tl.tuple, table, holes, allowed,
    place: tl.tuple, span: Span, first: tl.tensor, step: tl.tensor, factors: tl.tuple,
    V: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Those of the tiles from `first` on, `step` keys apart. `allowed` is the row's."""
    tile, channels = tl.arange(0, KEYS), tl.arange(0, V.key_block)
    entries = look_up(table, holes, span, first + tile)
    upcoming = (
        tile if allowed is None else tl.load(allowed + first + tile, first + tile < span.end, 0)
    )
    for start in range(first, span.end, step):
        positions, mask = start + tile, None if allowed is None else upcoming
        live = is_key(table, entries, span, positions)
        sources = key_rows(keys, key_strides, place, table, entries, span, positions)
        entries = look_up(table, holes, span, positions + step)
        if allowed is not None:  # too small a load for Triton to pipeline
            upcoming = tl.load(allowed + positions + step, positions + step < span.end, 0)
        key_tile = load_rows(sources, live, channels, V.head_dim)
        scores = masked_scores(queries, key_tile, mask, live, factors, V)
        stored = place[3][:, None] & (positions < padded_end(span))[None, :]
        tl.store(rows[:, None] + positions[None, :], scores, stored)


@triton.jit
def mixed_values(
    weight_rows, values, value_strides: tl.tuple, table, holes, value_scale: tl.tensor,
    place: tl.tuple, span: Span, channels: tl.tensor, V: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One accumulator takes all the keys, in order."""
    result = tl.zeros((weight_rows.shape[0], channels.shape[0]), tl.float32)
    entries = look_up(table, holes, span, span.begin + tl.arange(0, KEYS))
    for first in range(span.begin, span.end, KEYS):
        positions = first + tl.arange(0, KEYS)
        live = is_key(table, entries, span, positions)
        sources = key_rows(values, value_strides, place, table, entries, span, positions)
        entries = look_up(table, holes, span, positions + KEYS)
        weight_tile = load_rows(weight_rows, place[3], positions, padded_end(span))
        value_tile = load_rows(sources, live, channels, V.value_dim)
        result = tl.dot(weight_tile, scaled_values(value_tile, value_scale, V), result)
    return result


@triton.jit
def store_result(
    out, result: tl.tensor, place: tl.tuple, channels: tl.tensor, V: tl.constexpr
) -> None:
    rows, live = head_rows(out, place, V.value_dim, V), place[3]
    tl.store(rows[:, None] + channels[None, :], result, live[:, None] & (channels < V.value_dim))
