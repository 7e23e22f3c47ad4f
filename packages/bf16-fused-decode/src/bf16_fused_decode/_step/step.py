"""One decode step of any supported family, written once over a set of ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .attending import Pair, Recipe, Window
from .modules import replaced
from .ops import EagerOps

Tensor = torch.Tensor
# Gets a module, "input" or "output", and what the eager model would have there.
Observer = Callable[[Any, str, Tensor], None]


class LayerState(NamedTuple):
    tables: Pair  # cos and sin, [B, 1, R]
    cache: Pair
    slot: Tensor  # where the step writes
    window: Window


def _ignore(*_: object) -> None:
    """The observer of an ordinary step."""


def decode_step(
    model: Any,
    ops: EagerOps,
    tokens: Tensor,
    states: Sequence[LayerState],
    observe: Observer = _ignore,
) -> Tensor:
    """The logits `[B, 1, vocabulary]` after `tokens [B, 1]`."""
    family = ops.family

    def norm(owner: Any, name: str | None, update: Tensor, residual: Tensor | None = None) -> Pair:
        """(The sum, normed if the family has this norm; the sum.)"""
        if name is None:
            total = update if residual is None else residual + update
            return total, total
        normed, total = ops.norm(getattr(owner, name), update, residual)
        observe(getattr(owner, name), "output", normed)
        return normed, total

    def project(inputs: Tensor, *modules: Any) -> Sequence[Tensor]:
        observe(modules[0], "input", inputs)
        parts = ops.project(modules, inputs).split([m.out_features for m in modules], -1)
        for module, part in zip(modules, parts, strict=True):
            observe(module, "output", part)
        return parts

    def attention(module: Any, inputs: Tensor, state: LayerState) -> Tensor:
        if hasattr(module, "qkv_proj"):
            (joint,) = project(inputs, module.qkv_proj)
            width = state.cache[0].shape[1] * module.head_dim
            query, key, value = joint.split([joint.shape[-1] - 2 * width, width, width], -1)
        else:
            query, key, value = project(inputs, module.q_proj, module.k_proj, module.v_proj)
        if family.query_key_norm:
            shape = (-1, module.head_dim) if family.query_key_norm == "head" else (-1,)
            query = norm(module, "q_norm", query.unflatten(-1, shape))[0].flatten(2)
            key = norm(module, "k_norm", key.unflatten(-1, shape))[0].flatten(2)
        if hasattr(module, "v_scale"):
            value = value * module.v_scale
        cos, sin = state.tables
        if not getattr(module, "use_rope", True):
            cos, sin = cos[..., :0], sin[..., :0]
        query = ops.cache((query, key, value), (cos, sin), state.cache, state.slot)
        softcap = module.attn_logit_softcapping if family.caps_scores else None
        keywords = {"scaling": module.scaling, "softcap": softcap}
        recipe = Recipe.of(module, keywords, family.rounds_shifted_scores)
        mixed = ops.attend(recipe, query, state.cache, state.window)
        return project(mixed.flatten(2), module.o_proj)[0]

    def mlp(module: Any, inputs: Tensor) -> Tensor:
        if hasattr(module, "down_proj"):
            return project(ops.gate(module, inputs), module.down_proj)[0]
        forwards: dict[Any, Any] = {module.experts: functools.partial(ops.experts, module.experts)}
        if family.router:
            forwards[module.gate] = functools.partial(ops.route, module.gate)
        with replaced("forward", forwards):
            routed = module(inputs)
        return routed[0] if isinstance(routed, tuple) else routed

    def multiplied(values: Tensor, owner: Any, name: str) -> Tensor:
        return values * getattr(owner, name) if family.has_multipliers else values

    # Each block's update is added to the residual by the norm that follows it.
    update, residual = (
        multiplied(model.model.embed_tokens(tokens), model.model, "embedding_multiplier"),
        None,
    )
    for layer, state in zip(model.model.layers, states, strict=False):
        inputs, residual = norm(layer, family.before_attention, update, residual)
        update, _ = norm(layer, family.after_attention, attention(layer.self_attn, inputs, state))
        update = multiplied(update, layer, "residual_multiplier")
        inputs, residual = norm(layer, family.before_mlp, update, residual)
        update, _ = norm(layer, family.after_mlp, mlp(layer.mlp, inputs))
        update = multiplied(update, layer, "residual_multiplier")
    (logits,) = project(norm(model.model, "norm", update, residual)[0], model.lm_head)
    if family.has_multipliers:
        return logits / model.config.logits_scaling
    cap = (
        getattr(model.config, "final_logit_softcapping", None)
        if family.norm_style == "gemma"
        else None
    )
    return logits if cap is None else torch.tanh(logits / cap) * cap
