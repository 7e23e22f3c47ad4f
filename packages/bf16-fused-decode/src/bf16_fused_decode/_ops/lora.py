"""The operators that add LoRA's updates. Their tensors are contiguous."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from . import heuristics

Tensor = torch.Tensor
Update = tuple[Tensor | None, float]  # and its scaling
_ADD_UPDATES = Kernel(".kernels.lora", "add_updates", __package__)
_ADD_LOW_RANK = Kernel(".kernels.lora", "add_low_rank", __package__)
_COLUMNS, _LOW_RANK_COLUMNS, _LOW_RANK_ROWS = 256, 32, 16
HIGHEST_RANK = 256  # of `add_low_rank`, whose product is one dot


def add_updates(
    base: Tensor, widths: Sequence[int], updates: Sequence[Update], activation: str | None = None
) -> Tensor:
    """`base` holds up to three layers' results side by side, which an `activation` then gates."""
    return _added(_add_updates, base, widths, updates, activation)


def add_low_rank(
    base: Tensor, widths: Sequence[int], ups: Sequence[Update], activation: str | None = None
) -> Tensor:
    """The same from the adapters' second weights. `base` ends in the products with their first."""
    return _added(_add_low_rank, base, widths, ups, activation)


def _added(
    operator: Operator, base: Tensor, widths: Sequence[int], updates: Sequence[Update],
    activation: str | None,
) -> Tensor:  # fmt: skip
    out = base.new_empty(size=(*base.shape[:-1], widths[0] if activation else sum(widths)))
    call = _AddUpdates(base, out, activation)
    for place, (width, (update, scaling)) in enumerate(zip(widths, updates, strict=True)):
        for name, value in (("width", width), ("update", update), ("scaling", float(scaling))):
            setattr(call, f"{name}_{place}", value)
    operator.run(call)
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

    def widths(self) -> dict[str, int]:
        return {"width_0": self.width_0, "width_1": self.width_1, "width_2": self.width_2}


def _plan(card: Hardware | None, call: _AddUpdates[Spec]) -> Plan:
    widths = call.widths()
    launch = Launch(
        _ADD_UPDATES, (math.prod(call.base.shape[:-1]), ceil_div(max(widths.values()), _COLUMNS)),
        **widths, ACTIVATION=call.activation, BLOCK=_COLUMNS,
        **heuristics.launch_options(heuristics.needed(card), warps=2),
    )  # fmt: skip
    return Plan([launch])


def _plan_low_rank(card: Hardware | None, call: _AddUpdates[Spec]) -> Plan:
    widths, rows = call.widths(), math.prod(call.base.shape[:-1])
    rank = next(up.shape[1] for up in (call.update_0, call.update_1, call.update_2) if up)
    grid = ceil_div(max(widths.values()), _LOW_RANK_COLUMNS), ceil_div(rows, _LOW_RANK_ROWS)
    launch = Launch(
        _ADD_LOW_RANK, grid, **widths, rows=rows, RANK=rank,
        RANK_BLOCK=max(power_of_two_above(rank), 16), ACTIVATION=call.activation,
        BLOCK=_LOW_RANK_COLUMNS, ROWS=_LOW_RANK_ROWS,
        **heuristics.launch_options(heuristics.needed(card), warps=2),
    )  # fmt: skip
    return Plan([launch])


_add_updates = Operator("add_updates", _AddUpdates, _plan)
_add_low_rank = Operator("add_low_rank", _AddUpdates, _plan_low_rank)
