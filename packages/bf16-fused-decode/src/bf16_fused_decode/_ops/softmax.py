"""The softmax between attention's two products, and the same alone, for checks of its order."""

import dataclasses

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.launch import Argument, Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from . import heuristics
from .orders.aten import SoftmaxOrder, softmax_order

_SOFTMAX_ROWS = Kernel(".kernels.softmax", "softmax_rows", __package__)


def eager_order(
    length: int, dtype: torch.dtype, sink_dtype: torch.dtype | None, round_shifted: bool
) -> SoftmaxOrder:
    # Asked for an fp32 softmax, ATen widens bf16 first but reads fp16 as it is.
    widening = dtype == torch.float16 and not round_shifted and sink_dtype != torch.float32
    element_bytes = 2 if round_shifted or widening else 4
    return softmax_order(length + (sink_dtype is not None), element_bytes, widening)


def softmax_launch(
    card: Hardware,
    rows: int,
    heads: int,
    length: int,
    padded_length: int,
    order: SoftmaxOrder,
    round_shifted: bool,
    span_stride: int = 0,
    **sources: Argument,
) -> Launch:
    warps, block = heuristics.softmax_tiling(card, rows * heads, order.lanes, padded_length)
    return Launch(
        _SOFTMAX_ROWS,
        (rows * heads,),
        **sources,
        length=length,
        span_stride=span_stride,
        padded_length=padded_length,
        HEADS=heads,
        LANES=order.lanes,
        VECTOR=order.vector,
        SCALAR_TAIL=order.scalar_tail,
        ROUND_SHIFTED=round_shifted,
        BLOCK=block,
        **heuristics.launch_options(card, warps),
    )


@dataclasses.dataclass(slots=True)
class Softmax(Call[T]):
    """Contiguous `[rows, heads, padded length]` scores, which are -inf from `length` on."""

    scores: T
    sink: T | None
    weights: Written[T]
    length: int
    round_shifted: bool
    filled: T | None = None
    spans: T | None = None


def _plan(card: Hardware | None, call: Softmax[Spec]) -> Plan:
    card = heuristics.needed(card)
    (rows, heads, padded), dtype = call.scores.shape, call.scores.dtype
    sink_dtype = call.sink.dtype if call.sink else None
    order = eager_order(call.length, dtype, sink_dtype, call.round_shifted)
    launch = softmax_launch(card, rows, heads, call.length, padded, order, call.round_shifted)
    return Plan([launch])


softmax_op = Operator("softmax", Softmax, _plan)
