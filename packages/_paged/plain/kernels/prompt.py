"""Attention for rows with many tokens, from a task list."""

import triton
import triton.language as tl

from ...._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ...kernels.pool import current_pool, pool_of
from ...kernels.queries import SOURCE_INTEGERS, QuerySource
from ...kernels.results import Output, Partials, finish, store_partials
from ...kernels.tasks import (
    draw_ticket,
    partial_index,
    place_of,
    read_task,
    task_counts,
    task_list_in,
)
from .loop import attend


@triton.jit(
    do_not_specialize=[*SOURCE_INTEGERS, "tokens", "window", "lookahead", "capacity", "partials"],
    do_not_specialize_on_alignment=["block_table"],
)
def prompt_attention(
    query, rope_query, k_scale, alibi_slopes, tree, scale: float, k_factor: float, softcap: float,
    query_strides: tl.tuple, rope_strides: tl.tuple, slopes_row_stride: tl.tensor, tree_row_stride: int,
    q_scale, key_cache, value_cache, key_scales, value_scales, block_table, pages: int, pool_address,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    scratch, tokens: int, window: int, lookahead: int,
    capacity: int, partials_start: int, partials: int,
    P: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    source = QuerySource(
        query, rope_query, k_scale, alibi_slopes, tree, scale, k_factor, softcap, window, lookahead,
        query_strides, rope_strides, slopes_row_stride, tree_row_stride, q_scale,
    )  # fmt: skip
    output = Output(
        out, lse, shared_lse, sinks, v_scale, v_factor, out_row_stride, out_token_stride,
        out_head_stride, tokens,
    )  # fmt: skip
    task_list, buffer = (
        task_list_in(scratch, capacity),
        Partials(scratch + partials_start, partials),
    )
    caches = current_pool(
        key_cache, value_cache, block_table, pages, pool_address, key_scales, value_scales
    )
    wait_for_previous(W.dependent_launch)
    let_next_start(W.dependent_launch)
    counts, ticket = task_counts(task_list), tl.program_id(0)
    place = place_of(task_list, counts, ticket, P)
    while place >= 0:
        task, kv_head = read_task(task_list, place, ""), ticket % P.heads.kv_heads
        pool = pool_of(caches, kv_head, P)
        state = attend(
            source, pool, task.row_index, task.row, kv_head, task.first_query, task.span, None, P, W
        )
        queries = task.first_query + tl.arange(0, W.tiling.queries)
        live, channels = (
            queries < task.row.tokens * P.heads.group,
            tl.arange(0, P.heads.value_block),
        )
        if task.partial >= 0:
            store_partials(
                buffer, state, partial_index(task, kv_head, queries, P), live, channels, P
            )
        else:
            finish(output, state, task.row_index, task.row, kv_head, queries, live, channels, P)
        ticket = draw_ticket(task_list)
        place = place_of(task_list, counts, ticket, P)
