"""Where results go: finished ones to the output, and pieces of split rows to the scratch buffer.

The scratch buffer holds a record for each row that may be split, then each partial result's
(max logit, sum of p), then their weighted values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime.fp8 import load_scale
from ..heuristics import RECORD_WORDS
from .softmax import LOG2_E, MINUS_INFINITY, finite_or_zero

_RECORD_WORDS = tl.constexpr(RECORD_WORDS)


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
    records: tl.tensor
    partials: tl.tensor
    block_partials: tl.tensor  # what one worker's piece, or one batch-invariant row, may fill


class Record(NamedTuple):
    """What the merge needs to know of a split row."""

    pieces: tl.tensor
    origin: tl.tensor  # the worker with the first piece; if batch-invariant, the row in the launch
    row: tl.tensor
    first_token: tl.tensor
    queries: tl.tensor  # in this query tile


@triton.jit
def _record_pointer(scratch: Scratch, index: tl.tensor, lane: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    words = scratch.buffer.to(tl.pointer_type(tl.int32))
    return words + (index * lanes + lane) * _RECORD_WORDS


@triton.jit
def store_record(
    scratch: Scratch, index: tl.tensor, lane: tl.tensor, lanes: tl.tensor, record: Record
) -> None:
    words = _record_pointer(scratch, index, lane, lanes)
    for field in tl.static_range(len(record)):
        tl.store(words + field, record[field])


@triton.jit
def load_record(scratch: Scratch, index: tl.tensor, lane: tl.tensor, lanes: tl.tensor) -> Record:
    words = _record_pointer(scratch, index, lane, lanes)
    return Record(
        tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3), tl.load(words + 4)
    )


@triton.jit
def partial_pointers(
    scratch: Scratch,
    record: Record,
    piece: tl.tensor,
    query: tl.tensor,
    lane: tl.tensor,
    lanes: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """The statistics and the values of partial results; `piece` or `query` is a vector."""
    if V.batch_invariant:
        index = (record.origin * lanes + lane) * scratch.block_partials + piece * record.queries
    else:
        # A worker leaves at most two pieces: the end of one row and the start of another.
        block = 2 * (record.origin + piece) + (piece == 0).to(tl.int32)
        index = (block * lanes + lane) * scratch.block_partials
    index += query
    statistics = scratch.buffer + scratch.records * _RECORD_WORDS
    values = statistics + tl.cdiv(scratch.partials, 16) * 32
    return statistics + 2 * index, values + index * V.heads.value_dim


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
    tokens = (first_token + queries // V.heads.group).to(tl.int64)
    heads = kv_head * V.heads.group + queries % V.heads.group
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
