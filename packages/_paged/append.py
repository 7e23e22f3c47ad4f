"""`append_kv`: write new tokens into a paged cache."""

import dataclasses
import math

import torch

from .._runtime.arguments import Scale, join_scale, require_scale, split_scale
from .._runtime.call import Call, T, Written
from .._runtime.formats import cache_format, row_channels
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan, Step
from .._runtime.slots import validate_slots
from .._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec
from . import reference
from .checks import join_block_scales, require_caches, split_block_scales

Tensor = torch.Tensor
_BLOCK_ELEMENTS = 2048  # four warps, with 16 values for each thread


def append_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    validate: bool = False,
    block_scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Store `key / k_scale` and `value / v_scale`, rounded to the caches' dtype.

    Args:
        key: `[tokens, Hkv, D]` or `[B, T, Hkv, D]`.
        value: The same, with `Dv` last.
        key_cache: `[pages, page_size, Hkv, D]`. FP8 rounds to nearest even and saturates.
        value_cache: `[pages, page_size, Hkv, Dv]`.
        slots: `[tokens]` or `[B, T]`, each `page * page_size + offset`. One outside the cache is
            skipped, so negative slots mark padding.
        k_scale: A float, or an fp32 tensor, scalar or `[Hkv]`.
        v_scale: The same for values.
        validate: Sync, and raise for a slot past the cache's end.
        block_scales: `(key_scales, value_scales)`, each `[pages, page_size, Hkv, D / 16]` in e4m3,
            which are written too. The caches are then NVFP4, uint8 `[pages, page_size, Hkv, D / 2]`.
    """
    call = _Append(key=key, value=value, key_cache=key_cache, value_cache=value_cache, slots=slots)
    if k_scale is not None or v_scale is not None:
        call.k_scale, call.k_factor = split_scale("k_scale", k_scale)
        call.v_scale, call.v_factor = split_scale("v_scale", v_scale)
        call.scaled = True
    if block_scales is not None:
        call.layout, (call.key_scales, call.value_scales) = (
            "nvfp4",
            split_block_scales(block_scales),
        )
    call.validate = bool(validate)
    _append.run(call)


@dataclasses.dataclass(slots=True)
class _Append(Call[T]):
    key: T
    value: T
    key_cache: Written[T]
    value_cache: Written[T]
    slots: T
    k_scale: T | None = None
    v_scale: T | None = None
    k_factor: float = 1.0
    v_factor: float = 1.0
    scaled: bool = False
    validate: bool = False
    layout: str = "flat"
    key_scales: Written[T] | None = None
    value_scales: Written[T] | None = None


def _plan(card: Hardware | None, call: _Append[Spec]) -> Plan:
    key = call.key
    key.require_dtype(*HALF_DTYPES)
    require_caches(call.key_cache, call.value_cache, key.dtype, call.key_scales, call.value_scales)
    heads = call.key_cache.shape[2]
    head_dim, value_dim = (
        row_channels(cache.shape[3], call.layout) for cache in (call.key_cache, call.value_cache)
    )
    key.require_rows(HALF_DTYPES, ("tokens", heads, head_dim), ("B", "T", heads, head_dim))
    leading = key.shape[:-2]
    call.value.require_rows((key.dtype,), (*leading, heads, value_dim))
    call.slots.require_rows(INDEX_DTYPES, leading)
    require_scale(call.k_scale, heads)
    require_scale(call.v_scale, heads)
    if key.empty:
        return Plan()
    write: Step = _run_reference if card is None else _launch(card, call)
    return Plan([_validate, write] if call.validate else [write])


def _launch(card: Hardware, call: _Append[Spec]) -> Launch:
    pages, page_size, heads, _ = call.key_cache.shape
    batched = len(call.slots.shape) == 2

    def strides(new: Spec) -> tuple[int, int, int]:
        return new.stride(0) if batched else 0, new.stride(-3), new.stride(-2)

    count = math.prod(call.slots.shape) * heads
    key_block, value_block = (power_of_two_above(new.shape[-1]) for new in (call.key, call.value))
    block = max(_BLOCK_ELEMENTS // max(key_block, value_block), 1)
    return Launch(
        _APPEND,
        (ceil_div(count, block),),
        count=count,
        tokens=call.slots.shape[-1],
        capacity=pages * page_size,
        slots_row_stride=call.slots.stride(0) if batched else 0,
        key_strides=strides(call.key),
        value_strides=strides(call.value),
        KEYS=cache_format(card, call.key_cache, call.k_scale, call.layout, call.key_scales),
        VALUES=cache_format(card, call.value_cache, call.v_scale, call.layout, call.value_scales),
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        SCALED=call.scaled,
        HEADS=heads,
        BLOCK=block,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
    )


def _validate(call: _Append[Tensor]) -> None:
    validate_slots(call.slots, call.key_cache)


def _run_reference(call: _Append[Tensor]) -> None:
    reference.append_kv(
        call.key, call.value, call.key_cache, call.value_cache, call.slots,
        k_scale=join_scale(call.k_scale, call.k_factor),
        v_scale=join_scale(call.v_scale, call.v_factor),
        block_scales=join_block_scales(call.key_scales, call.value_scales),
    )  # fmt: skip


_APPEND = Kernel(".kernels.append", "append", __package__)
_append = Operator("append_kv", _Append, _plan)
