"""The operator behind `paged_decode_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.arguments import join_scale
from .._runtime.call import changed
from .._runtime.hardware import Hardware
from .._runtime.operator import Operator
from .._runtime.plan import Plan, Step
from .._runtime.spec import Spec
from . import pre_passes, reference
from .call import Attention, check, tokens_of
from .checks import join_block_scales, validate_rows, validate_selection
from .choice import choose
from .latent import as_paged, decoded, joined, largest_logits
from .order import in_one_order
from .problem import describe


def _plan(card: Hardware | None, call: Attention[Spec]) -> Plan:
    check(call)
    if call.out.empty:
        return Plan()
    steps: list[Step] = [_validate] if call.validate else []
    if card is None:
        return Plan([*steps, _run_reference])
    if call.tree_mask:
        return Plan([*steps, _after(pre_passes.with_packed_tree)])
    if call.prefix_lens:
        pre_pass = (
            pre_passes.in_two_passes if pre_passes.can_share(call) else pre_passes.without_sharing
        )
        return Plan([*steps, _after(pre_pass)])
    problem, scratch = describe(card, call), None
    if problem.batch_invariant:
        problem = in_one_order(card, problem)
    for family, work, token_range in choose(card, problem, call):
        part = family.plan(card, problem, work, token_range, call)
        steps += part.steps
        if part.scratch and not (scratch and scratch.elements > part.scratch.elements):
            scratch = part.scratch  # the families run in turn, so the largest serves all
    return Plan(steps, scratch)


def _after(pre_pass: Callable[[Attention[Tensor]], list[Attention[Tensor]]]) -> Step:
    def run(call: Attention[Tensor]) -> None:
        for simpler in pre_pass(call):
            attention_op.run(simpler)

    return run


def _validate(call: Attention[Tensor]) -> None:
    if call.sparse or call.seq_lens is None:
        validate_selection(call.key_cache, call.block_table, call.seq_lens)
        if call.extra_cache is not None and call.extra_slots is not None:
            validate_selection(call.extra_cache, call.extra_slots, call.extra_counts, "extra_")
    else:
        validate_rows(
            call.key_cache, call.block_table, call.seq_lens, tokens_of(call), **_row_options(call)
        )


def _row_options(call: Attention[Tensor]) -> dict[str, Any]:
    groups = None if call.prefix_lens is None else (call.group_bounds, call.prefix_lens)
    return {
        "cu_seqlens_q": call.cu_seqlens_q,
        "page_indptr": call.page_indptr,
        "table_rows": call.table_rows,
        "first_keys": call.first_keys,
        "window": call.window or None,
        "new_tokens_cached": call.new_tokens_cached,
        "tree_mask": call.tree_mask,
        "shared_prefix": groups,
        "max_query_len": call.max_query_len or None,
    }


def _run_reference(call: Attention[Tensor]) -> None:
    query = call.query if call.rope_query is None else torch.cat([call.query, call.rope_query], -1)
    keys, values = decoded(call.key_cache, call.value_cache, call.layout)
    if call.sparse or call.seq_lens is None:
        paged = as_paged(keys, values, call.block_table, call.seq_lens)
        if call.extra_cache is not None and call.extra_slots is not None:
            extra = decoded(call.extra_cache, call.extra_cache, call.extra_layout)
            paged = joined(paged, as_paged(*extra, call.extra_slots, call.extra_counts))
    else:
        paged = keys, values, call.block_table, call.seq_lens
    reference.paged_decode_attention(
        query,
        *paged,
        scale=call.scale,
        softcap=call.softcap if call.capped else None,
        sinks=call.sinks,
        alibi_slopes=call.alibi_slopes,
        k_scale=join_scale(call.k_scale, call.k_factor),
        v_scale=join_scale(call.v_scale, call.v_factor),
        out=call.out,
        lookahead=call.lookahead,
        lse_out=call.lse[..., 0] if call.lse is not None and call.largest_logits else call.lse,
        q_scale=call.q_scale,
        block_scales=join_block_scales(call.key_scales, call.value_scales),
        **_row_options(call),
    )
    if call.lse is not None and call.keys_lse:
        if call.sinks is not None:
            _run_reference(changed(call, sinks=None, out=torch.empty_like(call.out)))
        call.lse.masked_fill_(call.lse.isneginf(), torch.inf)
        if call.largest_logits:
            call.lse[..., 1] = largest_logits(query.double() * call.scale, paged)


attention_op = Operator("attention", Attention, _plan)
