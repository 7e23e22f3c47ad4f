"""The ops of a forward pass, twice: through the model's own code, and through our kernels."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from .._compat.modules import replaced
from .._ops.activation import gated_activation
from .._ops.cache_write import CacheWrite, cache_write_op
from .._ops.chained_linear import chained_product
from .._ops.experts import expert_linear
from .._ops.joint_linear import MOST_ROWS, joint_linear
from .._ops.linear import find_splits
from .._ops.lora import add_updates
from .._ops.norm import Norm, norm_op
from .._ops.pages import Pages
from .._ops.routing import choose_experts, sum_experts
from . import lora
from .attending import AttentionOptions
from .batch import Layer, Pair
from .families import ACTIVATIONS, Family, decoder_of

Tensor = torch.Tensor
Heads = Sequence[Tensor]  # the queries, the keys and the values, each [B, T, heads * size]


def norm_eps(module: Any) -> float:
    return float(module.eps if hasattr(module, "eps") else module.variance_epsilon)


def norm_weight(module: Any, states: Tensor) -> Tensor:
    has_one = getattr(module, "with_scale", True)
    return module.weight if has_one else _ones(states.shape[-1], states.dtype, states.device)


@functools.cache
def _ones(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(size, dtype=dtype, device=device)


class EagerOps:
    """What the untouched model computes, in a form that a CUDA graph can capture."""

    def __init__(self, model: Any, family: Family) -> None:
        self.family, self._model = family, model

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        total = states if residual is None else residual + states
        return type(module).forward(module, total.contiguous()), total

    def project(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        return [module(states) for module in modules]

    def head(self, module: Any, hidden: Tensor) -> Tensor:
        return self.project([module], hidden)[0]

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        parts = [self.project([module], states)[0] for module in gate_layers(mlp)]
        return self.activate(mlp, *(parts if len(parts) == 2 else parts[0].chunk(2, -1)))

    def activate(self, mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
        return activation_of(mlp)(gate) * up

    def mixture(self, module: Any, states: Tensor) -> Any:
        """A whole layer of experts."""
        forwards: dict[Any, Any] = {module.experts: functools.partial(self.experts, module.experts)}
        if self.family.router:
            forwards[module.gate] = functools.partial(self.route, module.gate)
        with replaced("forward", forwards):
            return module(states)

    def experts(self, module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return type(module).forward(module, states, chosen, weights)

    def adapted(self, module: Any, name: str, states: Tensor) -> Tensor:
        """A layer with the adapter of that name, for any number of rows."""
        return type(module).forward(module, states)

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        """The logits, and the chosen experts' weights and indices."""
        return type(router).forward(router, states)

    def cache(
        self, new: Heads, norms: Sequence[Any], tables: Pair, pages: Pages, slots: Tensor
    ) -> Tensor:
        """Store the tokens' keys and values; return their queries, `[B, Hq, T, D]`.

        `norms` are those of each query head and each key head, as far as there are any.
        """
        keys, values, _ = pages
        heads = [
            part.unflatten(-1, (-1, like.shape[3]))
            for part, like in zip(new, (keys, keys, values), strict=True)
        ]
        for place, norm in enumerate(norms):
            heads[place] = EagerOps.norm(self, norm, heads[place], None)[0]
        query, key, value = (part.contiguous().transpose(1, 2) for part in heads)
        if self.family.half_width_tables:
            tables = tables[0].chunk(2, -1)[0], tables[1].chunk(2, -1)[0]
        if tables[0].numel():
            rotate = sys.modules[type(decoder_of(self._model)).__module__].apply_rotary_pos_emb
            if self.family.blocks == "gemma4":
                query, key = rotate(query, *tables), rotate(key, *tables)
            else:
                query, key = rotate(query, key, *tables)
        parts = [x.transpose(1, 2).flatten(2).contiguous() for x in (query, key, value)]
        unturned = query.new_empty(1, query.shape[2], 0)
        return _written(_cache_write(parts, (unturned, unturned), pages, slots))

    def attend(self, options: AttentionOptions, query: Tensor, layer: Layer) -> Tensor:
        """`[B, T, Hq, Dv]`, by the mode's own means."""
        raise NotImplementedError


class FusedOps(EagerOps):
    """Raises `ValueError` or `TypeError` for what the kernels cannot do."""

    eager_rows: int | None = None  # the tokens whose order the norms take, if not their own

    def splits(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> int:
        splits = find_splits(states, weight, bias)
        if splits is None:
            raise ValueError("no order of summation gives cuBLAS's bits")
        return splits

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        style, eps = self.family.norm_style, norm_eps(module)
        rows = self.eager_rows and self.eager_rows * states.shape[2:-1].numel()
        return fused_norm(states, residual, norm_weight(module, states), eps, style, rows)

    def project(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        if not _is_few(states):
            return self.many_rows(modules, states)
        return self.joined(modules, states, None).split([m.out_features for m in modules], -1)

    def many_rows(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        """Layers with no adapter, each in one chain."""
        rows = states.flatten(0, 1)
        products = (chained_product(rows, m.weight, m.bias, rows.dtype) for m in modules)
        return [product.unflatten(0, states.shape[:2]) for product in products]

    def joined(self, modules: Sequence[Any], states: Tensor, activation: str | None) -> Tensor:
        """The layers' results side by side. The `activation` is for two layers with an adapter."""
        layers = [(module.weight, module.bias) for module in modules]
        splits = [self.splits(states, *layer) for layer in layers]
        with lora.updates_meanwhile(modules, states) as updates:
            result = joint(states, layers, splits, None)
        if all(update is None for update, _ in updates):
            return result
        return add_updates(result, [module.out_features for module in modules], updates, activation)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        activation, modules = _required_activation(mlp), gate_layers(mlp)
        joined = len(modules) == 1
        if not _is_few(states) or (joined and lora.adapters(modules[0])):
            return EagerOps.gate(self, mlp, states)
        if any(map(lora.adapters, modules)):
            return self.joined(modules, states, activation)
        layers = [(module.weight, module.bias) for module in modules]
        weight, bias = layers[0]
        if joined:
            biases = (None, None) if bias is None else bias.chunk(2)
            layers = list(zip(weight.chunk(2), biases, strict=True))
        return joint(states, layers, [self.splits(states, weight, bias)] * 2, activation)

    def activate(self, mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
        return gated_activation(gate, up, activation=_required_activation(mlp))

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
        update = lora.update_of(module, name, states)
        return add_updates(base, base.shape[-1:], [update])

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        logits = torch.nn.functional.linear(states, router.weight)
        dtype = torch.float32 if self.family.router == "fp32" else logits.dtype
        normalised = bool(getattr(router, "norm_topk_prob", True))
        return logits, *choose_experts(logits, router.top_k, normalised, dtype)

    def cache(
        self, new: Heads, norms: Sequence[Any], tables: Pair, pages: Pages, slots: Tensor
    ) -> Tensor:
        call = _cache_write(new, tables, pages, slots)
        if norms:
            call.query_gains, call.key_gains = norms[0].weight, norms[-1].weight
            call.query_eps, call.key_eps = norm_eps(norms[0]), norm_eps(norms[-1])
            call.norm_style = self.family.norm_style
            call.eager_rows = len(slots) if self.eager_rows is None else self.eager_rows
        return _written(call)


def _cache_write(new: Heads, tables: Pair, pages: Pages, slots: Tensor) -> CacheWrite[Tensor]:
    query, key, value = new
    return CacheWrite(query, key, value, *tables, slots, query.new_empty(size=query.shape), *pages)


def _written(call: CacheWrite[Tensor]) -> Tensor:
    cache_write_op.run(call)
    return call.query_out.unflatten(2, (-1, call.keys.shape[3])).transpose(1, 2)


def _is_few(states: Tensor) -> bool:
    return states.shape[:-1].numel() <= MOST_ROWS


def gate_layers(mlp: Any) -> list[Any]:
    return [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]


def activation_of(mlp: Any) -> Any:
    return mlp.act_fn if hasattr(mlp, "act_fn") else getattr(mlp, "activation_fn", None)


def kernel_activation(mlp: Any) -> str | None:
    return ACTIVATIONS.get(type(activation_of(mlp)).__name__)


def _required_activation(mlp: Any) -> str:
    if (activation := kernel_activation(mlp)) is None:
        raise ValueError("the activation has no kernel")
    return activation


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
    eager_rows: int | None = None,
) -> Pair:
    normed = states.new_empty(size=states.shape)
    summed = None if residual is None else torch.empty_like(normed)
    norm_op.run(Norm(states, weight, normed, eps, style, residual, summed, eager_rows))
    return normed, states if summed is None else summed


def joint(
    states: Tensor, layers: Sequence[Any], splits: list[int], activation: str | None,
    downs: Sequence[Tensor] = (),
) -> Tensor:  # fmt: skip
    weights, biases = zip(*layers, strict=True)
    if len({(weight.stride(), bias is None) for weight, bias in layers}) > 1:
        raise ValueError("the layers differ in their strides or in having a bias")
    return joint_linear(states, weights, biases, splits, activation, downs=downs)
