"""Small kernels that bring a tree's mask and shared prefixes into the form that attention reads."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .masks import first_position
from .rows import BATCH_INTEGERS, BATCH_TENSORS, Batch, read_row


@triton.jit(do_not_specialize=["count", "tokens", "width", "row_stride", "token_stride"])
def pack_tree(
    mask, tree, count: int, tokens: int, width: int,
    row_stride: tl.tensor, token_stride: tl.tensor, column_stride: tl.tensor,
    TOKENS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A word for each of `count` tokens, whose bit j says whether it sees token j."""
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.arange(0, 64).to(tl.int64)
    rows = mask + index // tokens * row_stride + index % tokens * token_stride
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    live = (index < count)[:, None] & (columns < width)
    seen = tl.load(rows[:, None] + columns * column_stride, live, other=0)
    tl.store(tree + index, tl.sum((seen != 0).to(tl.int64) << columns, 1), index < count)


@triton.jit
def _shares(batch: Batch, index: tl.tensor, prefix: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Whether all of a row's queries see all of the prefix."""
    row = read_row(batch, index, P, "")
    shares = (prefix > 0) & (prefix <= first_position(row, P))
    if P.window:
        shares &= first_position(row, P) + row.tokens <= batch.window
    return shares


@triton.jit
def _bound(group_bounds, group: tl.tensor, batch: Batch) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(group_bounds + group), 0), batch.rows).to(tl.int32)


@triton.jit
def _first_token(batch: Batch, index: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.ragged:
        token = tl.minimum(tl.maximum(tl.load(batch.cu_seqlens_q + index), 0), batch.tokens)
    else:
        token = index * batch.tokens
    return token


@triton.jit(
    do_not_specialize=[*BATCH_INTEGERS, "groups"],
    do_not_specialize_on_alignment=[*BATCH_TENSORS, "group_bounds", "prefix_lens"],
)
def group_rows(
    seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    restart_cost: int,
    group_bounds, prefix_lens, groups: int, group_lens, group_tokens, group_table_rows, rows_shared,
    P: tl.constexpr, ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs each describe a group as one row. The others say what each row shares."""
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys, rows, tokens, table_stride,
        table_width, table_height, window, lookahead, tree_width, fewest_tokens, most_tokens,
        restart_cost,
    )  # fmt: skip
    group = tl.program_id(0)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    if group < groups:
        begin, end = _bound(group_bounds, group, batch), _bound(group_bounds, group + 1, batch)
        prefix, leader, first = tl.load(prefix_lens + group), end, begin
        while (leader == end) & (first < end):
            members = first + tl.arange(0, ROWS)
            leader = tl.minimum(
                tl.min(tl.where(_shares(batch, members, prefix, P), members, end)), end
            )
            first += ROWS
        tl.store(group_lens + group, tl.where(leader < end, prefix, 0))
        if P.table_rows:
            tl.store(group_table_rows + group, tl.load(table_rows + leader, leader < end, other=0))
        else:
            tl.store(group_table_rows + group, leader)
        tl.store(group_tokens + group, _first_token(batch, begin, P))
        tl.store(group_tokens + groups, _first_token(batch, end, P), group == groups - 1)
    else:
        index = (group - groups) * ROWS + tl.arange(0, ROWS)
        low, high, span = tl.zeros_like(index), tl.zeros_like(index) + groups, groups
        while span > 1:  # for the last group that starts at or before each row
            middle = (low + high) // 2
            started = _bound(group_bounds, middle, batch) <= index
            low, high = tl.where(started, middle, low), tl.where(started, high, middle)
            span = (span + 1) // 2
        inside = (_bound(group_bounds, low, batch) <= index) & (
            index < _bound(group_bounds, low + 1, batch)
        )
        prefixes = tl.load(prefix_lens + low)
        shared = tl.where(inside & _shares(batch, index, prefixes, P), prefixes, 0)
        tl.store(rows_shared + index, shared, index < rows)
