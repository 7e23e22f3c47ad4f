"""Experts for many tokens, one expert at a time, with the bits of the step's kernel."""

import functools
from typing import Any

import torch

from ..._ops.chained_linear import DTYPE, linear
from ..._ops.gradients import with_gradient_of
from ..._ops.routing import sum_experts
from ..base_ops import expert_layer

Tensor = torch.Tensor


def experts(module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    pairs = chosen.flatten()
    order, counts = (
        pairs.argsort(stable=True),
        pairs.bincount(minlength=module.num_experts).tolist(),
    )
    hidden = _by_expert(module, "gate_up_proj", states[order // chosen.shape[1]], counts)
    results = _by_expert(module, "down_proj", module._apply_gate(hidden), counts)
    weighted = results[order.argsort()].unflatten(0, chosen.shape) * weights[..., None]
    exact = functools.partial(sum_experts, dtype=states.dtype)
    return with_gradient_of(lambda terms: terms.sum(1).to(states.dtype), exact, weighted)


def _by_expert(module: Any, name: str, states: Tensor, counts: list[int]) -> Tensor:
    weight, bias = expert_layer(module, name)
    parts = zip(states.split(counts), weight.unbind(), strict=True)
    results = torch.cat([linear(x, own, try_cublas=False) for x, own in parts if len(x)])
    if bias is None:
        return results
    return results + bias.to(DTYPE).repeat_interleave(torch.tensor(counts, device=bias.device), 0)
