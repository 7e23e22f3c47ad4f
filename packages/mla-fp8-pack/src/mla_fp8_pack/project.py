"""`project_pack_fp8`."""

from typing import Any

import torch

from . import heuristics, reference
from ._pack_arguments import check_packed, output, packed_head, pair_strides, require_shared_rope
from ._runtime.arguments import Scale, finite, integer, join_scale, require_tensor, split_scale
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, Spec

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
    k_out = output(k_out, latent, (tokens, heads, nope + k_pe.shape[-1]), fp8_dtype)
    v_out = output(v_out, latent, (tokens, heads, columns // heads - nope), fp8_dtype)
    k_scales, k_factor = split_scale("k_scale_inv", k_scale_inv, finite)
    v_scales, v_factor = split_scale("v_scale_inv", v_scale_inv, finite)
    _project_op(
        latent, kv_b_weight, k_pe, k_out, v_out, k_scales, v_scales, k_factor, v_factor,
        heads, nope, fp8_dtype == torch.float8_e5m2,
    )  # fmt: skip
    return k_out, v_out


def _prepare(
    card: Hardware | None,
    latent: Spec,
    kv_b_weight: Spec,
    k_pe: Spec,
    k_out: Spec,
    v_out: Spec,
    k_scale_inv: Spec | None,
    v_scale_inv: Spec | None,
    heads: int,
    nope: int,
    e5m2: bool,
) -> Runner:
    (tokens, rank), columns = latent.shape, kv_b_weight.shape[0]
    latent.require_rows(HALF_DTYPES, latent.shape)
    if rank == 0:
        raise ValueError(f"latent has shape {list(latent.shape)}; expected 1 or more channels")
    kv_b_weight.require_rows((latent.dtype,), (columns, rank))
    require_shared_rope(k_pe, tokens, latent.dtype, e5m2)
    packed = (k_out, v_out, k_scale_inv, v_scale_inv)
    check_packed((tokens, heads, nope, columns // heads - nope), k_pe, *packed, e5m2)
    if tokens == 0:
        return do_nothing

    def run_reference(*arguments: Any) -> None:
        *inputs, k_out, v_out, k_scales, v_scales, k_factor, v_factor = arguments
        reference.project_pack_fp8(
            *inputs, num_heads=heads, nope_dim=nope, k_out=k_out, v_out=v_out, fp8_dtype=k_out.dtype,
            k_scale_inv=join_scale(k_scales, k_factor), v_scale_inv=join_scale(v_scales, v_factor),
        )  # fmt: skip

    if card is None:
        return run_reference
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    from ._runtime.launch import Launch
    from .kernels.project import project_pack

    aligned = all(spec.rows_aligned(16) and spec.stride(0) for spec in (latent, kv_b_weight))
    tiling = heuristics.projection_tiling(card, tokens, columns, aligned)
    tiles = ceil_div(tokens, tiling.tokens) * ceil_div(columns, tiling.columns)
    launch = Launch(
        project_pack,
        (min(tiles, card.multiprocessors * tiling.programs_per_sm),),
        token_count=tokens,
        latent_stride=latent.stride(0),
        weight_stride=kv_b_weight.stride(0),
        rope_stride=k_pe.stride(0),
        k_strides=pair_strides(k_out),
        v_strides=pair_strides(v_out),
        LATENT=rank,
        DTYPE=tl.bfloat16 if latent.dtype == torch.bfloat16 else tl.float16,
        H=packed_head(card, k_pe, *packed),
        T=tiling,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )

    def run_with_descriptors(latent: Tensor, weight: Tensor, *rest: Any) -> None:
        launch(
            TensorDescriptor.from_tensor(latent, [tiling.tokens, tiling.depth]),
            TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth]),
            *rest,
        )

    return run_with_descriptors if tiling.descriptors else launch


_project_op = Operator(
    "mla_fp8_pack::project_pack",
    "Tensor latent, Tensor kv_b_weight, Tensor k_pe, Tensor(a!) k_out, Tensor(b!) v_out, "
    "Tensor? k_scale_inv, Tensor? v_scale_inv, float k_factor, float v_factor, "
    "int heads, int nope, bool e5m2",
    _prepare,
)
