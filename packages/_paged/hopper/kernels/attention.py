"""Attention from a task list, with a program that stays on each multiprocessor."""

import triton.language as tl

from ...._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ...kernels.pool import current_pool
from ...kernels.queries import SOURCE_INTEGERS, QuerySource
from ...kernels.results import Output, Partials
from ...kernels.tasks import task_list_in
from .buffers import allocate
from .computing import compute_half
from .copying import copy_tiles
from .gluon import gl, jit


@jit(
    do_not_specialize=[*SOURCE_INTEGERS, "tokens", "window", "lookahead", "capacity", "partials"],
    do_not_specialize_on_alignment=["block_table"],
)
def hopper_attention(
    query, rope_query, q_scale, k_scale, alibi_slopes, tree,
    scale: float, k_factor: float, softcap: float,
    query_strides: tl.tuple, rope_strides: tl.tuple, slopes_row_stride: tl.tensor, tree_row_stride: int,
    key_cache, value_cache, key_boxes, value_boxes, key_scales, value_scales,
    block_table, pages: int, pool_address,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    scratch, tokens: int, window: int, lookahead: int,
    capacity: int, partials_start: int, partials: int,
    P: tl.constexpr, W: tl.constexpr, H: tl.constexpr,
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
    buffers, landings = allocate(key_cache.dtype.element_ty, P, W, H)
    caches = current_pool(
        key_cache, value_cache, block_table, pages, pool_address, key_scales, value_scales
    )
    wait_for_previous(W.dependent_launch)
    let_next_start(W.dependent_launch)
    gl.warp_specialize(
        [
            (compute_half, (buffers, source, output, buffer, 0, P, W, H)),
            (compute_half, (buffers, source, output, buffer, 1, P, W, H)),
            (
                copy_tiles,
                (buffers, landings, task_list, source, caches, key_boxes, value_boxes, P, W, H),
            ),
        ],
        [4, 4],
        [(504 - H.copying_registers) // 2, H.copying_registers],
    )
