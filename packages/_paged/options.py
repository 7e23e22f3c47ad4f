"""From the public keywords of attention to its call."""

import torch

from .._runtime.arguments import Scale, integer, positive, split_scale, tensor_pair
from .call import Attention
from .checks import LONGEST_ROW
from .operator import attention_op

Tensor = torch.Tensor


def run_with(
    call: Attention[Tensor],
    cu_seqlens_q: Tensor | None = None,
    page_indptr: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    validate: bool = False,
    lookahead: int = 0,
    new_tokens_cached: bool = True,
    table_rows: Tensor | None = None,
    tree_mask: Tensor | None = None,
    shared_prefix: tuple[Tensor, Tensor] | None = None,
    max_query_len: int | None = None,
    lse_out: Tensor | None = None,
    first_keys: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    out = call.out
    # A keyword of the call's constructor costs several times as much host time as an assignment.
    call.cu_seqlens_q, call.page_indptr = cu_seqlens_q, page_indptr
    call.sinks, call.alibi_slopes = sinks, alibi_slopes
    call.new_tokens_cached, call.batch_invariant = bool(new_tokens_cached), bool(batch_invariant)
    call.validate = bool(validate)
    if type(lookahead) is not int or lookahead:
        call.lookahead = min(integer("lookahead", lookahead, 0), LONGEST_ROW)
    if k_scale is not None:
        call.k_scale, call.k_factor = split_scale("k_scale", k_scale)
    if v_scale is not None:
        call.v_scale, call.v_factor = split_scale("v_scale", v_scale)
    if softcap is not None:
        call.softcap, call.capped = positive("softcap", softcap), True
    if window is not None:
        call.window = min(integer("window", window, 1), LONGEST_ROW)
    if max_query_len is not None:
        call.max_query_len = min(integer("max_query_len", max_query_len, 1), LONGEST_ROW)
    if shared_prefix is not None:
        call.group_bounds, call.prefix_lens = tensor_pair(
            "shared_prefix", shared_prefix, ("group_bounds", "prefix_lens"), 1
        )
    if return_lse and lse_out is None:
        lse_out = call.query.new_empty(size=call.query.shape[:-1], dtype=torch.float32)
    call.table_rows, call.tree_mask, call.lse = table_rows, tree_mask, lse_out
    call.first_keys = first_keys
    attention_op.run(call)
    return (out, lse_out) if return_lse and lse_out is not None else out
