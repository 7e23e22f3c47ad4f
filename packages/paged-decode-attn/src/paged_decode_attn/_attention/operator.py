"""The operator behind `paged_decode_attention`."""

import torch

from .. import reference
from .._checks import validate_rows
from .._runtime.arguments import join_scale
from .._runtime.hardware import Hardware
from .._runtime.operator import Operator
from .._runtime.plan import Plan, Step
from .._runtime.spec import Spec
from .call import Attention, check, tokens_of
from .choice import choose
from .problem import describe


def _plan(card: Hardware | None, call: Attention[Spec]) -> Plan:
    check(call)
    if call.out.empty:
        return Plan()
    steps: list[Step] = [_validate] if call.validate else []
    if card is None:
        return Plan([*steps, _run_reference])
    problem, scratch = describe(card, call), None
    for family, work in choose(card, problem, tokens_of(call)):
        part = family.plan(card, problem, work, call)
        steps += part.steps
        if part.scratch and not (scratch and scratch.elements > part.scratch.elements):
            scratch = part.scratch  # the families run in turn, so the largest serves all
    return Plan(steps, scratch)


def _validate(call: Attention[torch.Tensor]) -> None:
    validate_rows(
        call.key_cache, call.block_table, call.seq_lens, call.cu_seqlens_q, call.page_indptr,
        tokens_of(call), call.window, call.new_tokens_cached,
    )  # fmt: skip


def _run_reference(call: Attention[torch.Tensor]) -> None:
    _, lse = reference.paged_decode_attention(
        call.query,
        call.key_cache,
        call.value_cache,
        call.block_table,
        call.seq_lens,
        scale=call.scale,
        cu_seqlens_q=call.cu_seqlens_q,
        page_indptr=call.page_indptr,
        window=call.window or None,
        softcap=call.softcap if call.capped else None,
        sinks=call.sinks,
        alibi_slopes=call.alibi_slopes,
        k_scale=join_scale(call.k_scale, call.k_factor),
        v_scale=join_scale(call.v_scale, call.v_factor),
        return_lse=True,
        out=call.out,
        lookahead=call.lookahead,
        new_tokens_cached=call.new_tokens_cached,
    )
    if call.lse is not None:
        call.lse.copy_(lse)


attention_op = Operator("paged_decode_attn::attention", Attention, _plan)
