"""Attention for one token with eager's rounding points. Each dot adds in order, as cuBLAS does."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from .exact import rounded
from .softmax import MINUS_INFINITY, live_lengths, softmax_in_registers


@triton.jit
def _place(index: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The batch row, the KV head, a block of its query heads, and which of those exist."""
    BLOCKS: tl.constexpr = (V.group + V.head_block - 1) // V.head_block
    members = index % BLOCKS * V.head_block + tl.arange(0, V.head_block)
    kv_head = (index // BLOCKS % V.kv_heads).to(tl.int64)
    row = (index // (BLOCKS * V.kv_heads)).to(tl.int64)
    return row, kv_head, kv_head * V.group + members, members < V.group


@triton.jit
def load_rows(rows, live: tl.tensor, channels: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(rows[:, None] + channels[None, :], live[:, None] & (channels < end), other=0)


@triton.jit
def _cache_rows(cache, strides: tl.tuple, place: tl.tuple, slots: tl.tensor) -> tl.tensor:
    return cache + place[0] * strides[0] + place[1] * strides[1] + slots.to(tl.int64) * strides[2]


@triton.jit
def _load_cache(
    cache,
    rotation,
    strides: tl.tuple,
    place: tl.tuple,
    positions: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """With a `rotation`, the cache is a ring whose oldest key lies there: at 0 until it is full."""
    stored = positions
    if rotation is not None:
        stored += rotation
        stored = tl.where(stored < length, stored, stored - length)
    return load_rows(_cache_rows(cache, strides, place, stored), positions < length, channels, DIM)


@triton.jit
def scaled_scores(
    queries: tl.tensor, key_tile: tl.tensor, factors: tl.tuple, CAPPED: tl.constexpr
) -> tl.tensor:
    DTYPE: tl.constexpr = queries.dtype
    scale, softcap, softcap_inverse = factors
    scores = rounded(rounded(tl.dot(queries, tl.trans(key_tile)), DTYPE) * scale, DTYPE)
    if CAPPED:
        scores = rounded(libdevice.tanh(rounded(scores * softcap_inverse, DTYPE)), DTYPE)
        scores = rounded(scores * softcap, DTYPE)
    return scores


@triton.jit
def _scores(
    query,
    query_strides: tl.tuple,
    key_tile: tl.tensor,
    allowed,
    allowed_stride: tl.tensor,
    place: tl.tuple,
    positions: tl.tensor,
    length: tl.tensor,
    factors: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """Masked scores in fp32, and -inf past the length."""
    DTYPE: tl.constexpr = query.dtype.element_ty
    row, _, heads, live = place
    rows = query + row * query_strides[0] + heads * query_strides[1]
    queries = load_rows(rows, live, tl.arange(0, V.key_block), V.head_dim)
    if allowed is not None:
        mask = tl.load(allowed + row * allowed_stride + positions, positions < length, other=0)
    scores = scaled_scores(queries, key_tile, factors, V.softcap)
    if allowed is not None:
        if V.additive_mask:
            bias = mask.to(tl.float32)
        else:
            bias = tl.where(mask, 0.0, V.lowest)
            # Triton gives a dot that it traces to an 8-bit load a wider operand layout, which
            # reorders the sum. It cannot trace through this reduction, which changes no value.
            bias = tl.max(tl.join(bias, bias), 1)
        scores = rounded(scores + bias[None, :], DTYPE)
    return tl.where((positions < length)[None, :], scores, MINUS_INFINITY)


@triton.jit
def _scaled(value_tile: tl.tensor, value_scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.scaled_values:
        value_tile = (value_tile.to(tl.float32) * value_scale).to(value_tile.dtype)
    return value_tile


@triton.jit
def _store_result(
    out, result: tl.tensor, place: tl.tuple, channels: tl.tensor, V: tl.constexpr
) -> None:
    row, _, heads, live = place
    rows = out + (row * (V.kv_heads * V.group) + heads) * V.value_dim
    tl.store(rows[:, None] + channels[None, :], result, live[:, None] & (channels < V.value_dim))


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
    place = _place(tl.program_id(0), V)
    positions = tl.arange(0, KEYS)
    first = tl.program_id(1) * CHANNELS
    channels = first + tl.arange(0, CHANNELS)
    if DEPENDENT:
        key_lines = _cache_rows(keys, key_strides, place, positions) + first
        prefetch(key_lines, (positions < length) & (first < V.head_dim))
        prefetch(_cache_rows(values, value_strides, place, positions) + first, positions < length)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)  # only now is the memory idle, for the next kernel's prefetch
    ring = None if rotation is None else tl.load(rotation).to(tl.int32)
    key_channels = tl.arange(0, V.key_block)
    key_tile = _load_cache(
        keys, ring, key_strides, place, positions, length, key_channels, V.head_dim
    )
    value_tile = _load_cache(
        values, ring, value_strides, place, positions, length, channels, V.value_dim
    )
    sinks = None if sink is None else tl.load(sink + place[2], place[3], other=0).to(tl.float32)
    factors = (scale, softcap, softcap_inverse)
    scores = _scores(
        query,
        query_strides,
        key_tile,
        allowed,
        allowed_stride,
        place,
        positions,
        length,
        factors,
        V,
    )
    weights = softmax_in_registers(scores, sinks, length, DTYPE if V.round_shifted else tl.float32)
    result = tl.dot(weights.to(DTYPE), _scaled(value_tile, value_scale, V))
    _store_result(out, result, place, channels, V)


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
    place = _place(tl.program_id(0) // tiles, V)
    first = tl.program_id(0) % tiles * KEYS
    positions = first + tl.arange(0, KEYS)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    if filled is not None:  # noqa: SIM102  # Triton evaluates both sides of an `and`
        if first >= tl.load(filled):
            return
    ring = None if rotation is None else tl.load(rotation).to(tl.int32)
    channels = tl.arange(0, V.key_block)
    key_tile = _load_cache(keys, ring, key_strides, place, positions, length, channels, V.head_dim)
    factors = (scale, softcap, softcap_inverse)
    result = _scores(
        query,
        query_strides,
        key_tile,
        allowed,
        allowed_stride,
        place,
        positions,
        length,
        factors,
        V,
    )
    row, _, heads, live = place
    rows = scores + (row * (V.kv_heads * V.group) + heads) * padded_length
    tl.store(rows[:, None] + positions[None, :], result, live[:, None])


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
    """The last of three launches: one accumulator takes all the keys, in order."""
    BLOCKS: tl.constexpr = (V.value_dim + CHANNELS - 1) // CHANNELS
    place = _place(tl.program_id(0) // BLOCKS, V)
    row, _, heads, live = place
    channels = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    rows = weights + (row * (V.kv_heads * V.group) + heads) * padded_length
    wait_for_previous(DEPENDENT)
    ring = None if rotation is None else tl.load(rotation).to(tl.int32)
    let_next_start(DEPENDENT)
    end, padded_end = live_lengths(filled, length, padded_length)
    result = tl.zeros((heads.shape[0], CHANNELS), tl.float32)
    for first in range(0, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        weight_tile = load_rows(rows, live, positions, padded_end)
        value_tile = _load_cache(
            values, ring, value_strides, place, positions, end, channels, V.value_dim
        )
        result = tl.dot(weight_tile, _scaled(value_tile, value_scale, V), result)
    _store_result(out, result, place, channels, V)
