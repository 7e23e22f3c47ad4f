"""The operator for a prompt's exact attention."""

import dataclasses
from typing import NamedTuple

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import INDEX_DTYPES, Spec
from . import heuristics
from .attention import check_heads
from .orders.aten import softmax_order

LARGEST_PROMPT_HEAD = 256  # a wider tile of sums does not fit the registers
_ATTEND_PROMPT = Kernel(".kernels.prefill", "attend_prompt", __package__)


@dataclasses.dataclass(slots=True)
class Prefill(Call[T]):
    """Query i sees the `window` keys up to key `past + i`, but for those that `is_token` marks 0.

    The result is eager's on a cache of `length` keys, which are zeros after the last query's own.
    """

    query: T  # [B, Hq, T, D]
    keys: T
    values: T
    is_token: T  # [B, past + T]
    out: Written[T]  # [B, T, Hq, Dv], contiguous
    scale: float
    softcap: float
    softcap_inverse: float
    capped: bool
    past: int
    window: int
    length: int
    scale_is_positive: bool = False
    scale_is_power_of_two: bool = False
    # With these, `query` and `out` have one row, which holds some of each row's tokens and no padding.
    bounds: T | None = None
    spans: T | None = None  # as in `pages.Rows`
    skipped: int = 0  # slots before the first key
    most_tokens: int = 0  # of a row


class _Variant(NamedTuple):
    heads: int
    group: int
    head_dim: int
    key_block: int
    value_dim: int
    value_block: int
    lowest: float
    softcap: bool
    monotonic: bool  # a larger product never gives a smaller score, and no masked score counts
    exact_scale: bool  # a scaled score needs no second rounding
    lanes: int
    vector: int
    scalar_tail: bool
    queries: int
    keys: int


def _plan(card: Hardware | None, call: Prefill[Spec]) -> Plan:
    card = heuristics.needed(card)
    query, keys, values = call.query, call.keys, call.values
    check_heads(query, keys, values, "T", call.bounds is None)
    (_, heads, tokens, head_dim), rows = query.shape, keys.shape[0]
    if call.bounds:
        tokens = call.most_tokens
    else:
        call.is_token.require_rows(INDEX_DTYPES, (rows, call.past + tokens))
        if keys.shape[2] < call.past + tokens:
            raise ValueError(f"keys has {keys.shape[2]} keys; expected one for each token")
    if call.length % 8:
        raise ValueError(f"length is {call.length}; expected a multiple of 8")
    key_block, value_block = map(heuristics.channel_block, (head_dim, values.shape[3]))
    widening = query.dtype == torch.float16
    order = softmax_order(call.length, 2 if widening else 4, widening)
    tiling = heuristics.prefill_tiling(card, key_block, value_block)
    plain = query.dtype == torch.bfloat16 and not call.capped
    variant = _Variant(
        heads, heads // keys.shape[1], head_dim, key_block, values.shape[3], value_block,
        torch.finfo(query.dtype).min, call.capped, plain and call.scale_is_positive,
        plain and call.scale_is_power_of_two, *order, tiling.queries, tiling.keys,
    )  # fmt: skip
    launch = Launch(
        _ATTEND_PROMPT,
        (ceil_div(tokens, tiling.queries) * rows * heads,),
        tokens=tokens,
        past=call.past,
        window=call.window,
        length=call.length,
        skipped=call.skipped,
        span_stride=call.spans.strides[0] if call.spans else 0,
        is_token_stride=call.is_token.stride(0),
        query_strides=tuple(map(query.stride, range(3))),
        key_strides=tuple(map(keys.stride, range(3))),
        value_strides=tuple(map(values.stride, range(3))),
        V=variant,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **heuristics.EXACT_ARITHMETIC,
    )
    return Plan([launch])


prefill_op = Operator("prefill_attention", Prefill, _plan)
