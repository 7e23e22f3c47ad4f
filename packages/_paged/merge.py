"""`merge_states`: attention over a union of keys, from attention over its parts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._runtime.arguments import require_tensor
from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, LEADING_AXES, Spec
from . import reference

Tensor = torch.Tensor
_DTYPES = (*HALF_DTYPES, torch.float32)
_BLOCK_ELEMENTS = 1024  # four warps, with 16 bytes for each thread


def merge_states(
    outputs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge `outputs [n, ..., heads, Dv]` and fp32 `lses [n, ..., heads]` into `(output, lse)`.

    Either may be a sequence of n tensors, which are read in place. A state with no keys is ignored:
    its LSE is -inf or, from FlashAttention-2, +inf. Sinks must have been given to one state alone.
    """
    (outputs, lses), *others = _stacks(outputs, lses)
    if out is None:
        out = outputs.new_empty(size=outputs.shape[1:])
    elif isinstance(out, Tensor) and out.dtype != outputs.dtype:
        raise TypeError(f"out has dtype {out.dtype}; expected {outputs.dtype}")
    # Two stacks go into each launch. What is carried to the next one stays in fp32.
    for left, (more, more_lses) in reversed(list(enumerate(others or [(None, None)]))):
        lse = outputs.new_empty(size=outputs.shape[1:-1], dtype=torch.float32)
        merged = lse.new_empty(size=outputs.shape[1:]) if left else out
        _merge.run(_Merge(outputs, lses, more, more_lses, merged, lse))
        if left:
            outputs, lses = merged[None], lse[None]
    return out, lse


def _stacks(outputs: Any, lses: Any) -> list[tuple[Any, Any]]:
    if not (isinstance(outputs, (list, tuple)) or isinstance(lses, (list, tuple))):
        require_tensor("outputs", outputs, *range(3, LEADING_AXES + 3))
        return [(outputs, lses)]
    for name, states, least in (("outputs", outputs, 2), ("lses", lses, 1)):
        if not isinstance(states, (list, tuple)):
            require_tensor(name, states)
        for state in states:
            require_tensor(f"an item of {name}", state, *range(least, least + LEADING_AXES))
    if not 0 < len(outputs) == len(lses):
        raise ValueError(
            f"outputs has {len(outputs)} states and lses {len(lses)}; expected as many, 1 or more"
        )
    return [(output[None], lse[None]) for output, lse in zip(outputs, lses, strict=True)]


@dataclasses.dataclass(slots=True)
class _Merge(Call[T]):
    outputs: T
    lses: T
    more_outputs: T | None
    more_lses: T | None
    out: Written[T]
    merged_lse: Written[T]


def _plan(card: Hardware | None, call: _Merge[Spec]) -> Plan:
    shape = call.outputs.shape[1:]
    stacks = {"": (call.outputs, call.lses)}
    stacks["more_"] = call.more_outputs or call.outputs, call.more_lses or call.lses
    strides: dict[str, Any] = {}
    for prefix, (outputs, lses) in stacks.items():
        outputs._replace(name="outputs").require_rows(_DTYPES, (outputs.shape[0], *shape))
        lses._replace(name="lses").require_dtype(torch.float32)
        lses._replace(name="lses").require_shape(outputs.shape[:-1])
        axes = range(1, len(shape))
        strides[f"{prefix}strides"] = (outputs.stride(0), *outputs.leading_strides(axes))
        for axis, stride in enumerate((lses.stride(0), *lses.leading_strides(axes))):
            strides[f"{prefix}lse_stride_{axis}"] = stride
    call.out.require_rows(_DTYPES, shape)
    if call.merged_lse.empty:
        return Plan()
    if card is None:
        return Plan([_run_reference])

    axes, channels = range(len(shape) - 1), power_of_two_above(shape[-1])
    block, count = max(_BLOCK_ELEMENTS // channels, 1), math.prod(shape[:-1])
    launch = Launch(
        _MERGE_STATES,
        (ceil_div(count, block),),
        states=call.outputs.shape[0],
        count=count,
        **call.out.leading_sizes(axes),
        **strides,
        out_strides=call.out.leading_strides(axes),
        DIM=shape[-1],
        CHANNELS=channels,
        BLOCK=block,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
    )
    return Plan([launch])


def _run_reference(call: _Merge[Tensor]) -> None:
    outputs, lses = call.outputs, call.lses
    if call.more_outputs is not None and call.more_lses is not None:
        outputs, lses = torch.cat([outputs, call.more_outputs]), torch.cat([lses, call.more_lses])
    call.merged_lse.copy_(reference.merge_states(outputs, lses, out=call.out)[1])


_MERGE_STATES = Kernel(".kernels.merge_states", "merge_states", __package__)
_merge = Operator("merge_states", _Merge, _plan)
