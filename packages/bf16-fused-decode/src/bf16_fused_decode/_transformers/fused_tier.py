"""The first tier: a step of our kernels, on buffers that grow with the text."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from .._orders.cancelling import seeded_normal
from .._step import checked_ops, lora
from .._step.attending import Causal, Pair, Recipe
from .._step.decoder import Decoder
from .._step.families import Family
from .._step.modules import replaced
from . import caches, compat
from .attention_hook import attention_through
from .request import Request, require_room

Tensor = torch.Tensor
SPARE_BYTES = 32 << 20  # so that most calls never outgrow their buffers, which takes a new graph


class GrowingTier:
    """Steps of a `decoder`, whose buffers hold the text and a little more."""

    name = "fused"
    decoder: Decoder

    def __init__(self, twin: Any, length: int, states: list[Pair]) -> None:
        self._twin, self.length, self._room = twin, length, math.inf
        token_bytes = sum(x.shape[:2].numel() * x.shape[3] * 2 for pair in states for x in pair)
        self._spare = SPARE_BYTES // token_bytes

    @property
    def graphed(self) -> bool:
        return self.decoder.graphed

    def _keys_for(self, tokens: int) -> int:
        return caches.rounded_length(tokens + self._spare)

    def step(self, text: Tensor) -> Tensor:
        require_room(tokens := self.decoder.tokens + 1, self._room)
        if tokens > self.decoder.room:
            self.decoder.grow(self._keys_for(tokens))
        return self.decoder.step(text[:, -1:])

    def launch_ahead(self, text: Tensor) -> None:
        self.decoder.launch_ahead(text[:, -1:])


class FusedTier(GrowingTier):
    def __init__(self, twin: Any, family: Family, rows: int, length: int, tokens: int) -> None:
        """Check each op, capture the graph, and compare a whole step with the model's."""
        layers, states = caches.empty_static(twin, length).layers, empty_states(twin, rows)
        self._lengths = [layer.max_cache_len for layer in layers]
        super().__init__(twin, max(self._lengths), states)
        self._ops = checked_ops.CheckedOps(twin, family)
        self._adapted = [(m, name) for m in twin.modules() for name in lora.adapters(m)]
        if not all(layer.is_sliding for layer in layers):
            self._room = length
        # The kernels give a longer cache's bits only where they alone do the sums.
        if length % 8 or family.rounds_shifted_scores:
            self._spare = length
        # Tensors made in inference mode could not be updated by a later call outside it.
        with torch.inference_mode(False), torch.no_grad(), _keeping_state(twin.model.rotary_emb):
            self.cache = caches.empty_static(twin, min(self._keys_for(tokens), length))
            for layer, (keys, values) in zip(self.cache.layers, states, strict=True):
                layer.lazy_initialization(keys, values)
            self.decoder = Decoder(twin, self._ops, self.cache, self._lengths)
            with compat.decoding(twin):
                self.exact = self._step_is_the_models(rows)
        self.surprises = self._ops.surprises

    @property
    def eager_ops(self) -> list[str]:
        return self._ops.eager_ops

    def _step_is_the_models(self, rows: int) -> bool:
        twin, decoder, normal = (
            self._twin,
            self.decoder,
            seeded_normal(self._twin.dtype, self._twin.device),
        )
        for layer in self.cache.layers:
            normal(layer.keys.shape, out=layer.keys)
            normal(layer.values.shape, out=layer.values)
        seen = min(layer.max_cache_len for layer in self.cache.layers) - 1
        compat.set_static_length(self.cache, seen)
        tokens = torch.arange(rows, device=twin.device)[:, None] % twin.config.vocab_size
        positions = torch.ones_like(tokens)
        decoder.start(seen, None, positions)
        decoder.step(tokens)
        own_experts = any(op.startswith("experts") for op in self.eager_ops)
        if not (own_experts and compat.experts_wait_for_host(twin)):
            decoder.capture()
        decoder.start(seen, None, positions)
        ours = decoder.step(tokens)  # the model then writes the same slot
        real = tokens.new_ones(rows, seen + 1)
        theirs = self._forward(tokens, seen, real, position_ids=positions)
        return not checked_ops.checks_orders(twin.device) or torch.equal(ours, theirs)

    def prefill(self, request: Request) -> Tensor:
        ids, inputs, past = request.input_ids, dict(request.inputs), request.past
        tokens = past + request.fed
        require_room(tokens, self._room)
        if tokens > self.decoder.room:
            self.decoder.grow(self._keys_for(tokens))
        caches.load(self.cache, request.cache, past)
        mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids")
        real = ids.new_ones(len(ids), tokens) if mask is None else (mask != 0).long()
        real = real.to(self._twin.device)
        if chunk := request.settings.prefill_chunk_size:
            for start in range(0, tokens, chunk):
                end = start + chunk
                logits = self._forward(
                    ids[:, start:end],
                    start,
                    real[:, :end],
                    position_ids=positions[:, :end],
                    **inputs,
                )
        else:
            inputs.update(next_sequence_length=request.fed, is_first_iteration=True)
            logits = self._forward(ids, past, real, position_ids=positions, **inputs)
        self.decoder.start(tokens, real, positions[:, -1:] + 1)
        return logits

    def _forward(self, input_ids: Tensor, past: int, real: Tensor, **inputs: Any) -> Tensor:
        """The model's own pass, but for an attention that needs no square of scores or of masks."""
        twin, family, reaches = self._twin, self._ops.family, dict[object, Causal]()

        def attend(module: Any, query: Tensor, cache: Pair, _: Any, keywords: Any) -> Tensor:
            layer, length = self.cache.layers[module.layer_idx], self._lengths[module.layer_idx]
            if (kind := (length, layer.is_sliding)) not in reaches:
                # A window that overflows gives its latest keys and the new ones.
                dropped = max(real.shape[1] - cache[0].shape[2], 0)
                length = cache[0].shape[2] if real.shape[1] > length else length
                window = twin.config.sliding_window if layer.is_sliding else length
                reaches[kind] = Causal(real[:, dropped:], past - dropped, window, length)
            recipe = Recipe.of(module, keywords, family.rounds_shifted_scores)
            return self._ops.attend(recipe, query, cache, reaches[kind])

        # transformers passes a mask with four axes on as it is.
        inputs.update({"attention_mask": real[:, None, None], compat.cache_keyword(): self.cache})
        adapted = {m: functools.partial(self._ops.adapted, m, name) for m, name in self._adapted}
        with attention_through([twin.config], attend), replaced("forward", adapted):
            return twin(
                **twin.prepare_inputs_for_generation(input_ids, **inputs), return_dict=True
            ).logits

    def finish(self, cache: Any | None) -> None:
        self.decoder.join()
        if cache is not None:
            caches.store(self.cache, cache, self.decoder.settle())


def empty_states(model: Any, rows: int) -> list[Pair]:
    states = []
    for layer in model.model.layers[: model.config.num_hidden_layers]:
        attention = layer.self_attn
        heads = attention.config.num_attention_heads // attention.num_key_value_groups
        dims = attention.head_dim, getattr(attention, "v_head_dim", attention.head_dim)
        keys, values = (attention.o_proj.weight.new_empty(rows, heads, 0, dim) for dim in dims)
        states.append((keys, values))
    return states


@contextlib.contextmanager
def _keeping_state(module: Any) -> Iterator[None]:
    """Dynamic rotary modules remember the positions that they saw. A trial must leave no trace."""
    attributes, buffers = (
        dict(module.__dict__),
        dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    )
    try:
        yield
    finally:
        module.__dict__.clear()
        module.__dict__.update(attributes)
        for name, buffer in buffers.items():
            setattr(module, name, buffer)
