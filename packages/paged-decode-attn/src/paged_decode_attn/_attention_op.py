"""The operator behind `paged_decode_attention`: from argument layouts to prepared launches."""

import dataclasses
import functools
from typing import Any

import torch

from . import heuristics, reference
from ._checks import require_caches, require_head_sizes, validate_rows
from ._runtime.arguments import join_scale, require_scale
from ._runtime.hardware import Hardware
from ._runtime.operator import Operator, Runner, do_nothing, preceded_by
from ._runtime.spec import FP8_DTYPES, HALF_DTYPES, INDEX_DTYPES, Spec, last_stride

_TENSORS = 13
# seq_lens, cu_seqlens_q and page_indptr; then out, lse, sinks, v_scale and v_factor.
_MERGE_ARGUMENTS = (*range(4, 7), *range(9, _TENSORS + 1))


@dataclasses.dataclass(frozen=True)
class _Call:
    query: Spec
    key_cache: Spec
    value_cache: Spec
    block_table: Spec
    seq_lens: Spec
    cu_seqlens_q: Spec | None
    page_indptr: Spec | None
    alibi_slopes: Spec | None
    k_scale: Spec | None
    out: Spec
    lse: Spec | None
    sinks: Spec | None
    v_scale: Spec | None
    capped: bool
    window: int
    lookahead: int
    new_tokens_cached: bool
    batch_invariant: bool
    validate: bool

    @property
    def ragged(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def tokens(self) -> int:
        """Of each row, or of the whole batch if ragged."""
        return self.query.shape[-3] if self.ragged or len(self.query.shape) == 4 else 1

    def strides(self, spec: Spec) -> dict[str, int]:
        """The row, token and head strides of the query or the output."""
        row = 0 if self.ragged else spec.stride(0)
        token = spec.stride(-3) if self.tokens > 1 else 0
        named = {"row": row, "token": token, "head": spec.stride(-2)}
        return {f"{spec.name}_{axis}_stride": stride for axis, stride in named.items()}


def _check(call: _Call) -> None:
    query = call.query
    query.require_dtype(*HALF_DTYPES)
    require_caches(call.key_cache, call.value_cache, query.dtype)
    require_head_sizes(call.key_cache, call.value_cache)
    _, _, kv_heads, head_dim = call.key_cache.shape
    if call.ragged:
        query.require_rows(HALF_DTYPES, ("tokens", "Hq", head_dim))
    else:
        query.require_rows(HALF_DTYPES, ("B", "Hq", head_dim), ("B", "T", "Hq", head_dim))
    heads = query.shape[-2]
    if heads % kv_heads:
        raise ValueError(f"query has {heads} heads; expected a multiple of key_cache's {kv_heads}")
    call.seq_lens.require_rows(INDEX_DTYPES, ("B" if call.ragged else query.shape[0],))
    rows = call.seq_lens.shape[0]
    call.block_table.require_rows(INDEX_DTYPES, ("ids",) if call.page_indptr else (rows, "width"))
    for bounds in (call.cu_seqlens_q, call.page_indptr):
        if bounds:
            bounds.require_rows(INDEX_DTYPES, (rows + 1,))
    if call.sinks:
        call.sinks.require_rows((torch.float32, *HALF_DTYPES), (heads,))
    if call.alibi_slopes:
        call.alibi_slopes.require_rows((torch.float32, *HALF_DTYPES), (heads,), (rows, heads))
    require_scale(call.k_scale, kv_heads)
    require_scale(call.v_scale, kv_heads)
    call.out.require_rows((query.dtype,), (*query.shape[:-1], call.value_cache.shape[3]))


def _variants(card: Hardware, call: _Call, values_in_keys: bool) -> list[heuristics.Variant]:
    """The kernel for rows with few new tokens, the one for prompts, or both."""
    keys, values = call.key_cache, call.value_cache
    _, page_size, kv_heads, head_dim = keys.shape
    group, fp8 = call.query.shape[-2] // kv_heads, keys.dtype in FP8_DTYPES
    heads = heuristics.describe_heads(
        kv_heads, group, head_dim, values.shape[3], fp8, values_in_keys
    )
    any_row = heuristics.row_independent_tiling(card, heads, call.batch_invariant)
    prompt = heuristics.prompt_tiling(card, heads)
    known = not (call.ragged or call.batch_invariant)
    split_tokens = heuristics.split_tokens(heads, prompt if known else any_row)
    variant = functools.partial(
        heuristics.Variant,
        heads=heads,
        split_tokens=split_tokens,
        invariant_pieces=heuristics.workers_for(card, heads, any_row, group),
        page_size=page_size,
        key_page_stride=keys.strides[0],
        key_token_stride=keys.stride(1),
        key_head_stride=keys.stride(2),
        value_page_stride=values.strides[0],
        value_token_stride=values.stride(1),
        value_head_stride=values.stride(2),
        k_scale_stride=last_stride(call.k_scale),
        v_scale_stride=last_stride(call.v_scale),
        even_rows=keys.rows_aligned(2) and values.rows_aligned(2),
        e5m2=keys.dtype == torch.float8_e5m2,
        native_fp8=card.exact_fp8_casts,
        dependent_launch=card.dependent_launch,
        flat_table=call.page_indptr is not None,
        ragged=call.ragged,
        several_tokens=call.ragged or call.tokens > 1,
        window=call.window > 0,
        softcap=call.capped,
        alibi=call.alibi_slopes is not None,
        sinks=call.sinks is not None,
        lse=call.lse is not None,
        batch_invariant=call.batch_invariant,
        new_tokens_cached=call.new_tokens_cached,
    )
    tilings = {}
    if call.ragged or call.tokens <= split_tokens:
        tilings[False] = (
            heuristics.split_tiling(card, heads, call.tokens * group) if known else any_row
        )
    if call.tokens > split_tokens:
        tilings[True] = prompt
    return [
        variant(tiling=tiling, prompts=prompts, run=heuristics.run_keys(page_size, tiling))
        for prompts, tiling in tilings.items()
    ]


def _kernel_runner(card: Hardware, call: _Call, values_in_keys: bool) -> Runner:
    from ._runtime.launch import Launch
    from ._split_launches import SplitLaunches
    from .kernels.attention import paged_attention
    from .kernels.merge_pieces import merge_pieces

    real_rows = call.seq_lens.shape[0]
    rows = real_rows + 2 * call.ragged  # see `schedule.read_row`
    slopes = call.alibi_slopes
    inputs = {
        "pages": max(call.key_cache.shape[0], 1),
        "slopes_row_stride": slopes.stride(0) if slopes and len(slopes.shape) == 2 else 0,
        **call.strides(call.query),
    }
    shared = {
        "rows": real_rows,
        "tokens": call.tokens,
        "table_stride": call.block_table.stride(0),
        "table_width": call.block_table.shape[-1] if call.key_cache.shape[0] else 0,
        "window": call.window,
        "lookahead": call.lookahead,
        **call.strides(call.out),
        "launch_pdl": card.dependent_launch,
        # The compiler may fuse differently in each variant, and a row may meet several.
        "enable_fp_fusion": not call.batch_invariant,
    }
    longest = call.block_table.shape[-1] * call.key_cache.shape[1]
    steps: list[tuple[Launch, Launch | None]] = []
    scratch_words = 1
    for variant in _variants(card, call, values_in_keys):
        kv_heads = variant.heads.kv_heads
        tiling = {
            "num_warps": variant.tiling.warps,
            "num_stages": variant.tiling.stages,
            "maxnreg": variant.tiling.registers,
        }
        attend = functools.partial(Launch, paged_attention, **inputs, **shared, **tiling, V=variant)
        if variant.prompts:
            programs = kv_heads * heuristics.prompt_workers(variant, rows, call.tokens)
            unused = {"crowded": 0, "partials": 0, "block_partials": 0}
            steps.append((attend((programs,), first_row=0, end_row=rows, **unused), None))
            continue
        plan = heuristics.split_plan(card, variant, rows, call.tokens, longest)
        scratch_words, lanes = plan.scratch_words, kv_heads * plan.query_tiles
        grid = (kv_heads, plan.workers, plan.query_tiles) if call.ragged else (lanes, plan.workers)
        for first in range(0, rows, plan.rows_per_launch):
            end = min(first + plan.rows_per_launch, rows)
            part = {name: getattr(plan, name) for name in ("crowded", "partials", "block_partials")}
            part.update(first_row=first, end_row=end)
            merge = Launch(
                merge_pieces,
                (plan.merge_blocks, lanes, end - first if plan.merge_by_row else plan.workers),
                **shared,
                **part,
                workers=plan.workers,
                V=variant,
                BY_ROW=plan.merge_by_row,
                PIECES=plan.merge.pieces,
                QUERIES=plan.merge.queries,
                CHANNELS=plan.merge.channels,
                num_warps=plan.merge.warps,
                num_stages=1,
            )
            steps.append((attend(grid, **part), merge))

    return SplitLaunches(steps, scratch_words, _MERGE_ARGUMENTS)


def _run_reference(call: _Call, *arguments: Any) -> None:
    cu_seqlens_q, page_indptr, slopes, k_scales, out, lse, sinks, v_scales = arguments[5:_TENSORS]
    v_factor, k_factor, scale, softcap = arguments[_TENSORS:]
    _, result_lse = reference.paged_decode_attention(
        *arguments[:5],
        scale=scale,
        cu_seqlens_q=cu_seqlens_q,
        page_indptr=page_indptr,
        window=call.window or None,
        softcap=softcap or None,
        sinks=sinks,
        alibi_slopes=slopes,
        k_scale=join_scale(k_scales, k_factor),
        v_scale=join_scale(v_scales, v_factor),
        return_lse=True,
        out=out,
        lookahead=call.lookahead,
        new_tokens_cached=call.new_tokens_cached,
    )
    if lse is not None:
        lse.copy_(result_lse)


def _prepare(card: Hardware | None, same_start: bool, **arguments: Any) -> Runner:
    call = _Call(**arguments)
    _check(call)
    if call.out.empty:
        return do_nothing
    keys, values = call.key_cache, call.value_cache
    run: Runner
    if card is None:
        run = functools.partial(_run_reference, call)
    else:
        values_in_keys = (
            same_start
            and values.shape[3] == heuristics.main_block(keys.shape[3]) < keys.shape[3]
            and all(keys.stride(axis) == values.stride(axis) for axis in range(3))
        )
        run = _kernel_runner(card, call, values_in_keys)

    def validate(*arguments: Any) -> None:
        _, key_cache, _, table, seq_lens, cu_seqlens_q, page_indptr = arguments[:7]
        validate_rows(
            key_cache,
            table,
            seq_lens,
            cu_seqlens_q,
            page_indptr,
            call.tokens,
            call.window,
            call.new_tokens_cached,
        )

    return preceded_by(validate, run) if call.validate else run


attention_op = Operator(
    "paged_decode_attn::attention",
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, "
    "Tensor? cu_seqlens_q, Tensor? page_indptr, Tensor? alibi_slopes, Tensor? k_scale, "
    "Tensor(a!) out, Tensor(b!)? lse, Tensor? sinks, Tensor? v_scale, "
    "float v_factor, float k_factor, float scale, float softcap, "
    "bool capped, int window, int lookahead, bool new_tokens_cached, "
    "bool batch_invariant, bool validate",
    _prepare,
    may_share=("key_cache", "value_cache"),
)
