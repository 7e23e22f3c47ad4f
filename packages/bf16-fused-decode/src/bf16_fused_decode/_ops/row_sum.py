"""The operator for the small sums in a model's own code."""

import dataclasses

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
_ROW_SUM = Kernel(".kernels.row_sum", "row_sum", __package__)
_BLOCKS = 32, 256, 1024  # a wider one only adds zeros, so few variants serve


def row_sum(terms: Tensor) -> Tensor:
    """In fp32, over the last axis. A row's bits follow from that row alone."""
    out = terms.new_empty(size=terms.shape[:-1], dtype=torch.float32)
    rows = terms.float().contiguous().view(out.numel(), terms.shape[-1])
    row_sum_op.run(RowSum(rows, out.view(-1)))
    return out


@dataclasses.dataclass(slots=True)
class RowSum(Call[T]):
    terms: T
    out: Written[T]


def _plan(card: Hardware | None, call: RowSum[Spec]) -> Plan:
    if call.out.empty:
        return Plan()
    rows, size = call.terms.shape
    block = next((block for block in _BLOCKS if size <= block), _BLOCKS[-1])
    together = _BLOCKS[-1] // block
    launch = Launch(
        _ROW_SUM, (ceil_div(rows, together),), rows=rows, size=size, ROWS=together, BLOCK=block,
        **heuristics.launch_options(heuristics.needed(card), warps=4),
    )  # fmt: skip
    return Plan([launch])


row_sum_op = Operator("row_sum", RowSum, _plan)
