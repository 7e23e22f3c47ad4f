"""Where results go: finished ones to the output, and pieces of split rows to the scratch buffer.

The scratch buffer holds each partial result's weighted values, then each one's max logit and sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.fp8 import load_scale
from .softmax import LOG2_E, MINUS_INFINITY, finite_or_zero


class Output(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    sinks: tl.tensor
    v_scales: tl.tensor
    v_scale: tl.tensor
    row_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    row_tokens: tl.tensor


class Scratch(NamedTuple):
    buffer: tl.tensor
    partials: tl.tensor
    block_partials: tl.tensor  # what one worker's piece, or one batch-invariant row, may fill
    lane: tl.tensor
    lanes: tl.tensor


@triton.jit
def worker_block(worker: tl.tensor, starts_row: tl.tensor) -> tl.tensor:
    """A worker leaves at most two pieces: the end of one row and the start of another."""
    return 2 * worker + starts_row.to(tl.int32)


@triton.jit
def partial_pointers(
    scratch: Scratch, block: tl.tensor, within: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Where partial results have their statistics and their values."""
    if V.batch_invariant:
        block = block * V.heads.kv_heads + scratch.lane % V.heads.kv_heads
    else:
        block = block * scratch.lanes + scratch.lane
    index = block * scratch.block_partials + within
    values = scratch.buffer + index * V.heads.value_dim
    return scratch.buffer + scratch.partials * V.heads.value_dim + 2 * index, values


@triton.jit
def token_and_head(queries: tl.tensor, kv_head: tl.tensor, V: tl.constexpr) -> tl.tuple:
    unsigned = queries.to(tl.uint32)
    tokens = (
        (unsigned // V.heads.group).to(tl.int32) if V.several_tokens else tl.zeros_like(queries)
    )
    return tokens, kv_head * V.heads.group + (unsigned % V.heads.group).to(tl.int32)


@triton.jit
def finish(
    output: Output,
    state: tl.tuple,
    row: tl.tensor,
    first_token: tl.tensor,
    kv_head: tl.tensor,
    queries: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Add the sinks, normalise and store. A query that saw no key gives zeros and -inf."""
    weighted, maximum, total = state
    tokens, heads = token_and_head(queries, kv_head, V)
    tokens = (first_token + tokens).to(tl.int64)
    saw_nothing = total == 0
    factor = load_scale(output.v_scales, kv_head * V.v_scale_stride, output.v_scale)
    if V.sinks:
        sinks = tl.load(output.sinks + heads).to(tl.float32) * LOG2_E
        shift = finite_or_zero(tl.maximum(maximum, sinks))
        decay = tl.exp2(maximum - shift)
        total = total * decay + tl.exp2(sinks - shift)
        maximum = shift
        factor = factor * decay
    result = tl.where(saw_nothing[:, None], 0.0, weighted * (factor / total)[:, None])

    offsets = row.to(tl.int64) * output.row_stride + tokens * output.token_stride
    pointers = output.out + offsets + heads.to(tl.int64) * output.head_stride
    mask = live[:, None] & (channels < V.heads.value_dim)[None, :]
    tl.store(pointers[:, None] + channels[None, :], result, mask)
    if V.lse:
        lse = tl.where(saw_nothing, MINUS_INFINITY, (maximum + tl.log2(total)) * (1 / LOG2_E))
        if not V.ragged:
            tokens += row.to(tl.int64) * output.row_tokens
        tl.store(output.lse + tokens * (V.heads.kv_heads * V.heads.group) + heads, lse, live)
