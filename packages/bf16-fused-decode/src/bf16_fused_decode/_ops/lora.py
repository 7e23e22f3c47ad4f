"""The operator that adds LoRA's updates. Its tensors are contiguous."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from . import heuristics

Tensor = torch.Tensor
Update = tuple[Tensor | None, float]  # and its scaling
_ADD_UPDATES = Kernel(".kernels.lora", "add_updates", __package__)
_COLUMNS = 256


def add_updates(
    base: Tensor, widths: Sequence[int], updates: Sequence[Update], activation: str | None = None
) -> Tensor:
    """`base` holds up to three layers' results side by side, which an `activation` then gates."""
    out = base.new_empty(size=(*base.shape[:-1], widths[0] if activation else sum(widths)))
    call = _AddUpdates(base, out, activation)
    for place, (width, (update, scaling)) in enumerate(zip(widths, updates, strict=True)):
        for name, value in (("width", width), ("update", update), ("scaling", float(scaling))):
            setattr(call, f"{name}_{place}", value)
    _add_updates.run(call)
    return out


@dataclasses.dataclass(slots=True)
class _AddUpdates(Call[T]):
    base: T
    out: Written[T]
    activation: str | None
    update_0: T | None = None
    update_1: T | None = None
    update_2: T | None = None
    scaling_0: float = 1.0
    scaling_1: float = 1.0
    scaling_2: float = 1.0
    width_0: int = 0
    width_1: int = 0
    width_2: int = 0


def _plan(card: Hardware | None, call: _AddUpdates[Spec]) -> Plan:
    widths = {"width_0": call.width_0, "width_1": call.width_1, "width_2": call.width_2}
    launch = Launch(
        _ADD_UPDATES, (math.prod(call.base.shape[:-1]), ceil_div(max(widths.values()), _COLUMNS)),
        **widths, ACTIVATION=call.activation, BLOCK=_COLUMNS,
        **heuristics.launch_options(heuristics.needed(card), warps=2),
    )  # fmt: skip
    return Plan([launch])


_add_updates = Operator("add_updates", _AddUpdates, _plan)
