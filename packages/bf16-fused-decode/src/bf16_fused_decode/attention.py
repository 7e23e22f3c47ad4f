"""`decode_attention`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import heuristics, reference
from ._runtime.arguments import finite, positive, require_tensor
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, Spec
from .aten_orders import softmax_order

if TYPE_CHECKING:
    from ._runtime.launch import Launch

Tensor = torch.Tensor
LARGEST_HEAD = 256


def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    allowed: Tensor | None = None,
    sink: Tensor | None = None,
    value_scale: float | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    round_shifted_scores: bool = False,
) -> Tensor:
    """transformers' eager attention for one token: `r(r(softmax(r(r(q . k) * scale))) . v)`.

    Args:
        query: `[B, Hq, 1, D]`.
        keys: `[B, Hkv, L, D]`.
        values: `[B, Hkv, L, Dv]`. The result is `[B, Hq, 1, Dv]`.
        allowed: `[L]`, `[B, L]` or `[B, 1, 1, L]`; boolean, or additive in the query's dtype.
        sink: `[Hq]`, one more logit at the row's end, dropped after the softmax.
        value_scale: The values become `r(values * value_scale)` first.
        scale: `D ** -0.5` by default.
        softcap: Gemma2's `r(r(tanh(r(score / softcap))) * softcap)`.
        round_shifted_scores: Round `score - max` before the softmax, as GPT-OSS and MiMo do.
            With a sink, the last product then runs through cuBLAS, to keep eager's bits.
    """
    require_tensor("query", query, 4)
    require_tensor("values", values, 4)
    out = query.new_empty((*query.shape[:3], values.shape[3]))
    attention_op(
        query, keys, values, allowed, sink, out, None,
        max(query.shape[3], 1) ** -0.5 if scale is None else finite("scale", scale),
        1.0 if softcap is None else positive("softcap", softcap),
        1.0 if value_scale is None else finite("value_scale", value_scale),
        softcap is not None, value_scale is not None, bool(round_shifted_scores),
    )  # fmt: skip
    return out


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


def _check(query: Spec, keys: Spec, values: Spec, allowed: Spec | None, sink: Spec | None) -> None:
    query.require_rows(HALF_DTYPES, ("B", "Hq", 1, "D"))
    rows, heads, _, head_dim = query.shape
    keys.require_rows((query.dtype,), (rows, "Hkv", "L", head_dim))
    _, kv_heads, length, _ = keys.shape
    values.require_rows((query.dtype,), (rows, kv_heads, length, "Dv"))
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"query has {heads} heads; expected a multiple of the {kv_heads} in keys")
    for spec in (keys, values):
        if not 1 <= spec.shape[3] <= LARGEST_HEAD:
            raise ValueError(
                f"{spec.name} has a head size of {spec.shape[3]}; expected 1 to {LARGEST_HEAD}"
            )
    if allowed:
        forms = [(n, *ones, length) for n in dict.fromkeys((rows, 1)) for ones in ((), (1, 1))]
        allowed.require_rows((torch.bool, query.dtype), (length,), *forms)
    if sink:
        sink.require_rows((query.dtype, torch.float32), (heads,))


def softmax_launch(
    card: Hardware,
    rows: int,
    heads: int,
    length: int,
    padded_length: int,
    dtype: torch.dtype,
    sink_dtype: torch.dtype | None,
    round_shifted: bool,
) -> "Launch":
    from ._runtime.launch import Launch
    from .kernels.softmax import softmax_rows

    # Asked for an fp32 softmax, ATen widens bf16 first but reads fp16 as it is.
    widening = dtype == torch.float16 and not round_shifted and sink_dtype != torch.float32
    size = length + (sink_dtype is not None)
    order = softmax_order(size, 2 if round_shifted or widening else 4, widening)
    warps = 4 if order.lanes == 32 else 32
    return Launch(
        softmax_rows,
        (rows * heads,),
        length=length,
        padded_length=padded_length,
        HEADS=heads,
        LANES=order.lanes,
        VECTOR=order.vector,
        SCALAR_TAIL=order.scalar_tail,
        ROUND_SHIFTED=round_shifted,
        BLOCK=256 * warps,
        **heuristics.launch_options(card, warps),
    )


def _mix_with_cublas(padded: Tensor, values: Tensor, rotation: Tensor | None, out: Tensor) -> None:
    """After a 16-bit softmax, dropping the sink leaves eager's weights with an odd stride.

    cuBLAS then sums in an order that no dot reproduces, so here it gets the same operands.
    """
    length = values.shape[2]
    weights = padded.new_empty(*padded.shape[:3], length + 1)[..., :length]
    weights.copy_(padded[..., :length])
    if rotation is not None:
        values = values[:, :, (torch.arange(length, device=values.device) + rotation) % length]
    out.copy_(weights @ reference.repeat_heads(values, out.shape[1]))


def _prepare(
    card: Hardware | None,
    query: Spec,
    keys: Spec,
    values: Spec,
    allowed: Spec | None,
    sink: Spec | None,
    out: Spec,
    rotation: Spec | None,
    capped: bool,
    scaled_values: bool,
    round_shifted: bool,
) -> Runner:
    _check(query, keys, values, allowed, sink)
    if out.empty:
        return do_nothing

    def run_reference(*arguments: Any) -> None:
        query, keys, values, allowed, sink, out, _, scale, softcap, value_scale = arguments
        result = reference.decode_attention(
            query,
            keys,
            values,
            allowed,
            sink,
            value_scale=value_scale if scaled_values else None,
            scale=scale,
            softcap=softcap if capped else None,
            round_shifted_scores=round_shifted,
        )
        out.copy_(result)

    def give_zeros(*arguments: Any) -> None:
        arguments[5].zero_()

    if keys.empty:
        return give_zeros
    if card is None:
        return run_reference
    from ._runtime.launch import Launch
    from .kernels import attention as kernels

    (rows, kv_heads, length, head_dim), heads, value_dim = keys.shape, query.shape[1], out.shape[3]
    group = heads // kv_heads
    # An fp32 sink promotes the whole row, so that nothing is rounded.
    round_shifted = round_shifted and not (sink and sink.dtype == torch.float32)
    odd_weights = round_shifted and sink is not None
    tiling = heuristics.attention_tiling(
        card, rows * kv_heads, group, None if odd_weights else length, head_dim, value_dim
    )
    variant = _Variant(
        kv_heads, group, tiling.heads, head_dim, max(power_of_two_above(head_dim), 16), value_dim,
        allowed is not None and allowed.dtype != torch.bool, torch.finfo(query.dtype).min,
        capped, scaled_values, round_shifted,
    )  # fmt: skip
    places = rows * kv_heads * ceil_div(group, tiling.heads)
    channel_blocks = ceil_div(value_dim, tiling.mix_channels)
    scoring = {
        "allowed_stride": allowed.stride(0) if allowed and len(allowed.shape) > 1 else 0,
        "query_strides": (query.stride(0), query.stride(1)),
        "key_strides": tuple(map(keys.stride, range(3))),
    }
    mixing = {"value_strides": tuple(map(values.stride, range(3))), "CHANNELS": tiling.mix_channels}
    shared = {"length": length, "V": variant}

    if tiling.single_launch_keys:
        attend = Launch(
            kernels.attend_short_rows,
            (places, channel_blocks),
            **scoring,
            **mixing,
            **shared,
            KEYS=tiling.single_launch_keys,
            **heuristics.launch_options(card, tiling.single_launch_warps),
        )

        def run_short(*arguments: Any) -> None:
            *leading, softcap, value_scale = arguments
            attend(*leading, softcap, 1 / softcap, value_scale)

        return run_short

    tiles = ceil_div(length, tiling.score_keys)
    shared["padded_length"] = padded_length = tiles * tiling.score_keys
    score = Launch(
        kernels.score_keys,
        (places * tiles,),
        **scoring,
        **shared,
        KEYS=tiling.score_keys,
        **heuristics.launch_options(card, warps=4),
    )
    softmax = softmax_launch(
        card,
        rows,
        heads,
        length,
        padded_length,
        query.dtype,
        sink.dtype if sink else None,
        round_shifted,
    )
    mix = Launch(
        kernels.mix_values,
        (places * channel_blocks,),
        **mixing,
        **shared,
        KEYS=tiling.mix_keys,
        **heuristics.launch_options(card, tiling.mix_warps, tiling.mix_stages),
    )

    def run_long(*arguments: Any) -> None:
        query, keys, values, allowed, sink, out, rotation, scale, softcap, value_scale = arguments
        scratch = query.new_empty(rows * heads * padded_length)
        score(query, keys, allowed, scratch, rotation, scale, softcap, 1 / softcap)
        softmax(scratch, sink, scratch)
        if odd_weights:
            scaled = values * value_scale if scaled_values else values
            _mix_with_cublas(scratch.view(rows, heads, 1, -1), scaled, rotation, out)
        else:
            mix(scratch, values, out, rotation, value_scale)

    return run_long


# `rotation` is for the fused step alone, whose sliding layers keep their cache as a ring.
attention_op = Operator(
    "bf16_fused_decode::decode_attention",
    "Tensor query, Tensor keys, Tensor values, Tensor? allowed, Tensor? sink, Tensor(a!) out, "
    "Tensor? rotation, float scale, float softcap, float value_scale, "
    "bool capped, bool scaled_values, bool round_shifted",
    _prepare,
)
