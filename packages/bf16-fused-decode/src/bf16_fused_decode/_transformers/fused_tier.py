"""The first tier: a step of our kernels, on buffers that grow with the text."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

from .._orders.cancelling import seeded_normal
from .._step import checked_ops
from .._step.attending import Causal, Pair, Recipe
from .._step.decoder import Decoder
from .._step.families import Family
from .._step.ops import Place
from .._step.prompt_ops import PromptOps
from .._step.step import LayerState, forward_pass
from .._step.tables import rotary_tables
from . import caches, compat
from .attention_hook import attention_through
from .masks import windows_of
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

    def can_launch_ahead(self, keeps_cache: bool) -> bool:
        return self.decoder.can_launch_ahead(keeps_cache)

    def launch_ahead(self, text: Tensor) -> None:
        self.decoder.launch_ahead(text[:, -1:])


class FusedTier(GrowingTier):
    def __init__(self, twin: Any, family: Family, rows: int, length: int, tokens: int) -> None:
        """Check each op, capture the graph, and compare a whole step with the model's."""
        layers, states = caches.empty_static(twin, length).layers, empty_states(twin, rows)
        self._lengths = [layer.max_cache_len for layer in layers]
        super().__init__(twin, max(self._lengths), states)
        self._ops = checked_ops.CheckedOps(twin, family)
        self._windows = windows_of(twin.model, static_cache=True) or []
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
        theirs = self._models_step(tokens, positions, seen)
        return not checked_ops.checks_orders(twin.device) or torch.equal(ours, theirs)

    def _models_step(self, tokens: Tensor, positions: Tensor, past: int) -> Tensor:
        """Its attention is told of the masked keys that our buffers do not store."""
        twin, real = self._twin, tokens.new_ones(len(tokens), past + 1)

        def attend(module: Any, query: Tensor, cache: Pair, _: Any, keywords: Any) -> Tensor:
            length = self._lengths[module.layer_idx]
            recipe = Recipe.of(module, keywords, self._ops.family.rounds_shifted_scores)
            return self._ops.attend(recipe, query, cache, Causal(real, past, length, length))

        # transformers passes a mask with four axes on as it is.
        inputs = {"attention_mask": real[:, None, None], compat.cache_keyword(): self.cache}
        with attention_through([twin.config], attend):
            return twin(tokens, position_ids=positions, **inputs, return_dict=True).logits

    def prefill(self, request: Request) -> Tensor:
        twin, past, tokens = self._twin, request.past, request.past + request.fed
        require_room(tokens, self._room)
        if tokens > self.decoder.room:
            self.decoder.grow(self._keys_for(tokens))
        caches.load(self.cache, request.cache, past)
        mask, keep = request.inputs.get("attention_mask"), request.inputs.get("logits_to_keep", 0)
        real = request.input_ids.new_ones(len(request.input_ids), tokens) if mask is None else mask
        real = (real != 0).to(twin.device, torch.long)
        positions = request.inputs["position_ids"][:, -request.fed :].to(twin.device)
        kept = slice(None), slice(-keep, None) if isinstance(keep, int) else keep
        chunk = request.settings.prefill_chunk_size or request.fed
        for start in range(0, request.fed, chunk):
            part = slice(start, start + chunk)
            embeddings = embedded(twin, request, part)
            tables = rotary_tables(twin, self._ops.family, embeddings, positions[:, part])
            states = self._prompt_states(tables, real[:, : past + part.stop], past + start)
            logits = forward_pass(twin, PromptOps(twin, self._ops), embeddings, states, kept=kept)
        self.decoder.start(tokens, real, positions[:, -1:] + 1, request.may_change_model)
        return logits

    def _prompt_states(self, tables: list[Pair], real: Tensor, past: int) -> Iterator[LayerState]:
        """A window that overflows attends to its latest keys and the new ones, and keeps the last."""
        tokens, reaches = real.shape[1], dict[object, tuple[Tensor, Causal]]()
        layers = zip(tables, self.cache.layers, self._lengths, self._windows, strict=True)
        for pair, layer, length, window in layers:
            stored, overflows = (layer.keys, layer.values), tokens > length
            old, end = min(past, length - 1), min(past, length)
            if (kind := (length, window)) not in reaches:
                seen = old + tokens - past if overflows else length
                reaches[kind] = (
                    real.new_full([1], old),
                    Causal(real[:, past - old :], old, window or length, seen),
                )
            keys, values = (
                pad(x[:, :, end - old : end], (0, 0, 0, tokens - past)) if overflows else x
                for x in stored
            )
            slot, reach = reaches[kind]
            yield Place(pair, (keys, values), slot), reach
            if overflows:
                layer.keys.copy_(keys[:, :, -length:])
                layer.values.copy_(values[:, :, -length:])

    def finish(self, cache: Any | None) -> None:
        self.decoder.join()
        if cache is not None:
            caches.store(self.cache, cache, self.decoder.settle())


def embedded(model: Any, request: Request, part: slice) -> Tensor:
    """A part of the tokens that the prefill feeds."""
    if (given := request.inputs.get("inputs_embeds")) is not None:
        return given[:, -request.fed :][:, part].to(model.device).contiguous()
    return model.model.embed_tokens(request.input_ids[:, -request.fed :][:, part].to(model.device))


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
