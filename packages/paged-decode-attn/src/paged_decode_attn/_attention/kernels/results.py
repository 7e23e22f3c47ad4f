"""Where results go: finished ones to the output, and pieces of split rows to the scratch buffer.

The scratch buffer holds each partial result's weighted values, then each one's max logit and sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._kernels.softmax import LOG2_E, MINUS_INFINITY, finite_or_zero
from ..._runtime.device.fp8 import load_scale
from .rows import token_and_head


class Output(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    sinks: tl.tensor
    v_scale: tl.tensor
    v_factor: tl.tensor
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
    scratch: Scratch, block: tl.tensor, within: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """Where partial results have their statistics and their values."""
    if P.batch_invariant:
        block = block * P.heads.kv_heads + scratch.lane % P.heads.kv_heads
    else:
        block = block * scratch.lanes + scratch.lane
    index = block * scratch.block_partials + within
    values = scratch.buffer + index * P.value_format.channels
    return scratch.buffer + scratch.partials * P.value_format.channels + 2 * index, values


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
    P: tl.constexpr,
) -> None:
    """Add the sinks, normalise and store. A query that saw no key gives zeros and -inf."""
    weighted, maximum, total = state
    tokens, heads = token_and_head(queries, kv_head, P)
    tokens = (first_token + tokens).to(tl.int64)
    saw_nothing = total == 0
    factor = load_scale(output.v_scale, kv_head, P.value_format.scale_stride, output.v_factor)
    if P.sinks:
        sinks = tl.load(output.sinks + heads).to(tl.float32) * LOG2_E
        shift = finite_or_zero(tl.maximum(maximum, sinks))
        decay = tl.exp2(maximum - shift)
        total = total * decay + tl.exp2(sinks - shift)
        maximum = shift
        factor = factor * decay
    result = tl.where(saw_nothing[:, None], 0.0, weighted * (factor / total)[:, None])

    offsets = row.to(tl.int64) * output.row_stride + tokens * output.token_stride
    pointers = output.out + offsets + heads.to(tl.int64) * output.head_stride
    mask = live[:, None] & (channels < P.value_format.channels)[None, :]
    tl.store(pointers[:, None] + channels[None, :], result, mask)
    if P.lse:
        lse = tl.where(saw_nothing, MINUS_INFINITY, (maximum + tl.log2(total)) * (1 / LOG2_E))
        if not P.ragged:
            tokens += row.to(tl.int64) * output.row_tokens
        tl.store(output.lse + tokens * (P.heads.kv_heads * P.heads.group) + heads, lse, live)
