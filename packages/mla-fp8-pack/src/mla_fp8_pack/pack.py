"""`mla_kv_pack_quantize_fp8` and `pack_query`."""

import dataclasses

import torch

from . import reference
from ._heuristics import pack_blocking
from ._pack_arguments import (
    PackedHead,
    check_packed,
    packed_head,
    pair_strides,
    require_shared_rope,
)
from ._runtime.arguments import (
    Scale,
    finite,
    join_scale,
    require_choice,
    require_tensor,
    split_scale,
)
from ._runtime.call import Call, T, Written
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div
from ._runtime.launch import Argument, Kernel, Launch
from ._runtime.operator import Operator
from ._runtime.plan import Plan
from ._runtime.spec import FP8_DTYPES, HALF_DTYPES, Spec

Tensor = torch.Tensor


def mla_kv_pack_quantize_fp8(
    k_nope: Tensor,
    k_pe: Tensor,
    v: Tensor,
    k_scale_inv: Scale = 1.0,
    v_scale_inv: Scale = 1.0,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """FP8 `(k [s, H, nope + rope], v [s, H, Dv])` for MLA's prefill.

    Each byte is `round_nearest_even(clamp(fp32(x) * scale_inv, -max, max))`; NaN stays NaN.

    Args:
        k_nope: `[s, H, nope]`.
        k_pe: `[s, rope]` or `[s, 1, rope]`, shared by all heads. If already FP8, it is copied.
        v: `[s, H, Dv]`.
        k_scale_inv: A float, or an fp32 tensor, scalar or `[H]`.
        v_scale_inv: The same for the values.
        k_out: Receives the keys.
        v_out: Receives the values.
        fp8_dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        enable_pdl: False turns off programmatic dependent launch, which sm_90 and newer have.
    """
    require_tensor("k_nope", k_nope, 3)
    require_tensor("k_pe", k_pe, 2, 3)
    require_tensor("v", v, 3)
    require_choice("fp8_dtype", fp8_dtype, FP8_DTYPES)
    if k_out is None:
        k_out = _joined(k_nope, k_pe, fp8_dtype)
    if v_out is None:
        v_out = k_nope.new_empty(size=v.shape, dtype=fp8_dtype)
    k_scales, k_factor = split_scale("k_scale_inv", k_scale_inv, finite)
    v_scales, v_factor = split_scale("v_scale_inv", v_scale_inv, finite)
    _pack_kv.run(
        _PackKeysAndValues(
            k_nope=k_nope, k_pe=k_pe, v=v, k_out=k_out, v_out=v_out,
            k_scale_inv=k_scales, v_scale_inv=v_scales, k_factor=k_factor, v_factor=v_factor,
            fp8_dtype=fp8_dtype, dependent=enable_pdl is None or bool(enable_pdl),
        )
    )  # fmt: skip
    return k_out, v_out


def pack_query(
    q_nope: Tensor,
    q_pe: Tensor,
    scale_inv: Scale = 1.0,
    *,
    out: Tensor | None = None,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
) -> Tensor:
    """`q_nope [s, H, nope]` and `q_pe [s, H, rope]` side by side in FP8, rounded as the keys are."""
    require_tensor("q_nope", q_nope, 3)
    require_tensor("q_pe", q_pe, 3)
    require_choice("fp8_dtype", fp8_dtype, FP8_DTYPES)
    if out is None:
        out = _joined(q_nope, q_pe, fp8_dtype)
    scales, factor = split_scale("scale_inv", scale_inv, finite)
    _pack_query.run(
        _PackQuery(
            q_nope=q_nope,
            q_pe=q_pe,
            out=out,
            scale_inv=scales,
            k_factor=factor,
            fp8_dtype=fp8_dtype,
        )
    )
    return out


def _joined(nope: Tensor, rope: Tensor, fp8_dtype: torch.dtype) -> Tensor:
    tokens, heads, channels = nope.shape
    return nope.new_empty(size=(tokens, heads, channels + rope.shape[-1]), dtype=fp8_dtype)


@dataclasses.dataclass(slots=True)
class _PackKeysAndValues(Call[T]):
    k_nope: T
    k_pe: T
    v: T
    k_out: Written[T]
    v_out: Written[T]
    k_scale_inv: T | None
    v_scale_inv: T | None
    k_factor: float
    v_factor: float
    fp8_dtype: torch.dtype
    dependent: bool


@dataclasses.dataclass(slots=True)
class _PackQuery(Call[T]):
    q_nope: T
    q_pe: T
    out: Written[T]
    scale_inv: T | None
    k_factor: float  # the kernel packs a query as it does a key
    fp8_dtype: torch.dtype


def _launch(
    card: Hardware,
    head: PackedHead,
    nope: Spec,
    rope: Spec,
    value: Spec | None,
    k_out: Spec,
    v_out: Spec | None,
    dependent: bool,
    **scales: object,
) -> Launch:
    pairs = nope.shape[0] * head.heads
    if pairs >= 1 << 31:
        raise ValueError(
            f"{nope.name} has {pairs} (token, head) pairs; expected fewer than 2 ** 31"
        )
    blocking = pack_blocking(card, pairs, head.nope_block + head.rope_block + head.value_block)
    dependent = dependent and card.dependent_launch
    return Launch(
        _PACK,
        (ceil_div(pairs, blocking.rows),),
        nope=Argument(nope.name),
        rope=Argument(rope.name),
        value=value and Argument(value.name),
        k_out=Argument(k_out.name),
        v_out=v_out and Argument(v_out.name),
        **scales,
        pairs=pairs,
        nope_strides=pair_strides(nope),
        rope_strides=pair_strides(rope),
        value_strides=pair_strides(value),
        k_strides=pair_strides(k_out),
        v_strides=pair_strides(v_out),
        H=head,
        BLOCK=blocking.rows,
        DEPENDENT=dependent,
        launch_pdl=dependent,
        num_warps=blocking.warps,
    )


def _plan_keys_and_values(card: Hardware | None, call: _PackKeysAndValues[Spec]) -> Plan:
    k_nope, k_pe, v = call.k_nope, call.k_pe, call.v
    tokens, heads, nope = k_nope.shape
    k_nope.require_rows(HALF_DTYPES, k_nope.shape)
    require_shared_rope(k_pe, tokens, k_nope.dtype, call.fp8_dtype)
    v.require_rows((k_nope.dtype,), (tokens, heads, "Dv"))
    packed = (call.k_out, call.v_out, call.k_scale_inv, call.v_scale_inv)
    check_packed((tokens, heads, nope, v.shape[2]), k_pe, *packed, call.fp8_dtype)
    if call.k_out.empty and call.v_out.empty:
        return Plan()
    if card is None:
        return Plan([_reference_keys_and_values])
    head = packed_head(card, k_pe, *packed)
    return Plan([_launch(card, head, k_nope, k_pe, v, call.k_out, call.v_out, call.dependent)])


def _reference_keys_and_values(call: _PackKeysAndValues[Tensor]) -> None:
    reference.mla_kv_pack_quantize_fp8(
        call.k_nope, call.k_pe, call.v, k_out=call.k_out, v_out=call.v_out, fp8_dtype=call.fp8_dtype,
        k_scale_inv=join_scale(call.k_scale_inv, call.k_factor),
        v_scale_inv=join_scale(call.v_scale_inv, call.v_factor),
    )  # fmt: skip


def _plan_query(card: Hardware | None, call: _PackQuery[Spec]) -> Plan:
    q_nope, q_pe, out = call.q_nope, call.q_pe, call.out
    tokens, heads, nope = q_nope.shape
    q_nope.require_rows(HALF_DTYPES, q_nope.shape)
    q_pe.require_rows((q_nope.dtype,), (tokens, heads, "rope"))
    check_packed((tokens, heads, nope, 0), q_pe, out, None, call.scale_inv, None, call.fp8_dtype)
    if out.empty:
        return Plan()
    if card is None:
        return Plan([_reference_query])
    head = packed_head(card, q_pe, out, None, call.scale_inv, None)
    scales = {"k_scale_inv": Argument("scale_inv"), "v_scale_inv": None, "v_factor": 1.0}
    return Plan([_launch(card, head, q_nope, q_pe, None, out, None, True, **scales)])


def _reference_query(call: _PackQuery[Tensor]) -> None:
    scale = join_scale(call.scale_inv, call.k_factor)
    reference.pack_query(call.q_nope, call.q_pe, scale, out=call.out, fp8_dtype=call.fp8_dtype)


_PACK = Kernel("._kernels.pack", "pack", __package__)
_pack_kv = Operator("pack_kv", _PackKeysAndValues, _plan_keys_and_values)
_pack_query = Operator("pack_query", _PackQuery, _plan_query)
