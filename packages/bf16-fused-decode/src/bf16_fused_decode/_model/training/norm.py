"""An RMS norm that sums each row as it would a row alone."""

import functools
from typing import Any

import torch

from ..._ops import reference
from ..._ops.chained_linear import DTYPE
from ..._ops.gradients import with_gradient_of
from ..base_ops import fused_norm, norm_eps

Tensor = torch.Tensor


def norm(style: str, module: Any, states: Tensor) -> Tensor:
    if states.dtype != DTYPE:
        raise ValueError(
            f"a norm got states in {states.dtype}; the invariant mode expects bfloat16, "
            "so FSDP's param_dtype must be that or None"
        )
    eps = norm_eps(module)
    return with_gradient_of(
        functools.partial(reference.rmsnorm, eps=eps, style=style),
        lambda states, weight: fused_norm(states, None, weight, eps, style, eager_rows=0)[0],
        states,
        module.weight.to(DTYPE),
    )
