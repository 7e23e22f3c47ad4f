"""`append_kv`: write new tokens into a paged cache."""

import math
from typing import Any, NamedTuple

import torch

from . import reference
from ._checks import require_caches
from ._runtime.arguments import Scale, join_scale, require_scale, require_tensor, split_scale
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above
from ._runtime.operator import Operator, Runner, do_nothing, preceded_by
from ._runtime.slots import validate_slots
from ._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec, last_stride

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
    """
    require_tensor("key", key, 3, 4)
    k_scales, k_factor = split_scale("k_scale", k_scale)
    v_scales, v_factor = split_scale("v_scale", v_scale)
    scaled = k_scale is not None or v_scale is not None
    _append_op(
        key, value, key_cache, value_cache, slots, k_scales, v_scales, k_factor, v_factor,
        scaled, bool(validate),
    )  # fmt: skip


class _CacheLayout(NamedTuple):
    dim: int
    block: int
    page_size: int
    page_stride: int
    token_stride: int
    head_stride: int
    scaled: bool
    scale_stride: int
    e5m2: bool
    native_fp8: bool


def _run_reference(*arguments: Any) -> None:
    *tensors, k_scales, v_scales, k_factor, v_factor = arguments
    k_scale, v_scale = join_scale(k_scales, k_factor), join_scale(v_scales, v_factor)
    reference.append_kv(*tensors, k_scale=k_scale, v_scale=v_scale)


def _prepare(
    card: Hardware | None,
    key: Spec,
    value: Spec,
    key_cache: Spec,
    value_cache: Spec,
    slots: Spec,
    k_scale: Spec | None,
    v_scale: Spec | None,
    scaled: bool,
    validate: bool,
) -> Runner:
    key.require_dtype(*HALF_DTYPES)
    require_caches(key_cache, value_cache, key.dtype)
    pages, page_size, heads, head_dim = key_cache.shape
    key.require_rows(HALF_DTYPES, ("tokens", heads, head_dim), ("B", "T", heads, head_dim))
    leading = key.shape[:-2]
    value.require_rows((key.dtype,), (*leading, heads, value_cache.shape[3]))
    slots.require_rows(INDEX_DTYPES, leading)
    require_scale(k_scale, heads)
    require_scale(v_scale, heads)
    if key.empty:
        return do_nothing

    run: Runner = _run_reference
    if card is not None:
        from ._runtime.launch import Launch
        from .kernels.append import append

        def layout(cache: Spec, scale: Spec | None) -> _CacheLayout:
            return _CacheLayout(
                cache.shape[3], power_of_two_above(cache.shape[3]), page_size,
                cache.strides[0], cache.stride(1), cache.stride(2),
                scaled, last_stride(scale), cache.dtype == torch.float8_e5m2, card.exact_fp8_casts,
            )  # fmt: skip

        def strides(new: Spec) -> tuple[int, int, int]:
            return new.stride(0) if len(leading) == 2 else 0, new.stride(-3), new.stride(-2)

        count = math.prod(leading) * heads
        block = max(_BLOCK_ELEMENTS // power_of_two_above(max(head_dim, value.shape[-1])), 1)
        run = Launch(
            append,
            (ceil_div(count, block),),
            count=count,
            tokens=leading[-1],
            capacity=pages * page_size,
            slots_row_stride=slots.stride(0) if len(leading) == 2 else 0,
            key_strides=strides(key),
            value_strides=strides(value),
            KEYS=layout(key_cache, k_scale),
            VALUES=layout(value_cache, v_scale),
            HEADS=heads,
            BLOCK=block,
            DEPENDENT=card.dependent_launch,
            launch_pdl=card.dependent_launch,
        )
    return preceded_by(lambda *given: validate_slots(given[4], given[2]), run) if validate else run


_append_op = Operator(
    "paged_decode_attn::append_kv",
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots, "
    "Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor, bool scaled, bool validate",
    _prepare,
)
