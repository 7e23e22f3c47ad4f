"""Experts in one order: one expert at a time for many tokens, and by a kernel in a graphed step."""

import functools
from typing import Any

import torch

from ..._ops.chained_linear import DTYPE, linear
from ..._ops.gradients import with_gradient_of
from ..._ops.routing import sum_experts
from ..base_ops import FusedOps, expert_layer
from .orders import ours

Tensor = torch.Tensor


def is_experts(module: Any) -> bool:
    """Whether it has the form of transformers' experts interface, with no norm of its own."""
    return "has_gate" in vars(module) and not getattr(module, "has_post_expert_norm", False)


def experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    order, counts, states = _sorted(module.num_experts, hidden_states, top_k_index)
    if module.has_gate:
        hidden = module._apply_gate(_by_expert(module, "gate_up_proj", states, counts))
    else:
        hidden = module.act_fn(_by_expert(module, "up_proj", states, counts))
    results = _by_expert(module, "down_proj", hidden, counts)
    return _mixed(results, order, top_k_weights).to(hidden_states.dtype)


@ours
def experts_in_step(
    ops: FusedOps, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The same bits, with no wait for the host."""
    given = hidden_states.to(DTYPE), top_k_index, top_k_weights
    return ops.experts(module, *(x.contiguous() for x in given)).to(hidden_states.dtype)


@ours
def _sorted(count: int, states: Tensor, chosen: Tensor) -> tuple[Tensor, list[int], Tensor]:
    pairs = chosen.flatten()
    order = pairs.argsort(stable=True)
    return order, pairs.bincount(minlength=count).tolist(), states[order // chosen.shape[1]]


@ours
def _by_expert(module: Any, name: str, states: Tensor, counts: list[int]) -> Tensor:
    weight, bias = expert_layer(module, name)
    parts = zip(states.split(counts), weight.unbind(), strict=True)
    results = torch.cat([linear(x, own, try_cublas=False) for x, own in parts if len(x)])
    if bias is None:
        return results
    return results + bias.to(DTYPE).repeat_interleave(torch.tensor(counts, device=bias.device), 0)


@ours
def _mixed(results: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    weighted = results[order.argsort()].unflatten(0, weights.shape) * weights[..., None]
    exact = functools.partial(sum_experts, dtype=DTYPE)
    return with_gradient_of(lambda terms: terms.sum(1).to(DTYPE), exact, weighted)
