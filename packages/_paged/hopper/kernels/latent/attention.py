"""The kernel's two entries: for equal runs of key tiles, and for a task list."""

import triton.language as tl

from ....._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ....kernels.pool import Pool
from ....kernels.queries import SOURCE_INTEGERS, QuerySource
from ....kernels.results import Output, Partials
from ....kernels.rows import BATCH_INTEGERS, BATCH_TENSORS, Batch
from ....kernels.selection import EXTRA_INTEGERS
from ....kernels.tasks import task_list_in
from ..gluon import gl, jit
from .buffers import allocate, registers
from .computing import compute_half
from .copying import copy_tiles


@jit
def _attend(
    source: QuerySource,
    pool: Pool,
    boxes,
    output: Output,
    partials: Partials,
    schedule: gl.tuple,
    P: gl.constexpr,
    W: gl.constexpr,
) -> None:
    buffers = allocate(source.query.dtype.element_ty, P, W)
    wait_for_previous(W.dependent_launch)
    let_next_start(W.dependent_launch)
    gl.warp_specialize(
        [
            (compute_half, (buffers, source, output, partials, 0, P, W)),
            (compute_half, (buffers, source, output, partials, 1, P, W)),
            (copy_tiles, (buffers, source, pool, boxes, schedule, P, W)),
        ],
        [4, 4],
        registers(P),
    )


@jit(
    do_not_specialize=[
        *BATCH_INTEGERS,
        *SOURCE_INTEGERS,
        *EXTRA_INTEGERS,
        "partials",
        "block_partials",
    ],
    do_not_specialize_on_alignment=[*BATCH_TENSORS, "block_table", "extra_slots"],
)
def latent_attention_in_runs(
    scratch, seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    restart_cost: int, extra_counts, extra_width: int,
    query, rope_query, k_scale, alibi_slopes, tree, scale: float, k_factor: float, softcap: float,
    query_strides: tl.tuple, rope_strides: tl.tuple, slopes_row_stride: tl.tensor, tree_row_stride: int,
    key_cache, boxes, block_table, pages: int,
    extra_cache, extra_slots, extra_stride: tl.tensor, all_slots: int,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    partials: int, block_partials: int, costs_start: int,
    P: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys, rows, tokens, table_stride,
        table_width, table_height, window, lookahead, tree_width, fewest_tokens, most_tokens,
        restart_cost, extra_counts, extra_width,
    )  # fmt: skip
    source = QuerySource(
        query, rope_query, k_scale, alibi_slopes, tree, scale, k_factor, softcap, window, lookahead,
        query_strides, rope_strides, slopes_row_stride, tree_row_stride,
    )  # fmt: skip
    output = Output(
        out, lse, shared_lse, sinks, v_scale, v_factor, out_row_stride, out_token_stride,
        out_head_stride, tokens,
    )  # fmt: skip
    pool = Pool(key_cache, key_cache, block_table, pages)
    sums = (scratch + costs_start).to(tl.pointer_type(tl.int32))
    schedule = (
        batch,
        sums,
        (partials, block_partials),
        (extra_cache, extra_slots, extra_stride, all_slots),
    )
    _attend(source, pool, boxes, output, Partials(scratch, partials), schedule, P, W)


@jit(
    do_not_specialize=[*SOURCE_INTEGERS, "tokens", "window", "lookahead", "capacity", "partials"],
    do_not_specialize_on_alignment=["block_table"],
)
def latent_attention_from_task_list(
    query, rope_query, k_scale, alibi_slopes, tree, scale: float, k_factor: float, softcap: float,
    query_strides: tl.tuple, rope_strides: tl.tuple, slopes_row_stride: tl.tensor, tree_row_stride: int,
    key_cache, boxes, block_table, pages: int,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    scratch, tokens: int, window: int, lookahead: int,
    capacity: int, partials_start: int, partials: int,
    P: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    source = QuerySource(
        query, rope_query, k_scale, alibi_slopes, tree, scale, k_factor, softcap, window, lookahead,
        query_strides, rope_strides, slopes_row_stride, tree_row_stride,
    )  # fmt: skip
    output = Output(
        out, lse, shared_lse, sinks, v_scale, v_factor, out_row_stride, out_token_stride,
        out_head_stride, tokens,
    )  # fmt: skip
    pool = Pool(key_cache, key_cache, block_table, pages)
    buffer = Partials(scratch + partials_start, partials)
    _attend(source, pool, boxes, output, buffer, task_list_in(scratch, capacity), P, W)
