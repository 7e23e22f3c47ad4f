"""Gemma 4's blocks: normed values, shared keys, experts beside the MLP, and inputs of their own."""

from collections.abc import Sequence
from typing import Any

import torch

from .batch import Batch, Layer, Pair, shares_keys
from .blocks import Blocks, Stream

Tensor = torch.Tensor


class Gemma4Blocks(Blocks):
    def run(
        self, tokens: Tensor, embeddings: Tensor, batch: Batch, pairs: Sequence[Pair]
    ) -> Tensor:
        own_inputs, states = self._inputs_by_layer(tokens, embeddings), embeddings
        # Layers with shared keys feed no other token, so transformers may skip most of a prompt there.
        narrows = hasattr(self.decoder, "_maybe_slice_kv_shared_inputs")
        for index, (block, layer, pair) in enumerate(zip(self.blocks, batch, pairs, strict=False)):
            if narrows and shares_keys(block.self_attn):
                states, narrows = states[:, -self.ops.narrow_to_kept_logits() :], False
            last = slice(-states.shape[1], None)
            stream = self.block(block, (states, None), layer, (pair[0][:, last], pair[1][:, last]))
            if own_inputs is not None:
                stream = self._with_own_input(block, stream, own_inputs[:, last, index])
            states = self.norm(block, None, *stream)[0].mul_(block.layer_scalar)
        return self.norm(self.decoder, "norm", states)[0]

    def _inputs_by_layer(self, tokens: Tensor, embeddings: Tensor) -> Tensor | None:
        """`[B, T, layers, size]`"""
        decoder = self.decoder
        if not (size := own_input_size(decoder)):
            return None
        (projected,) = self.project(embeddings, decoder.per_layer_model_projection)
        projected = (projected * decoder.per_layer_model_projection_scale).unflatten(2, (-1, size))
        normed = self.norm(decoder, "per_layer_projection_norm", projected)[0]
        return (normed + decoder.get_per_layer_inputs(tokens, None)) * decoder.per_layer_input_scale

    def _with_own_input(self, block: Any, stream: Stream, own: Tensor) -> Stream:
        states = self.norm(block, None, *stream)[0]
        gated = self.ops.activate(block, self.project(states, block.per_layer_input_gate)[0], own)
        (update,) = self.project(gated, block.per_layer_projection)
        return self.norm(block, "post_per_layer_input_norm", update)[0], states

    def heads(self, module: Any, inputs: Tensor, layer: Layer) -> Sequence[Tensor]:
        if shares_keys(module):
            (query,) = self.project(inputs, module.q_proj)
            return query, query[..., :0], query[..., :0]
        # Without a projection of their own, the values are the keys.
        parts = self.project(inputs, *filter(None, (module.q_proj, module.k_proj, module.v_proj)))
        value = self.norm(module, "v_norm", parts[-1].unflatten(2, (-1, module.head_dim)))[0]
        return parts[0], parts[1], value.flatten(2)

    def feed_forward(self, block: Any, inputs: Tensor, residual: Tensor) -> Tensor:
        dense = super().feed_forward(block, inputs, residual)
        if not hasattr(block, "experts"):
            return dense
        routed = self.ops.mixture(_Mixture(block), residual)
        dense = self.norm(block, "post_feedforward_layernorm_1", dense)[0]
        return dense + self.norm(block, "post_feedforward_layernorm_2", routed)[0]


def own_input_size(decoder: Any) -> int:
    """Those inputs follow from the tokens, so embeddings cannot stand in for a prompt."""
    return getattr(decoder, "hidden_size_per_layer_input", 0) or 0


class _Mixture:
    """A block's router and experts, as other families have them in one module."""

    def __init__(self, block: Any) -> None:
        self._block, self.experts = block, block.experts

    def __call__(self, states: Tensor) -> Tensor:
        rows = states.flatten(0, 1)
        _, weights, chosen = self._block.router(rows)
        normed = self._block.pre_feedforward_layernorm_2(rows)
        return self.experts(normed, chosen, weights).view(states.shape)
