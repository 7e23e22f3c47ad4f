"""A batch's rows, as its index tensors give them.

A row's queries for one KV head are its (token, head in the group) pairs, in that order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._checks import LONGEST_ROW

_LONGEST_ROW = tl.constexpr(LONGEST_ROW)


class Batch(NamedTuple):
    seq_lens: tl.tensor
    cu_seqlens_q: tl.tensor
    page_indptr: tl.tensor
    rows: tl.tensor
    tokens: tl.tensor  # of each row, or of the whole batch if ragged
    table_stride: tl.tensor
    table_width: tl.tensor
    window: tl.tensor
    lookahead: tl.tensor
    crowded: tl.tensor  # 1 if there are enough rows for workers to get several, else 0
    first_row: tl.tensor  # this launch serves the rows from here ...
    end_row: tl.tensor  # ... to here


class Row(NamedTuple):
    length: tl.tensor
    first_token: tl.tensor
    tokens: tl.tensor
    table_start: tl.tensor
    valid: tl.tensor


@triton.jit
def read_row(batch: Batch, index: tl.tensor, P: tl.constexpr, CACHE: tl.constexpr) -> Row:
    """One row or a vector of rows. A row with a bad length or bad bounds has length 0."""
    real = index < batch.rows
    length = tl.load(batch.seq_lens + index, real, other=0, cache_modifier=CACHE)
    if P.flat_table:
        start = tl.load(batch.page_indptr + index, real, other=0, cache_modifier=CACHE)
        end = tl.load(batch.page_indptr + index + 1, real, other=0, cache_modifier=CACHE)
        pages = tl.where((start >= 0) & (start <= end) & (end <= batch.table_width), end - start, 0)
        table_start = start.to(tl.int64)
    else:
        pages = batch.table_width
        table_start = index.to(tl.int64) * batch.table_stride
    valid = length <= tl.minimum(pages.to(tl.int64) * P.key_format.page_size, _LONGEST_ROW)
    if P.ragged:
        # Two rows with no keys follow the batch. They own the tokens after and before all others.
        last_index = tl.where(real, index + 1, 0)
        first = tl.load(batch.cu_seqlens_q + index, index <= batch.rows, 0, cache_modifier=CACHE)
        last = tl.load(batch.cu_seqlens_q + last_index, cache_modifier=CACHE)
        last = tl.where(index == batch.rows, batch.tokens, last)
        valid &= (first >= 0) & (last <= batch.tokens)
        first_token = tl.minimum(tl.maximum(first, 0), batch.tokens).to(tl.int32)
        tokens = tl.minimum(tl.maximum(last, first_token), batch.tokens).to(tl.int32) - first_token
    else:
        first_token = tl.zeros_like(index)
        tokens = first_token + (batch.tokens if P.several_tokens else 1)
    length = tl.where(valid, tl.maximum(length, 0), 0).to(tl.int32)
    return Row(length, first_token, tokens, table_start, valid)


@triton.jit
def queries_served(row: Row, P: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """How many of the row's queries are this kernel's: all or, if another family takes them, none."""
    queries = row.tokens * P.heads.group
    if P.ragged:
        if W.fewest_tokens > 1:
            queries = tl.where(row.tokens >= W.fewest_tokens, queries, 0)
        if W.most_tokens < _LONGEST_ROW:
            queries = tl.where(row.tokens <= W.most_tokens, queries, 0)
    return queries


@triton.jit
def token_and_head(queries: tl.tensor, kv_head: tl.tensor, P: tl.constexpr) -> tl.tuple:
    unsigned = queries.to(tl.uint32)
    tokens = (
        (unsigned // P.heads.group).to(tl.int32) if P.several_tokens else tl.zeros_like(queries)
    )
    return tokens, kv_head * P.heads.group + (unsigned % P.heads.group).to(tl.int32)
