"""`rotate_and_write_latent`: all that lies between MLA's projections and its attention."""

import dataclasses
from typing import NamedTuple

import torch

from . import reference
from ._cache_checks import require_cache, require_new_rows, validate_positions
from ._heuristics import rotation_blocking
from ._runtime.arguments import (
    Scale,
    finite,
    join_scale,
    require_choice,
    require_scale,
    require_tensor,
    split_scale,
)
from ._runtime.call import Call, T, Written
from ._runtime.formats import LAYOUTS, cache_format
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above
from ._runtime.launch import Kernel, Launch
from ._runtime.operator import Operator
from ._runtime.plan import Plan, Step
from ._runtime.slots import validate_slots
from ._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec
from ._runtime.v4_formats import V4_ROWS

Tensor = torch.Tensor


def rotate_and_write_latent(
    q_pe: Tensor,
    latent: Tensor,
    k_pe: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = True,
    layout: str = "flat",
    scale: Scale = 1.0,
    validate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Norm the latent, rotate both ropes, and write the cache. Returns the rotated `q_pe`.

    Args:
        q_pe: `[s, H, rope]`.
        latent: `[s, 512]`; `[s, 448]` in V4's layouts; or any width in the flat one.
        k_pe: `[s, rope]` or `[s, 1, rope]`.
        positions: `[s]`. One outside `cos_sin` gives NaN in its query, and writes nothing.
        cos_sin: `[positions, rope]`: the cosines and then the sines, in fp32 or 16 bits.
        cache: As for `write_latent_cache`.
        slots: The same.
        norm_weight: `[latent]`, of a norm in Llama's style; None for no norm. V4's layouts take
            `[512]`, as those models norm the rope with the latent.
        eps: The norm's.
        interleaved: Whether neighbouring channels rotate together, or the two halves.
        layout: As for `write_latent_cache`.
        scale: The same.
        validate: Sync, and raise for a bad position or a slot past the cache's end.
        out: Receives the result. It may be a view, such as the end of a whole query.
    """
    require_tensor("q_pe", q_pe, 3)
    require_tensor("latent", latent, 2)
    require_choice("layout", layout, LAYOUTS)
    if out is None:
        out = q_pe.new_empty(size=q_pe.shape)
    call = _Rotate(
        q_pe=q_pe, latent=latent, k_pe=k_pe, positions=positions, cos_sin=cos_sin, cache=cache,
        slots=slots, norm_weight=norm_weight, out=out, eps=finite("eps", eps),
        interleaved=bool(interleaved), layout=layout,
    )  # fmt: skip
    call.scale, call.factor = split_scale("scale", scale)
    call.scaled = layout != "flat" and (call.scale is not None or call.factor != 1)
    call.validate = bool(validate)
    _rotate.run(call)
    return out


@dataclasses.dataclass(slots=True)
class _Rotate(Call[T]):
    q_pe: T
    latent: T
    k_pe: T
    positions: T
    cos_sin: T
    cache: Written[T]
    slots: T
    norm_weight: T | None
    out: Written[T]
    eps: float
    interleaved: bool
    layout: str
    scale: T | None = None
    factor: float = 1.0
    scaled: bool = False
    validate: bool = False


class _Shape(NamedTuple):
    heads: int
    rank: int
    rope: int
    rank_block: int
    rope_block: int
    interleaved: bool


def _check(call: _Rotate[Spec]) -> None:
    latent, (tokens, rank) = call.latent, call.latent.shape
    require_cache(call.cache, call.layout, call.scaled)
    rope = require_new_rows(latent, call.k_pe, call.cache, call.slots, call.layout)
    if rope == 0 or rope % 2:
        raise ValueError(f"k_pe has {rope} channels; expected an even number, 2 or more")
    call.q_pe.require_rows((latent.dtype,), (tokens, "H", rope))
    call.out.require_rows((latent.dtype,), call.q_pe.shape)
    call.positions.require_rows(INDEX_DTYPES, (tokens,))
    call.cos_sin.require_rows((torch.float32, *HALF_DTYPES), ("positions", rope))
    if call.cos_sin.empty:
        raise ValueError("cos_sin has no rows; expected one for each position")
    if call.norm_weight:
        normed = rank + rope if call.layout in V4_ROWS else rank
        call.norm_weight.require_rows((latent.dtype,), (normed,))
    require_scale(call.scale)


def _plan(card: Hardware | None, call: _Rotate[Spec]) -> Plan:
    _check(call)
    (tokens, heads, rope), rank, cache = call.q_pe.shape, call.latent.shape[1], call.cache
    if tokens == 0:
        return Plan()
    step: Step = _run_reference
    if card is not None:
        blocks = power_of_two_above(rank), power_of_two_above(rope)
        blocking = rotation_blocking(card, tokens, heads, blocks[1])
        step = Launch(
            _KERNEL, (tokens * (ceil_div(heads, blocking.rows) or 1),),
            count=call.slots.shape[0], capacity=cache.shape[0] * cache.shape[1],
            table_rows=call.cos_sin.shape[0], table_stride=call.cos_sin.stride(0),
            latent_stride=call.latent.stride(0), rope_stride=call.k_pe.stride(0),
            query_strides=(call.q_pe.stride(0), call.q_pe.stride(1)),
            out_strides=(call.out.stride(0), call.out.stride(1)),
            F=cache_format(card, cache, call.scale, call.layout),
            S=_Shape(heads, rank, rope, *blocks, call.interleaved), HEADS=blocking.rows,
            DEPENDENT=card.dependent_launch, launch_pdl=card.dependent_launch,
            num_warps=blocking.warps, enable_fp_fusion=False,
        )  # fmt: skip
    return Plan([_validate, step] if call.validate else [step])


def _validate(call: _Rotate[Tensor]) -> None:
    validate_positions(call.positions, call.cos_sin)
    validate_slots(call.slots, call.cache)


def _run_reference(call: _Rotate[Tensor]) -> None:
    reference.rotate_and_write_latent(
        call.q_pe, call.latent, call.k_pe, call.positions, call.cos_sin, call.cache, call.slots,
        norm_weight=call.norm_weight, eps=call.eps, interleaved=call.interleaved,
        layout=call.layout, scale=join_scale(call.scale, call.factor), out=call.out,
    )  # fmt: skip


_KERNEL = Kernel("._kernels.rotate", "rotate_and_write", __package__)
_rotate = Operator("rotate_and_write_latent", _Rotate, _plan)
