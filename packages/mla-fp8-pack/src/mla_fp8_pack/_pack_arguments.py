"""What the pack and the projection share: their outputs, their rope and their scales."""

from typing import NamedTuple

import torch

from ._runtime.arguments import require_scale
from ._runtime.formats import Element, element_of
from ._runtime.hardware import Hardware
from ._runtime.integers import power_of_two_above
from ._runtime.spec import Spec, last_stride

LARGEST_DIM = 4096


class PackedHead(NamedTuple):
    """What a kernel is compiled for."""

    heads: int
    nope: int
    rope: int
    value_dim: int
    nope_block: int
    rope_block: int
    value_block: int
    k_scale_stride: int
    v_scale_stride: int
    element: Element


def check_packed(
    shape: tuple[int, int, int, int],
    rope: Spec,
    k_out: Spec,
    v_out: Spec | None,
    k_scale: Spec | None,
    v_scale: Spec | None,
    fp8_dtype: torch.dtype,
) -> None:
    """`shape` is (tokens, heads, nope, Dv)."""
    tokens, heads, nope, value = shape
    if max(nope, rope.shape[-1], value) > LARGEST_DIM:
        raise ValueError(
            f"the nope, rope and value sizes are {nope}, {rope.shape[-1]} and {value}; "
            f"expected at most {LARGEST_DIM} each"
        )
    k_out.require_rows((fp8_dtype,), (tokens, heads, nope + rope.shape[-1]))
    if v_out:
        v_out.require_rows((fp8_dtype,), (tokens, heads, value))
    require_scale(k_scale, heads)
    require_scale(v_scale, heads)


def require_shared_rope(
    k_pe: Spec, tokens: int, dtype: torch.dtype, fp8_dtype: torch.dtype
) -> None:
    k_pe.require_rows((dtype, fp8_dtype), (tokens, "rope"), (tokens, 1, "rope"))


def packed_head(
    card: Hardware,
    rope: Spec,
    k_out: Spec,
    v_out: Spec | None,
    k_scale: Spec | None,
    v_scale: Spec | None,
) -> PackedHead:
    _, heads, key = k_out.shape
    dims = (key - rope.shape[-1], rope.shape[-1], v_out.shape[2] if v_out else 0)
    nope_block, rope_block, value_block = [dim and power_of_two_above(dim) for dim in dims]
    return PackedHead(
        heads, *dims, nope_block, rope_block, value_block, last_stride(k_scale), last_stride(v_scale),
        element_of(card, k_out.dtype),
    )  # fmt: skip


def pair_strides(spec: Spec | None) -> tuple[int, int]:
    """Between tokens and between heads. A rope that all heads share has a head stride of 0."""
    if spec is None:
        return 0, 0
    return spec.stride(0), spec.stride(1) if len(spec.shape) == 3 else 0
