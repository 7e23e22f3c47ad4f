"""Where results go: finished ones to the output, and those of pieces of rows to the scratch buffer.

A state is `(sum of p * v, max logit, sum of p)` for each query, with `p = 2 ** (logit - max logit)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.device.nvfp4 import WIDENED_UNIT
from .order import fold_statistics, fold_sums, scaled
from .pool import cache_scale
from .rows import Row, token_and_head
from .softmax import LOG2_E, MINUS_INFINITY, finite_or_zero, in_base_two

_LARGEST = tl.constexpr(3e38)


class Output(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    shared_lse: tl.tensor  # of the shared keys, whose result `out` holds
    sinks: tl.tensor
    v_scale: tl.tensor
    v_factor: tl.tensor
    row_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    row_tokens: tl.tensor


class Partials(NamedTuple):
    """The buffer holds each state's weighted values, then each one's max logit and sum."""

    buffer: tl.tensor
    size: tl.tensor


@triton.jit
def partial_pointers(partials: Partials, index: tl.tensor, P: tl.constexpr) -> tl.tuple:
    statistics = partials.buffer + partials.size * P.value_format.channels + 2 * index
    return statistics, partials.buffer + index * P.value_format.channels


@triton.jit
def store_partials(
    partials: Partials,
    state: tl.tuple,
    index: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    P: tl.constexpr,
) -> None:
    statistics, values = partial_pointers(partials, index, P)
    mask = live[:, None] & (channels < P.value_format.channels)[None, :]
    tl.store(values[:, None] + channels[None, :], state[0], mask)
    tl.store(statistics, state[1], live)
    tl.store(statistics + 1, state[2], live)


@triton.jit
def empty_state(QUERIES: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    maximum = tl.full([QUERIES], MINUS_INFINITY, tl.float32)
    return tl.zeros([QUERIES, CHANNELS], tl.float32), maximum, tl.zeros([QUERIES], tl.float32)


@triton.jit
def add_partials(
    state: tl.tuple,
    partials: Partials,
    index: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """`index` and `live` are `[pieces, queries]`."""
    sums, previous, total = state
    statistics, values = partial_pointers(partials, index, P)
    maxima = tl.load(statistics, live, other=MINUS_INFINITY)
    totals = tl.load(statistics + 1, live, other=0)
    mask = live[:, :, None] & (channels < P.value_format.channels)
    weighted = tl.load(values[:, :, None] + channels, mask, other=0)
    maximum = tl.maximum(previous, tl.max(maxima, 0))
    shift = finite_or_zero(maximum)
    decay, weights = tl.exp2(previous - shift), tl.exp2(maxima - shift)
    sums = sums * decay[:, None] + tl.sum(weighted * weights[:, :, None], 0)
    return sums, maximum, total * decay + tl.sum(totals * weights, 0)


@triton.jit
def folded_partials(
    partials: Partials,
    index: tl.tensor,
    step: tl.tensor,
    pieces: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    AT_ONCE: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The fold of each query's states, which lie `step` apart from its `index` on."""
    sums, maximum, total = empty_state(index.shape[0], channels.shape[0])
    # As columns, the statistics are loaded by each thread that needs them.
    state = sums, maximum[:, None], total[:, None]
    for first in range(0, pieces, AT_ONCE):
        states = ()
        for piece in tl.static_range(AT_ONCE):
            statistics, values = partial_pointers(
                partials, index[:, None] + (first + piece) * step, P
            )
            exists = live[:, None] & (first + piece < pieces)
            sums = tl.load(values + channels, exists & (channels < P.value_format.channels), 0)
            highest = tl.load(statistics, exists, MINUS_INFINITY)
            states += ((sums, highest, tl.load(statistics + 1, exists, 0)),)
        for piece in tl.static_range(AT_ONCE):
            maxima, totals, decay, weight = fold_statistics(state, states[piece])
            state = fold_sums(state[0], decay, states[piece][0], weight), maxima, totals
    return state[0], tl.max(state[1], 1), tl.sum(state[2], 1)


@triton.jit
def _with_logit(maximum: tl.tensor, total: tl.tensor, logit: tl.tensor) -> tl.tuple:
    """The new maximum and total, the old terms' decay, and the new one's weight."""
    shift = finite_or_zero(tl.maximum(maximum, logit))
    decay, weight = tl.exp2(maximum - shift), tl.exp2(logit - shift)
    return shift, total * decay + weight, decay, weight


@triton.jit
def _store_lse(
    lse,
    offsets: tl.tensor,
    maximum: tl.tensor,
    total: tl.tensor,
    saw_nothing: tl.tensor,
    live: tl.tensor,
    P: tl.constexpr,
) -> None:
    NOTHING: tl.constexpr = float("inf") if P.keys_lse else MINUS_INFINITY
    if P.largest_logits:
        offsets *= 2
        tl.store(lse + offsets + 1, tl.where(total == total, maximum * (1 / LOG2_E), total), live)
    value = tl.where(saw_nothing, NOTHING, (maximum + tl.log2(total)) * (1 / LOG2_E))
    tl.store(lse + offsets, value, live)


@triton.jit
def out_pointers(
    output: Output,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """And their mask."""
    tokens, heads = token_and_head(queries, kv_head, P)
    offsets = (row.first_token + tokens).to(tl.int64) * output.token_stride
    offsets += index.to(tl.int64) * output.row_stride + heads.to(tl.int64) * output.head_stride
    mask = live[:, None] & (channels < P.value_format.channels)[None, :]
    return (output.out + offsets)[:, None] + channels[None, :], mask


@triton.jit
def normalised(
    output: Output,
    state: tl.tuple,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """The result, with the shared keys and the sinks. This stores its LSE. No key gives 0 and -inf."""
    weighted, maximum, total = state
    tokens, heads = token_and_head(queries, kv_head, P)
    tokens = (row.first_token + tokens).to(tl.int64)
    if not P.ragged:
        tokens += index.to(tl.int64) * output.row_tokens
    lse_offsets = tokens * (P.heads.kv_heads * P.heads.group) + heads

    factor = cache_scale(output.v_scale, kv_head, P.value_format.scale_stride, output.v_factor)
    if P.value_format.layout == "nvfp4":
        factor *= WIDENED_UNIT
    if P.shared_lse:
        earlier = tl.load(
            output.shared_lse + lse_offsets, live & (row.first_key > 0), MINUS_INFINITY
        )
        maximum, total, decay, weight = _with_logit(maximum, total, in_base_two(earlier))
        pointers, mask = out_pointers(output, index, row, kv_head, queries, live, channels, P)
        before = tl.load(pointers, mask & (row.first_key > 0), other=0).to(tl.float32)
        weighted = weighted * (factor * decay)[:, None] + before * weight[:, None]
        factor = 1.0
    saw_nothing = total == 0
    if P.keys_lse:
        _store_lse(output.lse, lse_offsets, maximum, total, saw_nothing, live, P)
    if P.sinks:
        sinks = in_base_two(tl.load(output.sinks + heads).to(tl.float32))
        if P.keys_lse:  # FlashMLA lets an infinite sink take all the weight
            sinks = tl.where(sinks > _LARGEST, _LARGEST, sinks)
        maximum, total, decay, _ = _with_logit(maximum, total, sinks)
        factor = factor * decay
    if P.lse and not P.keys_lse:
        _store_lse(output.lse, lse_offsets, maximum, total, saw_nothing, live, P)
    factors = tl.where(saw_nothing, 0.0, factor / total)[:, None]
    if P.batch_invariant:  # a masked key may have changed the sign of a zero
        result = scaled(weighted, factors) + 0.0
    else:
        result = weighted * factors
    return result


@triton.jit
def finish(
    output: Output,
    state: tl.tuple,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    P: tl.constexpr,
) -> None:
    result = normalised(output, state, index, row, kv_head, queries, live, channels, P)
    pointers, mask = out_pointers(output, index, row, kv_head, queries, live, channels, P)
    tl.store(pointers, result, mask)
