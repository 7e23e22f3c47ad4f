"""The ops of a decode step, twice: through the model's own code, and through our kernels."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from .._experts_op import expert_linear
from .._joint_linear import joint_linear
from .._lora_op import add_updates
from .._routing_op import choose_experts, sum_experts
from ..activation import gated_activation
from ..cublas_splits import find_splits
from ..norm import Norm, norm_op
from . import attending, lora
from .attending import Causal, Pair, Recipe, Window
from .cache_write import CacheWrite, cache_write_op
from .families import ACTIVATIONS, Family

Tensor = torch.Tensor


def norm_eps(module: Any) -> float:
    return float(module.eps if hasattr(module, "eps") else module.variance_epsilon)


class EagerOps:
    """What the untouched model computes, in a form that a CUDA graph can capture."""

    def __init__(self, model: Any, family: Family) -> None:
        self.family = family
        self._modeling = sys.modules[type(model).__module__]

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        total = states if residual is None else residual + states
        return type(module).forward(module, total.contiguous()), total

    def project(self, modules: Sequence[Any], states: Tensor) -> Tensor:
        results = [module(states) for module in modules]
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        if hasattr(mlp, "gate_up_proj"):
            gate, up = mlp.gate_up_proj(states).chunk(2, -1)
            return mlp.activation_fn(gate) * up
        return mlp.act_fn(mlp.gate_proj(states)) * mlp.up_proj(states)

    def experts(self, module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return type(module).forward(module, states, chosen, weights)

    def adapted(self, module: Any, name: str, states: Tensor) -> Tensor:
        """A layer with the adapter of that name, for any number of rows."""
        return type(module).forward(module, states)

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        """The logits, and the chosen experts' weights and indices."""
        return type(router).forward(router, states)

    def cache(self, new: Sequence[Tensor], tables: Pair, cache: Pair, slot: Tensor) -> Tensor:
        """Store the token's key and value; return its query, `[B, Hq, 1, D]`."""
        keys, values = cache
        query, key, value = (
            part.unflatten(-1, (-1, like.shape[3])).transpose(1, 2)
            for part, like in zip(new, (keys, keys, values), strict=True)
        )
        if self.family.half_width_tables:
            tables = tables[0].chunk(2, -1)[0], tables[1].chunk(2, -1)[0]
        query = query.contiguous()
        if tables[0].numel():
            query, key = self._modeling.apply_rotary_pos_emb(query, key, *tables)
        keys.index_copy_(2, slot, key)
        values.index_copy_(2, slot, value)
        return query

    def attend(self, recipe: Recipe, query: Tensor, cache: Pair, reach: Window | Causal) -> Tensor:
        """`[B, T, Hq, Dv]`"""
        if isinstance(reach, Window):
            return attending.eager_token(recipe, query, cache, reach)
        return attending.eager_prompt(recipe, query, cache, reach)


class FusedOps(EagerOps):
    """Raises `ValueError` or `TypeError` for what the kernels cannot do."""

    adapter_linear: Any = staticmethod(torch.nn.functional.linear)

    def splits(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> int:
        splits = find_splits(states, weight, bias)
        if splits is None:
            raise ValueError("no order of summation gives cuBLAS's bits")
        return splits

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        return fused_norm(states, residual, module.weight, norm_eps(module), self.family.norm_style)

    def project(self, modules: Sequence[Any], states: Tensor) -> Tensor:
        return self._projected(modules, states, None)

    def _projected(self, modules: Sequence[Any], states: Tensor, activation: str | None) -> Tensor:
        """The `activation` is for two layers with an adapter."""
        layers = [(module.weight, module.bias) for module in modules]
        splits = [self.splits(states, *layer) for layer in layers]
        with lora.updates_meanwhile(modules, states, self.adapter_linear) as updates:
            result = _joint(states, layers, splits, None)
        if all(update is None for update, _ in updates):
            return result
        return add_updates(result, [module.out_features for module in modules], updates, activation)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        activation = kernel_activation(mlp)
        if activation is None:
            raise ValueError("the activation has no kernel")
        joined = hasattr(mlp, "gate_up_proj")
        modules = [mlp.gate_up_proj] if joined else [mlp.gate_proj, mlp.up_proj]
        if not joined and any(map(lora.adapters, modules)):
            return self._projected(modules, states, activation)
        if lora.adapters(modules[0]):
            gate, up = self._projected(modules, states, None).chunk(2, -1)
            return gated_activation(gate, up, activation=activation)
        layers = [(module.weight, module.bias) for module in modules]
        weight, bias = layers[0]
        if joined:
            biases = (None, None) if bias is None else bias.chunk(2)
            layers = list(zip(weight.chunk(2), biases, strict=True))
        return _joint(states, layers, [self.splits(states, weight, bias)] * 2, activation)

    def experts(self, module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """transformers' batched experts, which first copy each token's weights, without the copy."""
        name = "gate_up_proj" if module.has_gate else "up_proj"
        up, down, pairs = (
            expert_layer(module, name),
            expert_layer(module, "down_proj"),
            chosen.flatten(),
        )
        activation = fused_expert_activation(module)
        hidden = expert_linear(states, *up, pairs, activation=activation)
        if activation is None:
            hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
        weighted = expert_linear(hidden, *down, pairs, factors=weights.flatten())
        return sum_experts(weighted.unflatten(0, chosen.shape), states.dtype)

    def adapted(self, module: Any, name: str, states: Tensor) -> Tensor:
        base = module.base_layer(states)
        update = lora.update_of(module, name, states, self.adapter_linear)
        return add_updates(base, base.shape[-1:], [update])

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        logits = torch.nn.functional.linear(states, router.weight)
        dtype = torch.float32 if self.family.router == "fp32" else logits.dtype
        normalised = bool(getattr(router, "norm_topk_prob", True))
        return logits, *choose_experts(logits, router.top_k, normalised, dtype)

    def cache(self, new: Sequence[Tensor], tables: Pair, cache: Pair, slot: Tensor) -> Tensor:
        (query, key, value), (cos, sin), (keys, values) = new, tables, cache
        dim = keys.shape[3]
        turned = query.new_empty(len(query), query.shape[2] // dim, 1, dim)
        cache_write_op.run(
            CacheWrite(
                query=query, key=key, value=value, cos=cos, sin=sin, slot=slot,
                query_out=turned, keys=keys, values=values,
            )
        )  # fmt: skip
        return turned

    def attend(self, recipe: Recipe, query: Tensor, cache: Pair, reach: Window | Causal) -> Tensor:
        if isinstance(reach, Window):
            return attending.fused_token(recipe, query, cache, reach)
        return attending.fused_prompt(recipe, query, cache, reach)


def activation_of(mlp: Any) -> Any:
    return mlp.act_fn if hasattr(mlp, "act_fn") else getattr(mlp, "activation_fn", None)


def kernel_activation(mlp: Any) -> str | None:
    return ACTIVATIONS.get(type(activation_of(mlp)).__name__)


def fused_expert_activation(module: Any) -> str | None:
    usual_gate = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
    return kernel_activation(module) if usual_gate and not module.has_bias else None


def expert_layer(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return weight.mT if module.is_transposed else weight, bias


def fused_norm(
    states: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    style: str,
    fixed_order: bool = False,
) -> Pair:
    normed = states.new_empty(size=states.shape)
    summed = None if residual is None else torch.empty_like(normed)
    norm_op.run(Norm(states, weight, normed, eps, style, residual, summed, fixed_order))
    return normed, states if summed is None else summed


def _joint(
    states: Tensor, layers: Sequence[Any], splits: list[int], activation: str | None
) -> Tensor:
    weights, biases = zip(*layers, strict=True)
    if len({(weight.stride(), bias is None) for weight, bias in layers}) > 1:
        raise ValueError("the layers differ in their strides or in having a bias")
    return joint_linear(states, weights, biases, splits, activation)
