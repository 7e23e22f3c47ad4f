"""A batch's rows, as its index tensors give them.

A row's queries for one KV head are its (token, head in the group) pairs, in that order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..checks import LONGEST_ROW

_LONGEST_ROW = tl.constexpr(LONGEST_ROW)
# The kernels' names for a `Batch`'s integers and tensors, none of which may cause a compile.
BATCH_INTEGERS = [
    *("rows", "tokens", "table_stride", "table_width", "table_height", "window", "lookahead"),
    *("tree_width", "fewest_tokens", "most_tokens", "restart_cost", "extra_width"),
]
BATCH_TENSORS = [
    "seq_lens",
    "cu_seqlens_q",
    "page_indptr",
    "table_rows",
    "first_keys",
    "extra_counts",
]


class Batch(NamedTuple):
    seq_lens: tl.tensor
    cu_seqlens_q: tl.tensor
    page_indptr: tl.tensor
    table_rows: tl.tensor
    first_keys: tl.tensor
    rows: tl.tensor
    tokens: tl.tensor  # of each row, or of the whole batch if ragged
    table_stride: tl.tensor
    table_width: tl.tensor
    table_height: tl.tensor
    window: tl.tensor
    lookahead: tl.tensor
    tree_width: tl.tensor
    fewest_tokens: tl.tensor  # this launch serves the rows with so many new tokens ...
    most_tokens: tl.tensor  # ... or up to so many
    restart_cost: tl.tensor  # of starting a row, in key tiles
    extra_counts: tl.tensor = None  # of the lists of a sparse call's extra cache
    extra_width: tl.tensor = None


class Row(NamedTuple):
    length: tl.tensor
    first_key: tl.tensor  # those before are padding, or were served together with other rows'
    first_token: tl.tensor
    tokens: tl.tensor
    table_start: tl.tensor
    valid: tl.tensor


@triton.jit
def token_bounds(first: tl.tensor, last: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The first token and the count, inside the query."""
    first = tl.minimum(tl.maximum(first, 0), tokens).to(tl.int32)
    return first, tl.minimum(tl.maximum(last, first), tokens).to(tl.int32) - first


@triton.jit
def read_row(batch: Batch, index: tl.tensor, P: tl.constexpr, CACHE: tl.constexpr) -> Row:
    """One row or a vector of rows. A row with a bad length or bad bounds has length 0."""
    real = index < batch.rows
    if P.has_lengths:
        length = tl.load(batch.seq_lens + index, real, other=0, cache_modifier=CACHE)
    else:
        length = tl.where(real, batch.table_width, 0)
    source, listed = index, real
    if P.table_rows:
        source = tl.load(batch.table_rows + index, real, other=0, cache_modifier=CACHE)
        listed &= (source >= 0) & (source < batch.table_height)
    if P.flat_table:
        start = tl.load(batch.page_indptr + source, listed, other=0, cache_modifier=CACHE)
        end = tl.load(batch.page_indptr + source + 1, listed, other=0, cache_modifier=CACHE)
        pages = tl.where((start >= 0) & (start <= end) & (end <= batch.table_width), end - start, 0)
        table_start = start.to(tl.int64)
    else:
        pages = tl.where(listed, batch.table_width, 0) if P.table_rows else batch.table_width
        table_start = source.to(tl.int64) * batch.table_stride
    capacity = pages.to(tl.int64) * (1 if P.sparse else P.key_format.page_size)
    valid = length <= tl.minimum(capacity, _LONGEST_ROW)
    first_token = index * 0
    if P.ragged:
        first = tl.load(batch.cu_seqlens_q + index, real, other=0, cache_modifier=CACHE)
        last = tl.load(batch.cu_seqlens_q + index + 1, real, other=0, cache_modifier=CACHE)
        valid &= (first >= 0) & (last <= batch.tokens)
        first_token, tokens = token_bounds(first, last, batch.tokens)
        if P.tree:
            valid &= (tokens <= batch.tree_width) | (length <= 0)
    else:
        tokens = first_token + (batch.tokens if P.several_tokens else 1)
    if P.extra_format is not None:
        more = tl.where(real, batch.extra_width, 0)
        if batch.extra_counts is not None:
            more = tl.load(batch.extra_counts + index, real, other=0, cache_modifier=CACHE)
        valid &= more <= batch.extra_width
        length = tl.maximum(length, 0) + tl.maximum(more, 0)
    length = tl.where(valid, tl.maximum(length, 0), 0).to(tl.int32)
    first_key = index * 0
    if P.first_keys:
        given = tl.load(batch.first_keys + index, real, other=0, cache_modifier=CACHE)
        first_key = tl.minimum(tl.maximum(given, 0), length).to(tl.int32)
    return Row(length, first_key, first_token, tokens, table_start, valid)


@triton.jit
def queries_served(batch: Batch, row: Row, P: tl.constexpr) -> tl.tensor:
    """How many of the row's queries are this kernel's: all or, if another family takes them, none."""
    queries = row.tokens * P.heads.group
    if P.ragged:
        ours = (row.tokens >= batch.fewest_tokens) & (row.tokens <= batch.most_tokens)
        queries = tl.where(ours, queries, 0)
    return queries


@triton.jit
def token_and_head(queries: tl.tensor, kv_head: tl.tensor, P: tl.constexpr) -> tl.tuple:
    unsigned = queries.to(tl.uint32)
    tokens = (unsigned // P.heads.group).to(tl.int32) if P.several_tokens else queries * 0
    return tokens, kv_head * P.heads.group + (unsigned % P.heads.group).to(tl.int32)
