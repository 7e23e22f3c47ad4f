"""Rotate a block of a token's heads and, in its first block, write its row of the cache."""

import triton
import triton.language as tl

from .._runtime.device import formats
from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .._runtime.device.fp8 import load_scale
from .._runtime.device.rows import load_rows, store_rows
from .._runtime.device.v4 import is_v4, store_v4, with_rope


@triton.jit
def _load_pairs(rows, live: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Each channel, and the one that it rotates with."""
    own = load_rows(rows, live, S.rope, S.rope_block)
    if S.interleaved:
        even, odd = tl.split(own.reshape(own.shape[0], S.rope_block // 2, 2))
        partners = tl.interleave(odd, even)
    else:
        channels = tl.arange(0, S.rope_block)[None, :]
        across = tl.where(channels < S.rope // 2, channels + S.rope // 2, channels - S.rope // 2)
        partners = tl.load(rows + across, live & (channels < S.rope))
    return own, partners


@triton.jit
def _load_turns(table, known: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Each channel's cosine, and the sine that its partner is multiplied by."""
    channels = tl.arange(0, S.rope_block)[None, :]
    if S.interleaved:
        pairs, first = channels // 2, channels % 2 == 0
    else:
        pairs, first = channels % (S.rope // 2), channels < S.rope // 2
    known &= channels < S.rope
    cos = tl.where(known, tl.load(table + pairs, known).to(tl.float32), float("nan"))
    sin = tl.load(table + S.rope // 2 + pairs, known, other=0).to(tl.float32)
    return cos, sin * tl.where(first, -1.0, 1.0)


@triton.jit
def _rotated(pairs: tl.tuple, turns: tl.tuple) -> tl.tensor:
    wide = pairs[0].to(tl.float32) * turns[0] + pairs[1].to(tl.float32) * turns[1]
    return wide.to(pairs[0].dtype)


@triton.jit
def _norm_factor(values: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    wide = tl.where(tl.arange(0, values.shape[1])[None, :] < WIDTH, values.to(tl.float32), 0.0)
    mean = tl.div_rn(tl.sum(wide * wide, 1, keep_dims=True), WIDTH * 1.0)
    return tl.div_rn(1.0, tl.sqrt_rn(mean + eps))


@triton.jit
def _normed(values: tl.tensor, weights: tl.tensor, factor: tl.tensor) -> tl.tensor:
    rounded = (values.to(tl.float32) * factor).to(values.dtype)
    return (rounded.to(tl.float32) * weights.to(tl.float32)).to(values.dtype)


@triton.jit(
    do_not_specialize=["count", "capacity", "table_rows"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def rotate_and_write(
    q_pe, latent, k_pe, positions, cos_sin, cache, slots, norm_weight, out, scale,
    eps: float, factor: float, count: int, capacity: tl.tensor, table_rows: tl.tensor,
    table_stride: tl.tensor, latent_stride: tl.tensor, rope_stride: tl.tensor,
    query_strides: tl.tuple, out_strides: tl.tuple,
    F: tl.constexpr, S: tl.constexpr, HEADS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = max((S.heads + HEADS - 1) // HEADS, 1)
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    heads = (block * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    column = token + tl.zeros([1, 1], tl.int64)
    writes = (block == 0) & (column < count)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    position = tl.load(positions + token).to(tl.int64)
    slot = tl.load(slots + column, writes, other=-1).to(tl.int64)
    query_rows = q_pe + token * query_strides[0] + heads * query_strides[1]
    queries = _load_pairs(query_rows, heads < S.heads, S)
    keys = _load_pairs(k_pe + column * rope_stride, writes, S)
    latents = load_rows(latent + column * latent_stride, writes, S.rank, S.rank_block)
    if norm_weight is not None:
        weights = load_rows(norm_weight, writes, S.rank, S.rank_block)
        if is_v4(F):
            rope_weights = _load_pairs(norm_weight + S.rank, writes, S)
    divisor = load_scale(scale, count, 0, factor)
    known = (position >= 0) & (position < table_rows)
    turns = _load_turns(cos_sin + position * table_stride, known, S)

    if block == 0:
        kept, row = known & (slot >= 0) & (slot < capacity), cache + formats.slot_offsets(slot, F)
        if is_v4(F):
            if norm_weight is not None:
                norm = _norm_factor(with_rope(latents, keys[0]), eps, F.channels)
                latents = _normed(latents, weights, norm)
                keys = (
                    _normed(keys[0], rope_weights[0], norm),
                    _normed(keys[1], rope_weights[1], norm),
                )
            whole = with_rope(latents, _rotated(keys, turns)).to(tl.float32)
            store_v4(row, slot % F.page_size, whole, kept, F)
        else:
            if norm_weight is not None:
                latents = _normed(latents, weights, _norm_factor(latents, eps, S.rank))
            formats.store(row, latents, kept, divisor, 0, S.rank, F)
            formats.store(row, _rotated(keys, turns), kept, divisor, S.rank, F.channels, F)
    out_rows = out + token * out_strides[0] + heads * out_strides[1]
    store_rows(out_rows, _rotated(queries, turns), heads < S.heads, S.rope)
