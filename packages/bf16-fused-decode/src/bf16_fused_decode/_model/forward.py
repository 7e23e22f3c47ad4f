"""The forward pass of every fused family, written once over a mode's ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._ops.cuda_graph import forked
from .attending import AttentionOptions
from .base_ops import EagerOps
from .batch import Batch, Layer, Pair
from .rotary_tables import by_layer, rotary_tables

Tensor = torch.Tensor
# Gets a module, "input" or "output", and what the eager model would have there.
Observer = Callable[[Any, str, Tensor], None]


def unobserved(*_: object) -> None:
    """The observer of an ordinary pass."""


def hidden_states(
    model: Any,
    ops: EagerOps,
    embeddings: Tensor,
    batch: Batch,
    positions: Tensor,
    tables: Sequence[Tensor] = (),
    observe: Observer = unobserved,
) -> Tensor:
    """The last norm's result for `embeddings [B, T, hidden]`. Rotary `tables` replace `positions`."""
    family, wait_for_tables = ops.family, None
    if not tables:
        with forked(embeddings.device, 4) as wait_for_tables:  # a dozen tiny kernels
            tables = rotary_tables(model, family, positions)
    pairs = by_layer(model, tables)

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

    def attention(module: Any, inputs: Tensor, layer: Layer, pair: Pair) -> Tensor:
        if hasattr(module, "qkv_proj"):
            (joint,) = project(inputs, module.qkv_proj)
            width = layer.pages.keys.shape[1] * module.head_dim
            query, key, value = joint.split([joint.shape[-1] - 2 * width, width, width], -1)
        else:
            query, key, value = project(inputs, module.q_proj, module.k_proj, module.v_proj)
        if family.query_key_norm == "projection":
            query, key = norm(module, "q_norm", query)[0], norm(module, "k_norm", key)[0]
        if hasattr(module, "v_scale"):
            value = value * module.v_scale
        if wait_for_tables and layer is batch[0]:
            wait_for_tables()
        if not getattr(module, "use_rope", True):
            pair = pair[0][..., :0], pair[1][..., :0]
        norms = (module.q_norm, module.k_norm) if family.query_key_norm == "head" else ()
        query = ops.cache((query, key, value), norms, pair, layer.pages, layer.rows.slots)
        softcap = module.attn_logit_softcapping if family.caps_scores else None
        keywords = {"scaling": module.scaling, "softcap": softcap}
        options = AttentionOptions.of(module, keywords, family.rounds_shifted_scores)
        return project(ops.attend(options, query, layer).flatten(2), module.o_proj)[0]

    def mlp(module: Any, inputs: Tensor) -> Tensor:
        if hasattr(module, "down_proj"):
            return project(ops.gate(module, inputs), module.down_proj)[0]
        routed = ops.mixture(module, inputs)
        return routed[0] if isinstance(routed, tuple) else routed

    def multiplied(values: Tensor, owner: Any, name: str) -> Tensor:
        return values * getattr(owner, name) if family.has_multipliers else values

    # Each block's update is added to the residual by the norm that follows it.
    update, residual = multiplied(embeddings, model.model, "embedding_multiplier"), None
    for block, layer, pair in zip(model.model.layers, batch, pairs, strict=False):
        inputs, residual = norm(block, family.before_attention, update, residual)
        update, _ = norm(
            block, family.after_attention, attention(block.self_attn, inputs, layer, pair)
        )
        update = multiplied(update, block, "residual_multiplier")
        inputs, residual = norm(block, family.before_mlp, update, residual)
        update, _ = norm(block, family.after_mlp, mlp(block.mlp, inputs))
        update = multiplied(update, block, "residual_multiplier")
    return norm(model.model, "norm", update, residual)[0]


def logits_of(model: Any, ops: EagerOps, hidden: Tensor) -> Tensor:
    """`[B, vocabulary]`, at each row's last token."""
    logits, family = ops.head(model.lm_head, hidden)[:, -1], ops.family
    if family.has_multipliers:
        return logits / model.config.logits_scaling
    cap = getattr(model.config, "final_logit_softcapping", None)
    return logits if cap is None or family.norm_style != "gemma" else torch.tanh(logits / cap) * cap
