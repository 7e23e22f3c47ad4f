"""The integers that a call fixes, by the names that the kernels give them."""

from .._runtime.spec import Spec
from .call import Attention, tokens_of
from .family import Share


def batch_arguments(call: Attention[Spec], share: Share) -> dict[str, int]:
    """Those of `kernels.rows.Batch`, for a launch that serves all rows."""
    table, rows = call.block_table, call.seq_lens.shape[0]
    return {
        "rows": rows,
        "tokens": tokens_of(call),
        "table_stride": table.stride(0),
        "table_width": table.shape[-1] if call.key_cache.shape[0] else 0,
        "table_height": call.page_indptr.shape[0] - 1 if call.page_indptr else table.shape[0],
        "window": call.window,
        "lookahead": call.lookahead,
        "tree_width": call.tree_width,
        "fewest_tokens": share.fewest,
        "most_tokens": share.most,
        "first_row": 0,
        "end_row": rows,
        "restart_cost": 0,
    }


def output_arguments(call: Attention[Spec]) -> dict[str, int]:
    out = call.out
    return {
        "out_row_stride": 0 if call.cu_seqlens_q else out.stride(0),
        "out_token_stride": out.stride(-3) if tokens_of(call) > 1 else 0,
        "out_head_stride": out.stride(-2),
    }


def source_arguments(call: Attention[Spec]) -> dict[str, int]:
    query, slopes, tree = call.query, call.alibi_slopes, call.tree
    return {
        "pages": call.key_cache.shape[0] or 1,
        "query_row_stride": 0 if call.cu_seqlens_q else query.stride(0),
        "query_token_stride": query.stride(-3) if tokens_of(call) > 1 else 0,
        "query_head_stride": query.stride(-2),
        "slopes_row_stride": slopes.stride(0) if slopes and len(slopes.shape) == 2 else 0,
        "tree_row_stride": tree.stride(0) if tree and len(tree.shape) == 2 else 0,
    }
