"""The operator behind `decode_attention`."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import SCRATCH, Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan, Scratch
from .._runtime.spec import HALF_DTYPES, Spec
from . import heuristics, reference
from .orders.aten import WARP_SOFTMAX
from .softmax import eager_order, softmax_launch

Tensor = torch.Tensor
LARGEST_HEAD = 512
_NO_WINDOW = 1 << 30
_ATTEND_SHORT_ROWS = Kernel(".kernels.attention", "attend_short_rows", __package__)
_ATTEND_MANY_ROWS = Kernel(".kernels.attention", "attend_many_rows", __package__)
_SCORE_KEYS = Kernel(".kernels.attention", "score_keys", __package__)
_MIX_VALUES = Kernel(".kernels.attention", "mix_values", __package__)


@dataclasses.dataclass(slots=True)
class Attention(Call[T]):
    query: T
    keys: T
    values: T
    allowed: T | None
    sink: T | None
    out: Written[T]
    scale: float
    softcap: float
    softcap_inverse: float
    capped: bool
    round_shifted: bool
    value_scale: float = 1.0
    scaled_values: bool = False
    filled: T | None = None  # only so many keys may be allowed, and one is; needs no sink
    # With these, the caches are `pages.Pages`, and their rows `pages.Rows`. They need no sink.
    address: T | None = None
    table: T | None = None
    holes: T | None = None
    spans: T | None = None
    most_slots: int = 0
    eager_length: int = 0  # only its `variant_for` reaches the kernels
    window: int = 0


class _Variant(NamedTuple):
    kv_heads: int
    group: int
    head_block: int
    head_dim: int
    key_block: int
    value_dim: int
    additive_mask: bool
    lowest: float
    softcap: bool
    scaled_values: bool
    round_shifted: bool


def check_heads(
    query: Spec, keys: Spec, values: Spec, tokens: int | str, same_rows: bool = True
) -> None:
    query.require_rows(HALF_DTYPES, ("B", "Hq", tokens, "D"))
    rows, heads, _, head_dim = query.shape
    keys.require_rows((query.dtype,), (rows if same_rows else "rows", "Hkv", "L", head_dim))
    rows, kv_heads, length, _ = keys.shape
    values.require_rows((query.dtype,), (rows, kv_heads, length, "Dv"))
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"query has {heads} heads; expected a multiple of the {kv_heads} in keys")
    for spec in (keys, values):
        if not 1 <= spec.shape[3] <= LARGEST_HEAD:
            raise ValueError(
                f"{spec.name} has a head size of {spec.shape[3]}; expected 1 to {LARGEST_HEAD}"
            )


def variant_for(length: int, dtype: torch.dtype, round_shifted: bool) -> Hashable:
    """Paged calls launch the same kernels if this is equal for their eager lengths."""
    return eager_order(length, dtype, None, round_shifted), heuristics.short_row_block(length)


def _check(call: Attention[Spec]) -> None:
    query, allowed, sink = call.query, call.allowed, call.sink
    check_heads(query, call.keys, call.values, 1, call.spans is None)
    (rows, heads, _, _), length = query.shape, call.keys.shape[2]
    if allowed:
        forms = [
            (n, *ones, length) for n in ((rows, 1) if rows != 1 else (1,)) for ones in ((), (1, 1))
        ]
        allowed.require_rows((torch.bool, query.dtype), (length,), *forms)
    if sink:
        sink.require_rows((query.dtype, torch.float32), (heads,))


def _plan(card: Hardware | None, call: Attention[Spec]) -> Plan:
    query, keys, values, allowed, sink = call.query, call.keys, call.values, call.allowed, call.sink
    _check(call)
    if call.out.empty:
        return Plan()
    if keys.empty:
        return Plan([lambda call: call.out.zero_()])
    if card is None:
        return Plan([_run_reference])

    (rows, heads, _, head_dim), (_, kv_heads, length, value_dim) = query.shape, values.shape
    group, stored, eager_length = heads // kv_heads, length, length
    if call.spans:
        length, eager_length = call.window or _NO_WINDOW, call.eager_length
        stored = min(call.most_slots, length)
    # An fp32 sink promotes the whole row, so that nothing is rounded.
    round_shifted = call.round_shifted and not (sink and sink.dtype == torch.float32)
    order = eager_order(eager_length, query.dtype, sink.dtype if sink else None, round_shifted)
    odd_weights = round_shifted and sink is not None
    key_block, value_block = map(heuristics.channel_block, (head_dim, value_dim))
    variant = _Variant(
        kv_heads, group, heuristics.head_block(group), head_dim, key_block, value_dim,
        allowed is not None and allowed.dtype != torch.bool, torch.finfo(query.dtype).min,
        call.capped, call.scaled_values, round_shifted,
    )  # fmt: skip
    places = rows * kv_heads * ceil_div(group, variant.head_block)
    scoring = {
        "allowed_stride": allowed.stride(0) if allowed and len(allowed.shape) > 1 else 0,
        "query_strides": (query.stride(0), query.stride(1)),
        "key_strides": tuple(map(keys.stride, range(3))),
    }
    mixing = {"value_strides": tuple(map(values.stride, range(3)))}
    span_stride = call.spans.strides[0] if call.spans else 0
    shared = {"length": length, "span_stride": span_stride, "V": variant}
    padded_length = ceil_div(stored, 32) * 32

    single = None
    if order == WARP_SOFTMAX and not odd_weights:
        single = heuristics.single_launch(card, places, eager_length, key_block, value_block)
    if isinstance(single, heuristics.ShortRows):
        attend = Launch(
            _ATTEND_SHORT_ROWS, (places, ceil_div(value_dim, single.channels)),
            **scoring, **mixing, **shared, KEYS=single.keys, CHANNELS=single.channels,
            **heuristics.launch_options(card, warps=8),
        )  # fmt: skip
        return Plan([attend])
    if single:
        attend = Launch(
            _ATTEND_MANY_ROWS, (places,), **scoring, **mixing, **shared, padded_length=padded_length,
            KEYS=single.keys, CHANNELS=single.channels,
            **heuristics.launch_options(card, warps=4, stages=4),
        )  # fmt: skip
        return Plan([attend], Scratch(rows * heads * padded_length, query.dtype))

    tiling = heuristics.three_launches(card, places, variant.head_block, key_block, value_dim)
    shared["padded_length"], splits = padded_length, ceil_div(stored, tiling.score_keys)
    if call.spans:  # most tiles may be empty
        splits = min(splits, heuristics.score_splits(card, places))
    score = Launch(
        _SCORE_KEYS, (places * splits,), scores=SCRATCH, **scoring, **shared, splits=splits,
        KEYS=tiling.score_keys, **heuristics.launch_options(card, 4, stages=3 if call.spans else 1),
    )  # fmt: skip
    softmax = softmax_launch(
        card, rows, heads, length, padded_length, order, round_shifted, span_stride,
        scores=SCRATCH, weights=SCRATCH,
    )  # fmt: skip
    mix = Launch(
        _MIX_VALUES, (places * ceil_div(value_dim, tiling.mix_channels),), weights=SCRATCH,
        **mixing, **shared, KEYS=tiling.mix_keys, CHANNELS=tiling.mix_channels,
        **heuristics.launch_options(card, tiling.mix_warps, tiling.mix_stages),
    )  # fmt: skip
    scratch = Scratch(rows * heads * padded_length, query.dtype)
    return Plan([score, softmax, _mix_with_cublas if odd_weights else mix], scratch)


def _mix_with_cublas(call: Attention[Tensor]) -> None:
    """After a 16-bit softmax, dropping the sink leaves eager's weights with an odd stride.

    cuBLAS then sums in an order that no dot reproduces, so here it gets the same operands.
    """
    values = call.values * call.value_scale if call.scaled_values else call.values
    (rows, heads, _, _), length = call.out.shape, values.shape[2]
    weights = values.new_empty(rows, heads, 1, length + 1)[..., :length]
    weights.copy_(call.scratch.view(rows, heads, 1, -1)[..., :length])
    call.out.copy_(weights @ reference.repeat_heads(values, heads))


def _run_reference(call: Attention[Tensor]) -> None:
    result = reference.decode_attention(
        call.query,
        call.keys,
        call.values,
        call.allowed,
        call.sink,
        value_scale=call.value_scale if call.scaled_values else None,
        scale=call.scale,
        softcap=call.softcap if call.capped else None,
        round_shifted_scores=call.round_shifted,
    )
    call.out.copy_(result)


attention_op = Operator("decode_attention", Attention, _plan)
