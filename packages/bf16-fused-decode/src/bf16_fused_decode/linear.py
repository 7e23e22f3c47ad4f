"""`linear`: `F.linear` for 1 to 16 rows."""

import warnings

import torch

from ._linear_op import check_layer, joint_linear
from ._runtime.arguments import integer, require_tensor
from ._runtime.hardware import Hardware
from ._runtime.operator import Operator, Runner
from ._runtime.spec import LEADING_AXES, Spec
from .cublas_splits import find_splits

Tensor = torch.Tensor


def linear(
    states: Tensor, weight: Tensor, bias: Tensor | None = None, *, splits: int | None = None
) -> Tensor:
    """`states [..., K]`, 1 to 16 rows in all, times `weight [N, K]` transposed, plus `bias [N]`.

    The sum is cut into `splits` chunks. By default the first call with a shape finds the number
    that gives cuBLAS's bits, which syncs. If none does, cuBLAS itself runs, with a warning.
    """
    require_tensor("states", states, *range(1, LEADING_AXES + 2))
    require_tensor("weight", weight, 2)
    out = states.new_empty((*states.shape[:-1], weight.shape[0]))
    _linear_op(states, weight, bias, out, None if splits is None else integer("splits", splits, 1))
    return out


def _prepare(
    card: Hardware | None,
    states: Spec,
    weight: Spec,
    bias: Spec | None,
    out: Spec,
    splits: int | None,
) -> Runner:
    check_layer(states, weight, bias)

    def run(states: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        chosen = splits or find_splits(states, weight, bias)
        if chosen:
            joint_linear(states, [weight], [bias], [chosen], out=out)
            return
        warnings.warn(
            f"no order of summation gives cuBLAS's bits for states {list(states.shape)} and weight "
            f"{list(weight.shape)}, so cuBLAS runs; pass `splits` to run the Triton kernel anyway",
            stacklevel=5,
        )
        out.copy_(torch.nn.functional.linear(states, weight, bias))

    return run


_linear_op = Operator(
    "bf16_fused_decode::linear",
    "Tensor states, Tensor weight, Tensor? bias, Tensor(a!) out, int? splits",
    _prepare,
)
