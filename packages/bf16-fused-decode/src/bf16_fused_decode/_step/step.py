"""A forward pass of any supported family, written once over a set of ops."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .attending import Causal, Pair, Recipe, Window
from .ops import EagerOps, Place

Tensor = torch.Tensor
# Gets a module, "input" or "output", and what the eager model would have there.
Observer = Callable[[Any, str, Tensor], None]
LayerState = tuple[Place, Window | Causal]


def _ignore(*_: object) -> None:
    """The observer of an ordinary pass."""


def forward_pass(
    model: Any,
    ops: EagerOps,
    embeddings: Tensor,
    states: Iterable[LayerState],
    observe: Observer = _ignore,
    kept: Any = slice(None),
) -> Tensor:
    """The logits of `embeddings [B, T, hidden]`, at the index `kept`."""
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
        parts = ops.project(modules, inputs)
        for module, part in zip(modules, parts, strict=True):
            observe(module, "output", part)
        return parts

    def attention(module: Any, inputs: Tensor, place: Place, reach: Window | Causal) -> Tensor:
        if hasattr(module, "qkv_proj"):
            (joint,) = project(inputs, module.qkv_proj)
            width = place.cache[0].shape[1] * module.head_dim
            query, key, value = joint.split([joint.shape[-1] - 2 * width, width, width], -1)
        else:
            query, key, value = project(inputs, module.q_proj, module.k_proj, module.v_proj)
        if family.query_key_norm == "projection":
            query, key = norm(module, "q_norm", query)[0], norm(module, "k_norm", key)[0]
        if hasattr(module, "v_scale"):
            value = value * module.v_scale
        if not getattr(module, "use_rope", True):
            place = place._replace(tables=(place.tables[0][..., :0], place.tables[1][..., :0]))
        norms = (module.q_norm, module.k_norm) if family.query_key_norm == "head" else ()
        query = ops.cache((query, key, value), norms, place)
        softcap = module.attn_logit_softcapping if family.caps_scores else None
        keywords = {"scaling": module.scaling, "softcap": softcap}
        recipe = Recipe.of(module, keywords, family.rounds_shifted_scores)
        mixed = ops.attend(recipe, query, place.cache, reach)
        return project(mixed.flatten(2), module.o_proj)[0]

    def mlp(module: Any, inputs: Tensor) -> Tensor:
        if hasattr(module, "down_proj"):
            return project(ops.gate(module, inputs), module.down_proj)[0]
        routed = ops.mixture(module, inputs)
        return routed[0] if isinstance(routed, tuple) else routed

    def multiplied(values: Tensor, owner: Any, name: str) -> Tensor:
        return values * getattr(owner, name) if family.has_multipliers else values

    # Each block's update is added to the residual by the norm that follows it.
    update, residual, layers = embeddings, None, model.model.layers
    update = multiplied(update, model.model, "embedding_multiplier")
    for state, layer in zip(states, layers, strict=False):
        inputs, residual = norm(layer, family.before_attention, update, residual)
        update, _ = norm(layer, family.after_attention, attention(layer.self_attn, inputs, *state))
        update = multiplied(update, layer, "residual_multiplier")
        inputs, residual = norm(layer, family.before_mlp, update, residual)
        update, _ = norm(layer, family.after_mlp, mlp(layer.mlp, inputs))
        update = multiplied(update, layer, "residual_multiplier")
    (logits,) = project(norm(model.model, "norm", update, residual)[0][kept], model.lm_head)
    if family.has_multipliers:
        return logits / model.config.logits_scaling
    cap = (
        getattr(model.config, "final_logit_softcapping", None)
        if family.norm_style == "gemma"
        else None
    )
    return logits if cap is None else torch.tanh(logits / cap) * cap
