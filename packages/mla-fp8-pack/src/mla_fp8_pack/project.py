"""`project_pack_fp8`."""

import dataclasses

import torch

from . import reference
from ._heuristics import projection_tiling
from ._pack_arguments import check_packed, packed_head, pair_strides, require_shared_rope
from ._runtime.arguments import (
    Scale,
    finite,
    integer,
    join_scale,
    require_choice,
    require_tensor,
    split_scale,
)
from ._runtime.call import Call, T, Written
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div
from ._runtime.launch import Descriptor, Kernel, Launch
from ._runtime.operator import Operator
from ._runtime.plan import Plan
from ._runtime.spec import FP8_DTYPES, HALF_DTYPES, Spec

Tensor = torch.Tensor


def project_pack_fp8(
    latent: Tensor,
    kv_b_weight: Tensor,
    k_pe: Tensor,
    *,
    num_heads: int,
    nope_dim: int,
    k_scale_inv: Scale = 1.0,
    v_scale_inv: Scale = 1.0,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    """`kv_b_proj`, rounded to the input dtype, then `mla_kv_pack_quantize_fp8`, in one kernel.

    `latent` is `[s, rank]`, and `kv_b_weight` is `[num_heads * (nope_dim + Dv), rank]` with each
    head's key rows before its value rows. The other arguments and the result are the pack's.
    """
    require_tensor("latent", latent, 2)
    require_tensor("kv_b_weight", kv_b_weight, 2)
    require_tensor("k_pe", k_pe, 2, 3)
    heads, nope = integer("num_heads", num_heads, 1), integer("nope_dim", nope_dim, 1)
    tokens, columns = latent.shape[0], kv_b_weight.shape[0]
    if columns % heads or columns // heads <= nope:
        raise ValueError(
            f"kv_b_weight has {columns} rows; expected num_heads * (nope_dim + Dv) "
            f"= {heads} * ({nope} + Dv), with Dv of 1 or more"
        )
    require_choice("fp8_dtype", fp8_dtype, FP8_DTYPES)
    if k_out is None:
        k_out = latent.new_empty(size=(tokens, heads, nope + k_pe.shape[-1]), dtype=fp8_dtype)
    if v_out is None:
        v_out = latent.new_empty(size=(tokens, heads, columns // heads - nope), dtype=fp8_dtype)
    k_scales, k_factor = split_scale("k_scale_inv", k_scale_inv, finite)
    v_scales, v_factor = split_scale("v_scale_inv", v_scale_inv, finite)
    _project.run(
        _Project(
            latent=latent, kv_b_weight=kv_b_weight, k_pe=k_pe, k_out=k_out, v_out=v_out,
            k_scale_inv=k_scales, v_scale_inv=v_scales, k_factor=k_factor, v_factor=v_factor,
            heads=heads, nope=nope, fp8_dtype=fp8_dtype,
        )
    )  # fmt: skip
    return k_out, v_out


@dataclasses.dataclass(slots=True)
class _Project(Call[T]):
    latent: T
    kv_b_weight: T
    k_pe: T
    k_out: Written[T]
    v_out: Written[T]
    k_scale_inv: T | None
    v_scale_inv: T | None
    k_factor: float
    v_factor: float
    heads: int
    nope: int
    fp8_dtype: torch.dtype


def _plan(card: Hardware | None, call: _Project[Spec]) -> Plan:
    latent, weight, k_pe = call.latent, call.kv_b_weight, call.k_pe
    (tokens, rank), columns = latent.shape, weight.shape[0]
    latent.require_rows(HALF_DTYPES, latent.shape)
    if rank == 0:
        raise ValueError(f"latent has shape {list(latent.shape)}; expected 1 or more channels")
    weight.require_rows((latent.dtype,), (columns, rank))
    require_shared_rope(k_pe, tokens, latent.dtype, call.fp8_dtype)
    packed = (call.k_out, call.v_out, call.k_scale_inv, call.v_scale_inv)
    value_dim = columns // call.heads - call.nope
    check_packed((tokens, call.heads, call.nope, value_dim), k_pe, *packed, call.fp8_dtype)
    if tokens == 0:
        return Plan()
    if card is None:
        return Plan([_run_reference])

    aligned = all(spec.rows_aligned(16) and spec.stride(0) for spec in (latent, weight))
    tiling = projection_tiling(card, tokens, columns, aligned)
    tiles = ceil_div(tokens, tiling.tokens) * ceil_div(columns, tiling.columns)
    blocks = {"latent": tiling.tokens, "kv_b_weight": tiling.columns} if tiling.descriptors else {}
    launch = Launch(
        _PROJECT_PACK,
        (min(tiles, card.multiprocessors * tiling.programs_per_sm),),
        **{name: Descriptor(name, (rows, tiling.depth)) for name, rows in blocks.items()},
        token_count=tokens,
        latent_stride=latent.stride(0),
        weight_stride=weight.stride(0),
        rope_stride=k_pe.stride(0),
        k_strides=pair_strides(call.k_out),
        v_strides=pair_strides(call.v_out),
        LATENT=rank,
        BF16=latent.dtype == torch.bfloat16,
        H=packed_head(card, k_pe, *packed),
        T=tiling,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return Plan([launch])


def _run_reference(call: _Project[Tensor]) -> None:
    reference.project_pack_fp8(
        call.latent, call.kv_b_weight, call.k_pe, num_heads=call.heads, nope_dim=call.nope,
        k_out=call.k_out, v_out=call.v_out, fp8_dtype=call.fp8_dtype,
        k_scale_inv=join_scale(call.k_scale_inv, call.k_factor),
        v_scale_inv=join_scale(call.v_scale_inv, call.v_factor),
    )  # fmt: skip


_PROJECT_PACK = Kernel("._kernels.project", "project_pack", __package__)
_project = Operator("project_pack", _Project, _plan)
