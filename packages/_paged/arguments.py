"""The integers that a call fixes, by the names that the kernels give them."""

from typing import Any

from .._runtime.spec import Spec
from .call import Attention, rows_of, tokens_of
from .family import TokenRange


def batch_arguments(call: Attention[Spec], token_range: TokenRange) -> dict[str, int]:
    """Those of `kernels.rows.Batch`."""
    table = call.block_table
    return {
        "rows": rows_of(call),
        "tokens": tokens_of(call),
        "table_stride": table.stride(0),
        "table_width": table.shape[-1] if call.key_cache.shape[0] else 0,
        "table_height": call.page_indptr.shape[0] - 1 if call.page_indptr else table.shape[0],
        "window": call.window,
        "lookahead": call.lookahead,
        "tree_width": call.tree_width,
        "fewest_tokens": token_range.fewest,
        "most_tokens": token_range.most,
        "restart_cost": 0,
    }


def extra_arguments(call: Attention[Spec]) -> dict[str, int]:
    """Those of `kernels.selection.extra_of`."""
    if not (call.extra_cache and call.extra_slots):
        return {"extra_stride": 0, "all_slots": 0}
    slots = (cache.shape[0] * cache.shape[1] for cache in (call.key_cache, call.extra_cache))
    return {"extra_stride": call.extra_slots.stride(0), "all_slots": sum(slots)}


def _strides(call: Attention[Spec], heads: Spec) -> tuple[int, int, int]:
    """Between rows, tokens and heads."""
    row = 0 if call.cu_seqlens_q else heads.stride(0)
    return row, heads.stride(-3) if tokens_of(call) > 1 else 0, heads.stride(-2)


def output_arguments(call: Attention[Spec]) -> dict[str, int]:
    names = ("out_row_stride", "out_token_stride", "out_head_stride")
    return dict(zip(names, _strides(call, call.out), strict=True))


def source_arguments(call: Attention[Spec]) -> dict[str, Any]:
    slopes, tree, (pages, page_size, *_) = call.alibi_slopes, call.tree, call.key_cache.shape
    return {
        "pages": (pages * page_size if call.sparse else pages) or 1,
        "query_strides": _strides(call, call.query),
        "rope_strides": _strides(call, call.rope_query) if call.rope_query else (0, 0, 0),
        "slopes_row_stride": slopes.stride(0) if slopes and len(slopes.shape) == 2 else 0,
        "tree_row_stride": tree.stride(0) if tree and len(tree.shape) == 2 else 0,
    }
