"""`merge_states`: attention over a union of keys, from attention over its parts."""

import math

import torch

from . import reference
from ._runtime.arguments import require_tensor
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above
from ._runtime.operator import Operator, Runner, do_nothing
from ._runtime.spec import HALF_DTYPES, LEADING_AXES, Spec

Tensor = torch.Tensor
_BLOCK_ELEMENTS = 1024  # four warps, with 16 bytes for each thread


def merge_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge `outputs [n, ..., heads, Dv]` and fp32 `lses [n, ..., heads]` into `(output, lse)`.

    A state whose LSE is -inf is ignored. Sinks must have been given to one state alone.
    """
    require_tensor("outputs", outputs, *range(3, LEADING_AXES + 3))
    merged = outputs.new_empty(outputs.shape[1:])
    merged_lse = outputs.new_empty(outputs.shape[1:-1], dtype=torch.float32)
    _merge_op(outputs, lses, merged, merged_lse)
    return merged, merged_lse


def _run_reference(outputs: Tensor, lses: Tensor, merged: Tensor, merged_lse: Tensor) -> None:
    output, lse = reference.merge_states(outputs, lses)
    merged.copy_(output)
    merged_lse.copy_(lse)


def _prepare(
    card: Hardware | None, outputs: Spec, lses: Spec, merged: Spec, merged_lse: Spec
) -> Runner:
    outputs.require_rows((*HALF_DTYPES, torch.float32), outputs.shape)
    lses.require_dtype(torch.float32)
    lses.require_shape(outputs.shape[:-1])
    if merged_lse.empty:
        return do_nothing
    if card is None:
        return _run_reference
    from ._runtime.launch import Launch
    from .kernels.merge_states import merge_states as kernel

    axes = range(1, len(lses.shape))
    sizes, strides = outputs.leading(axes)
    _, lse_strides = lses.leading(axes)
    channels = power_of_two_above(merged.shape[-1])
    block, count = max(_BLOCK_ELEMENTS // channels, 1), math.prod(merged_lse.shape)
    return Launch(
        kernel,
        (ceil_div(count, block),),
        states=outputs.shape[0],
        count=count,
        **sizes,
        lse_state_stride=lses.stride(0),
        **{f"lse_stride_{axis}": stride for axis, stride in enumerate(lse_strides)},
        state_stride=outputs.stride(0),
        strides=strides,
        DIM=merged.shape[-1],
        CHANNELS=channels,
        BLOCK=block,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
    )


_merge_op = Operator(
    "paged_decode_attn::merge_states",
    "Tensor outputs, Tensor lses, Tensor(a!) merged, Tensor(b!) merged_lse",
    _prepare,
)
