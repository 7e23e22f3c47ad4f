"""`mla_kv_pack_quantize_fp8` and `pack_query`."""

from typing import Any

import torch

from . import heuristics, reference
from ._pack_arguments import check_packed, output, packed_head, pair_strides, require_shared_rope
from ._runtime.arguments import Scale, finite, join_scale, require_tensor, split_scale
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, Spec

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
    tokens, heads, nope = k_nope.shape
    k_out = output(k_out, k_nope, (tokens, heads, nope + k_pe.shape[-1]), fp8_dtype)
    v_out = output(v_out, k_nope, v.shape, fp8_dtype)
    k_scales, k_factor = split_scale("k_scale_inv", k_scale_inv, finite)
    v_scales, v_factor = split_scale("v_scale_inv", v_scale_inv, finite)
    _pack_kv_op(
        k_nope, k_pe, v, k_out, v_out, k_scales, v_scales, k_factor, v_factor,
        fp8_dtype == torch.float8_e5m2, enable_pdl is None or bool(enable_pdl),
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
    tokens, heads, nope = q_nope.shape
    out = output(out, q_nope, (tokens, heads, nope + q_pe.shape[2]), fp8_dtype)
    scales, factor = split_scale("scale_inv", scale_inv, finite)
    _pack_query_op(q_nope, q_pe, out, scales, factor, fp8_dtype == torch.float8_e5m2)
    return out


def _launch(
    card: Hardware,
    dependent: bool,
    nope: Spec,
    rope: Spec,
    value: Spec | None,
    k_out: Spec,
    v_out: Spec | None,
    k_scale: Spec | None,
    v_scale: Spec | None,
) -> Runner:
    from ._runtime.launch import Launch
    from .kernels.pack import pack

    head = packed_head(card, rope, k_out, v_out, k_scale, v_scale)
    pairs = nope.shape[0] * head.heads
    if pairs >= 1 << 31:
        raise ValueError(
            f"{nope.name} has {pairs} (token, head) pairs; expected fewer than 2 ** 31"
        )
    width = head.nope_block + head.rope_block + head.value_block
    blocking = heuristics.pack_blocking(card, pairs, width)
    dependent = dependent and card.dependent_launch
    return Launch(
        pack,
        (ceil_div(pairs, blocking.rows),),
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


def _prepare_kv(
    card: Hardware | None,
    k_nope: Spec,
    k_pe: Spec,
    v: Spec,
    k_out: Spec,
    v_out: Spec,
    k_scale_inv: Spec | None,
    v_scale_inv: Spec | None,
    e5m2: bool,
    dependent: bool,
) -> Runner:
    tokens, heads, nope = k_nope.shape
    k_nope.require_rows(HALF_DTYPES, k_nope.shape)
    require_shared_rope(k_pe, tokens, k_nope.dtype, e5m2)
    v.require_rows((k_nope.dtype,), (tokens, heads, "Dv"))
    packed = (k_out, v_out, k_scale_inv, v_scale_inv)
    check_packed((tokens, heads, nope, v.shape[2]), k_pe, *packed, e5m2)
    if k_out.empty and v_out.empty:
        return do_nothing
    if card is not None:
        return _launch(card, dependent, k_nope, k_pe, v, *packed)

    def run_reference(*arguments: Any) -> None:
        k_nope, k_pe, v, k_out, v_out, k_scales, v_scales, k_factor, v_factor = arguments
        scales = join_scale(k_scales, k_factor), join_scale(v_scales, v_factor)
        reference.mla_kv_pack_quantize_fp8(k_nope, k_pe, v, *scales, k_out, v_out, k_out.dtype)

    return run_reference


def _prepare_query(
    card: Hardware | None, q_nope: Spec, q_pe: Spec, out: Spec, scale_inv: Spec | None, e5m2: bool
) -> Runner:
    tokens, heads, nope = q_nope.shape
    q_nope.require_rows(HALF_DTYPES, q_nope.shape)
    q_pe.require_rows((q_nope.dtype,), (tokens, heads, "rope"))
    check_packed((tokens, heads, nope, 0), q_pe, out, None, scale_inv, None, e5m2)
    if out.empty:
        return do_nothing
    launch = card and _launch(card, True, q_nope, q_pe, None, out, None, scale_inv, None)

    def run(
        q_nope: Tensor, q_pe: Tensor, out: Tensor, scales: Tensor | None, factor: float
    ) -> None:
        if launch:
            launch(q_nope, q_pe, None, out, None, scales, None, factor, 1.0)
        else:
            scale = join_scale(scales, factor)
            reference.pack_query(q_nope, q_pe, scale, out=out, fp8_dtype=out.dtype)

    return run


_pack_kv_op = Operator(
    "mla_fp8_pack::pack_kv",
    "Tensor k_nope, Tensor k_pe, Tensor v, Tensor(a!) k_out, Tensor(b!) v_out, "
    "Tensor? k_scale_inv, Tensor? v_scale_inv, float k_factor, float v_factor, "
    "bool e5m2, bool dependent",
    _prepare_kv,
)
_pack_query_op = Operator(
    "mla_fp8_pack::pack_query",
    "Tensor q_nope, Tensor q_pe, Tensor(a!) out, Tensor? scale_inv, float factor, bool e5m2",
    _prepare_query,
)
