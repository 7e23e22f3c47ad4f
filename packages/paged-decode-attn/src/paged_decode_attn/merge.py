"""`merge_states`: attention over a union of keys, from attention over its parts."""

import dataclasses
import math

import torch

from . import reference
from ._runtime.arguments import require_tensor
from ._runtime.call import Call, T, Written
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above
from ._runtime.launch import Kernel, Launch
from ._runtime.operator import Operator
from ._runtime.plan import Plan
from ._runtime.spec import HALF_DTYPES, LEADING_AXES, Spec

Tensor = torch.Tensor
_BLOCK_ELEMENTS = 1024  # four warps, with 16 bytes for each thread


def merge_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge `outputs [n, ..., heads, Dv]` and fp32 `lses [n, ..., heads]` into `(output, lse)`.

    A state with no keys is ignored: its LSE is -inf or, from FlashAttention-2, +inf. Sinks must have
    been given to one state alone.
    """
    require_tensor("outputs", outputs, *range(3, LEADING_AXES + 3))
    merged = outputs.new_empty(size=outputs.shape[1:])
    merged_lse = outputs.new_empty(size=outputs.shape[1:-1], dtype=torch.float32)
    _merge.run(_Merge(outputs=outputs, lses=lses, merged=merged, merged_lse=merged_lse))
    return merged, merged_lse


@dataclasses.dataclass(slots=True)
class _Merge(Call[T]):
    outputs: T
    lses: T
    merged: Written[T]
    merged_lse: Written[T]


def _plan(card: Hardware | None, call: _Merge[Spec]) -> Plan:
    outputs, lses = call.outputs, call.lses
    outputs.require_rows((*HALF_DTYPES, torch.float32), outputs.shape)
    lses.require_dtype(torch.float32)
    lses.require_shape(outputs.shape[:-1])
    if call.merged_lse.empty:
        return Plan()
    if card is None:
        return Plan([_run_reference])

    axes, channels = range(1, len(lses.shape)), power_of_two_above(outputs.shape[-1])
    block, count = max(_BLOCK_ELEMENTS // channels, 1), math.prod(call.merged_lse.shape)
    launch = Launch(
        _MERGE_STATES,
        (ceil_div(count, block),),
        states=outputs.shape[0],
        count=count,
        **outputs.leading_sizes(axes),
        lse_state_stride=lses.stride(0),
        **{f"lse_stride_{axis}": stride for axis, stride in enumerate(lses.leading_strides(axes))},
        state_stride=outputs.stride(0),
        strides=outputs.leading_strides(axes),
        DIM=outputs.shape[-1],
        CHANNELS=channels,
        BLOCK=block,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
    )
    return Plan([launch])


def _run_reference(call: _Merge[Tensor]) -> None:
    output, lse = reference.merge_states(call.outputs, call.lses)
    call.merged.copy_(output)
    call.merged_lse.copy_(lse)


_MERGE_STATES = Kernel("._kernels.merge_states", "merge_states", __package__)
_merge = Operator("paged_decode_attn::merge_states", _Merge, _plan)
