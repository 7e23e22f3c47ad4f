"""The ops of a decode step, twice: through the model's own code, and through our kernels."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._attention_op import Attention, attention_op
from .._joint_linear import joint_linear
from ..cublas_splits import find_splits
from ..norm import add_rmsnorm, rmsnorm
from .cache_write import CacheWrite, cache_write_op
from .families import ACTIVATIONS, Family

Tensor = torch.Tensor
Pair = tuple[Tensor, Tensor]


class Window(NamedTuple):
    """Where this step writes in a layer's cache, and what it may read."""

    slot: Tensor  # one element
    allowed: Tensor  # [B, L], oldest key first
    rotation: Tensor | None  # where the oldest key lies, if the cache is a ring


def norm_eps(module: Any) -> float:
    return float(module.eps if hasattr(module, "eps") else module.variance_epsilon)


class EagerOps:
    """What the untouched model computes, in a form that a CUDA graph can capture."""

    def __init__(self, model: Any, family: Family) -> None:
        self.family = family
        self._modeling = sys.modules[type(model).__module__]

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        total = states if residual is None else residual + states
        return module(total.contiguous()), total

    def project(self, modules: Sequence[Any], states: Tensor) -> Tensor:
        results = [module(states) for module in modules]
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        if hasattr(mlp, "gate_up_proj"):
            gate, up = mlp.gate_up_proj(states).chunk(2, -1)
            return mlp.activation_fn(gate) * up
        return mlp.act_fn(mlp.gate_proj(states)) * mlp.up_proj(states)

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

    def attend(self, module: Any, query: Tensor, cache: Pair, window: Window) -> Tensor:
        keys, values = cache
        if window.rotation is not None:
            order = (
                torch.arange(keys.shape[2], device=keys.device) + window.rotation
            ) % keys.shape[2]
            keys, values = keys.index_select(2, order), values.index_select(2, order)
        mask = torch.full_like(window.allowed, torch.finfo(query.dtype).min, dtype=query.dtype)
        result, _ = self._modeling.eager_attention_forward(
            module, query, keys, values, mask.masked_fill_(window.allowed, 0)[:, None, None],
            scaling=module.scaling, softcap=self.softcap(module),
        )  # fmt: skip
        return result.flatten(2)

    def softcap(self, module: Any) -> float | None:
        return module.attn_logit_softcapping if self.family.caps_scores else None


class FusedOps(EagerOps):
    """Raises `ValueError` or `TypeError` for what the kernels cannot do."""

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        style, eps = self.family.norm_style, norm_eps(module)
        if residual is None:
            return rmsnorm(states, module.weight, eps, style=style), states
        return add_rmsnorm(states, residual, module.weight, eps, style=style)

    def project(self, modules: Sequence[Any], states: Tensor) -> Tensor:
        layers = [(module.weight, module.bias) for module in modules]
        return _joint(states, layers, [_splits(states, *layer) for layer in layers], None)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        name = activation_name(mlp)
        if name not in ACTIVATIONS:
            raise ValueError(f"the activation {name} has no kernel")
        if hasattr(mlp, "gate_up_proj"):
            weight, bias = mlp.gate_up_proj.weight, mlp.gate_up_proj.bias
            biases = (None, None) if bias is None else bias.chunk(2)
            layers = list(zip(weight.chunk(2), biases, strict=True))
        else:
            layers = [(module.weight, module.bias) for module in (mlp.gate_proj, mlp.up_proj)]
            weight, bias = layers[0]
        return _joint(states, layers, [_splits(states, weight, bias)] * 2, ACTIVATIONS[name])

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

    def attend(self, module: Any, query: Tensor, cache: Pair, window: Window) -> Tensor:
        (keys, values), softcap = cache, self.softcap(module)
        out, cap = query.new_empty(*query.shape[:3], values.shape[3]), float(softcap or 1)
        attention_op.run(
            Attention(
                query=query, keys=keys, values=values, allowed=window.allowed, out=out,
                sink=getattr(module, "sinks", None), rotation=window.rotation,
                scale=float(module.scaling), softcap=cap, softcap_inverse=1 / cap,
                capped=softcap is not None, round_shifted=self.family.rounds_shifted_scores,
            )
        )  # fmt: skip
        return out.view(len(out), 1, -1)


def activation_name(mlp: Any) -> str:
    return str(getattr(mlp.config, "hidden_activation", None) or mlp.config.hidden_act)


def _splits(states: Tensor, weight: Tensor, bias: Tensor | None) -> int:
    splits = find_splits(states, weight, bias)
    if splits is None:
        raise ValueError("no order of summation gives cuBLAS's bits")
    return splits


def _joint(
    states: Tensor, layers: Sequence[Any], splits: list[int], activation: str | None
) -> Tensor:
    weights, biases = zip(*layers, strict=True)
    if len({(weight.stride(), bias is None) for weight, bias in layers}) > 1:
        raise ValueError("the layers differ in their strides or in having a bias")
    return joint_linear(states, weights, biases, splits, activation)
