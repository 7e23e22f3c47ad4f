"""Loading a tile of queries, with all that its scores need."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...._kernels.softmax import LOG2_E
from ...._runtime.device.fp8 import load_scale
from ...kernels.masks import Scoring, first_position
from ...kernels.rows import Batch, Row, token_and_head
from .loop import Queries


class QuerySource(NamedTuple):
    query: tl.tensor
    k_scale: tl.tensor
    slopes: tl.tensor
    scale: tl.tensor
    k_factor: tl.tensor
    softcap: tl.tensor
    row_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    slopes_row_stride: tl.tensor


@triton.jit
def _load_channels(rows, FIRST: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    channels = FIRST + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + channels, channels < END, other=0)


@triton.jit
def load_queries(
    source: QuerySource,
    batch: Batch,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    P: tl.constexpr,
) -> Queries:
    queries = tl.minimum(queries, row.tokens * P.heads.group - 1)  # padding repeats the last query
    tokens, heads = token_and_head(queries, kv_head, P)
    offsets = (row.first_token + tokens).to(tl.int64) * source.token_stride
    offsets += index.to(tl.int64) * source.row_stride + heads.to(tl.int64) * source.head_stride
    main = _load_channels(source.query + offsets, 0, P.heads.main_block, P.key_format.channels)
    tail = main
    if P.heads.tail_block:
        tail = _load_channels(
            source.query + offsets, P.heads.main_block, P.heads.tail_block, P.key_format.channels
        )

    k_scale = load_scale(source.k_scale, kv_head, P.key_format.scale_stride, source.k_factor)
    scale = source.scale * k_scale
    scale = scale / source.softcap if P.softcap else scale * LOG2_E
    scales = tl.zeros(queries.shape, tl.float32) + scale
    if P.key_format.element.bytes == 1 and main.dtype == tl.bfloat16:
        # FP8 widens to fp16 far faster than to bf16. A power of two moves each query into fp16's
        # range, losing bits only from channels 2 ** 31 times smaller than its largest.
        largest = tl.max(tl.abs(main.to(tl.float32)), 1)
        if P.heads.tail_block:
            largest = tl.maximum(largest, tl.max(tl.abs(tail.to(tl.float32)), 1))
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) & 0xFF, 15)
        up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        main = (main.to(tl.float32) * up).to(tl.float16)
        tail = (tail.to(tl.float32) * up).to(tl.float16)
        scales *= ((exponent - 14) << 23).to(tl.float32, bitcast=True)

    slopes = scales
    if P.alibi:
        row_slopes = source.slopes + index.to(tl.int64) * source.slopes_row_stride
        slopes = tl.load(row_slopes + heads, row.length > 0, other=0).to(tl.float32) * LOG2_E
    positions = first_position(row, P) + tokens
    scoring = Scoring(scales, positions, slopes, batch.window, batch.lookahead, source.softcap)
    return Queries(main, tail, scoring)
