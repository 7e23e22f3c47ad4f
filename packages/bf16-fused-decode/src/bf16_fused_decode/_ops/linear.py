"""`linear`: `F.linear` for 1 to 128 rows."""

import dataclasses
import warnings

import torch

from .._runtime.arguments import integer, require_tensor
from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import LEADING_AXES, Spec
from .joint_linear import check_layer, joint_linear
from .orders.cublas import LinearOrder, find_order

Tensor = torch.Tensor


def linear(
    states: Tensor, weight: Tensor, bias: Tensor | None = None, *, splits: int | None = None
) -> Tensor:
    """`states [..., K]`, 1 to 128 rows in all, times `weight [N, K]` transposed, plus `bias [N]`.

    The sum is cut into `splits` chunks. By default the first call with a layout finds the order that
    gives `F.linear`'s bits, which syncs. If none does, cuBLAS itself runs, with a warning.
    """
    require_tensor("states", states, *range(1, LEADING_AXES + 2))
    require_tensor("weight", weight, 2)
    out = states.new_empty(size=(*states.shape[:-1], weight.shape[0]))
    splits = None if splits is None else integer("splits", splits, 1)
    _linear.run(_Linear(states=states, weight=weight, bias=bias, out=out, splits=splits))
    return out


def find_splits(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> int | None:
    """The `splits` with which `linear` gives `F.linear`'s bits for tensors that lie as these do.

    None if no number does. The first call for a layout makes tensors of that size, and syncs. CPU
    tensors give 1.
    """
    order = find_order(states, weight, bias)
    return order.splits if order and not order.late_bias else None


@dataclasses.dataclass(slots=True)
class _Linear(Call[T]):
    states: T
    weight: T
    bias: T | None
    out: Written[T]
    splits: int | None


def _plan(card: Hardware | None, call: _Linear[Spec]) -> Plan:
    check_layer(call.states, call.weight, call.bias)
    return Plan([_run])


def _run(call: _Linear[Tensor]) -> None:
    """The order is looked up at each call, since it follows cuBLAS's settings too."""
    states, weight, bias = call.states, call.weight, call.bias
    order = LinearOrder(call.splits) if call.splits else find_order(states, weight, bias)
    if order:
        joint_linear(states, [weight], [bias], [order.splits], None, call.out, order.late_bias)
        return
    warnings.warn(
        f"no order of summation gives cuBLAS's bits for states {list(states.shape)} with strides "
        f"{list(states.stride())} and weight {list(weight.shape)}, so cuBLAS runs; "
        "pass `splits` to run the Triton kernel anyway",
        stacklevel=6,
    )
    call.out.copy_(torch.nn.functional.linear(states, weight, bias))


_linear = Operator("linear", _Linear, _plan)
