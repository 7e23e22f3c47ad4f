"""A decoder's usual blocks, written once over a mode's ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .attending import AttentionOptions
from .batch import Batch, Layer, Pair, StateLayer, shares_keys
from .delta_net import delta_net
from .families import blocks_of, decoder_of
from .mode import ModeOps

Tensor = torch.Tensor
# Gets a module, "input" or "output", and what the eager model would have there.
Observer = Callable[[Any, str, Tensor], None]
# The latest block's update, and the residual that the next norm adds it to.
Stream = tuple[Tensor, Tensor | None]


class Blocks:
    """For one pass. A family with more in its blocks has a subclass."""

    def __init__(
        self,
        model: Any,
        ops: ModeOps,
        observe: Observer,
        wait_for_tables: Callable[[], object] | None,
    ) -> None:
        self.decoder, self.blocks = decoder_of(model), blocks_of(model)
        self.ops, self.family = ops, ops.family
        self._observe, self._wait_for_tables = observe, wait_for_tables

    def run(
        self, tokens: Tensor, embeddings: Tensor, batch: Batch, pairs: Sequence[Pair]
    ) -> Tensor:
        """The last norm's result."""
        stream: Stream = self._multiplied(embeddings, self.decoder, "embedding_multiplier"), None
        for block, layer, pair in zip(self.blocks, batch, pairs, strict=False):
            stream = self.block(block, stream, layer, pair)
        return self.norm(self.decoder, "norm", *stream)[0]

    def block(self, block: Any, stream: Stream, layer: Layer | StateLayer, pair: Pair) -> Stream:
        family = self.family
        inputs, residual = self.norm(block, family.before_attention, *stream)
        if isinstance(layer, StateLayer):
            update = delta_net(block.linear_attn, self.project, inputs, layer)
        else:
            update = self._attention(block.self_attn, inputs, layer, pair)
        update = self.norm(block, family.after_attention, update)[0]
        update = self._multiplied(update, block, "residual_multiplier")
        inputs, residual = self.norm(block, family.before_mlp, update, residual)
        update = self.norm(block, family.after_mlp, self.feed_forward(block, inputs, residual))[0]
        return self._multiplied(update, block, "residual_multiplier"), residual

    def norm(
        self, owner: Any, name: str | None, update: Tensor, residual: Tensor | None = None
    ) -> Pair:
        """(The sum, normed if the family has this norm; the sum.)"""
        if name is None:
            total = update if residual is None else residual + update
            return total, total
        normed, total = self.ops.norm(getattr(owner, name), update, residual)
        self._observe(getattr(owner, name), "output", normed)
        return normed, total

    def project(self, inputs: Tensor, *modules: Any) -> Sequence[Tensor]:
        self._observe(modules[0], "input", inputs)
        parts = self.ops.project(modules, inputs)
        for module, part in zip(modules, parts, strict=True):
            self._observe(module, "output", part)
        return parts

    def feed_forward(self, block: Any, inputs: Tensor, residual: Tensor) -> Tensor:
        if hasattr(block.mlp, "down_proj"):
            return self.project(self.ops.gate(block.mlp, inputs), block.mlp.down_proj)[0]
        routed = self.ops.mixture(block.mlp, inputs)
        return routed[0] if isinstance(routed, tuple) else routed

    def heads(self, module: Any, inputs: Tensor, layer: Layer) -> Sequence[Tensor]:
        """The queries, the keys and the values, each `[B, T, heads * size]`."""
        if not hasattr(module, "qkv_proj"):
            return self.project(inputs, module.q_proj, module.k_proj, module.v_proj)
        (joint,) = self.project(inputs, module.qkv_proj)
        width = layer.pages.keys.shape[1] * module.head_dim
        return joint.split([joint.shape[-1] - 2 * width, width, width], -1)

    def _attention(self, module: Any, inputs: Tensor, layer: Layer, pair: Pair) -> Tensor:
        family, (query, key, value), pages = (
            self.family,
            self.heads(module, inputs, layer),
            layer.pages,
        )
        if family.gates_attention:
            query, gate = query.unflatten(2, (-1, 2, module.head_dim)).unbind(3)
            query, gate = query.flatten(2), gate.sigmoid()
        if family.query_key_norm == "projection":
            query, key = self.norm(module, "q_norm", query)[0], self.norm(module, "k_norm", key)[0]
        if hasattr(module, "v_scale"):
            value = value * module.v_scale
        if self._wait_for_tables:
            self._wait_for_tables()
            self._wait_for_tables = None
        if not getattr(module, "use_rope", True):
            pair = pair[0][..., :0], pair[1][..., :0]
        names = ["q_norm", "k_norm"] if family.query_key_norm == "head" else []
        slots = layer.rows.slots
        if shares_keys(module):  # so it writes no heads, and may have only some of the tokens
            names, slots = names[:1], slots[: inputs.shape[:2].numel()]
            pages = pages._replace(keys=pages.keys[:, :0], values=pages.values[:, :0])
        norms = [getattr(module, name) for name in names]
        query = self.ops.cache((query, key, value), norms, pair, pages, slots)
        softcap = module.attn_logit_softcapping if family.caps_scores else None
        keywords = {"scaling": module.scaling, "softcap": softcap}
        options = AttentionOptions.of(module, keywords, family.rounds_shifted_scores)
        mixed = self.ops.attend(options, query, layer)
        mixed = mixed * gate if family.gates_attention else mixed
        return self.project(mixed.flatten(2), module.o_proj)[0]

    def _multiplied(self, values: Tensor, owner: Any, name: str) -> Tensor:
        return values * getattr(owner, name) if self.family.has_multipliers else values
