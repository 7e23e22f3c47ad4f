"""Where a row's queries lie, and all else that their scores need."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.device.nvfp4 import WIDENED_UNIT
from .masks import Scoring, depth_in_tree, first_position
from .pool import cache_scale
from .rows import Row, token_and_head
from .softmax import LOG2_E

SOURCE_INTEGERS = ["pages", "slopes_row_stride", "tree_row_stride"]  # they must cause no compile


class QuerySource(NamedTuple):
    query: tl.tensor
    rope_query: tl.tensor
    k_scale: tl.tensor
    slopes: tl.tensor
    tree: tl.tensor
    scale: tl.tensor
    k_factor: tl.tensor
    softcap: tl.tensor
    window: tl.tensor
    lookahead: tl.tensor
    strides: tl.tuple  # between rows, tokens and heads
    rope_strides: tl.tuple
    slopes_row_stride: tl.tensor
    tree_row_stride: tl.tensor
    q_scale: tl.tensor = None


@triton.jit
def _place(row: Row, kv_head: tl.tensor, queries: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Padding repeats the row's last query."""
    return token_and_head(tl.minimum(queries, row.tokens * P.heads.group - 1), kv_head, P)


@triton.jit
def _offsets(place: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return place[1] * strides[1] + (place[0] * strides[0] + place[2] * strides[2])


@triton.jit
def query_rows(
    source: QuerySource,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """Where channel 0 lies: for the main block of channels, and for the tail."""
    tokens, heads = _place(row, kv_head, queries, P)
    place = index.to(tl.int64), (row.first_token + tokens).to(tl.int64), heads.to(tl.int64)
    main = source.query + _offsets(place, source.strides)
    tail = main
    if P.rope_apart:
        tail = source.rope_query + (_offsets(place, source.rope_strides) - P.heads.main_block)
    return main, tail


@triton.jit
def head_scale(source: QuerySource, kv_head: tl.tensor, P: tl.constexpr) -> tl.tensor:
    k_scale = cache_scale(source.k_scale, kv_head, P.key_format.scale_stride, source.k_factor)
    scale = source.scale * k_scale
    if source.q_scale is not None:
        scale *= cache_scale(source.q_scale, kv_head, P.q_scale_stride, 1.0)
    if P.key_format.layout == "nvfp4":
        scale *= WIDENED_UNIT
    return scale / source.softcap if P.softcap else scale * LOG2_E


@triton.jit
def into_fp16_range(largest: tl.tensor) -> tl.tuple:
    """A power of two for each query, from its largest magnitude, and the inverse.

    FP8 widens to fp16 far faster than to bf16. This loses bits only from channels 2 ** 31 times
    smaller than the largest.
    """
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) & 0xFF, 15)
    up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    return up, ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scoring_of(
    source: QuerySource,
    index: tl.tensor,
    row: Row,
    kv_head: tl.tensor,
    queries: tl.tensor,
    scales: tl.tensor,
    P: tl.constexpr,
) -> Scoring:
    tokens, heads = _place(row, kv_head, queries, P)
    slopes, tree, branches, depths = scales, index, tokens, tokens
    if P.alibi:
        row_slopes = source.slopes + index.to(tl.int64) * source.slopes_row_stride
        slopes = tl.load(row_slopes + heads, row.length > 0, other=0).to(tl.float32) * LOG2_E
    if P.tree:
        tree = source.tree + index.to(tl.int64) * source.tree_row_stride + row.first_token
        branches = tl.load(tree + tokens)
        depths = depth_in_tree(branches, row.tokens)
    first_new = first_position(row, P)
    return Scoring(
        scales, first_new + depths, slopes, source.window, source.lookahead, source.softcap,
        first_new, row.tokens, tree, branches,
    )  # fmt: skip
