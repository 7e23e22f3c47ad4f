"""The invariant mode's tier: fused passes with the orders of the model's own."""

import math
import types
from typing import Any

import torch
from torch.nn.functional import pad

from .._invariant.step import InvariantOps, TextDecoder
from .._invariant.texts import Texts, dropped_slots, find_texts
from .._runtime.internals import zero_all
from .._step.attending import Causal
from .._step.families import Family
from .._step.ops import Place
from .._step.step import forward_pass
from .._step.tables import rotary_tables
from . import caches, compat
from .fused_tier import GrowingTier, embedded, empty_states
from .masks import require_visible_keys, windows_of
from .request import Request, require_room
from .support import weights_obstacle

Tensor = torch.Tensor
_TRIAL_TOKENS = 40  # more than a softmax has lanes


class InvariantTier(GrowingTier):
    def __init__(self, twin: Any, family: Family, rows: int, length: int, tokens: int) -> None:
        """Capture the graph, and compare a whole step with the forward pass."""
        self.eager_ops: list[str] = []
        states = empty_states(twin, rows)
        super().__init__(twin, caches.rounded_length(length), states)
        self._windows = windows_of(twin.model) or []
        self._ops = InvariantOps(twin, family)
        stored = min(self._keys_for(tokens), self.length)
        with torch.inference_mode(False), torch.no_grad():
            self._layers = [_zeros(*pair, stored) for pair in states]
            buffers = types.SimpleNamespace(layers=self._layers)
            self.decoder = TextDecoder(twin, self._ops, buffers, self.length, self._windows)
            self._require_equal_step(rows)

    def _require_equal_step(self, rows: int) -> None:
        twin = self._twin
        text = torch.arange(rows * _TRIAL_TOKENS, device=twin.device) % twin.config.vocab_size
        text = text.view(rows, -1)
        self._new_texts(twin.model.embed_tokens(text[:, :-2]), torch.ones_like(text[:, :-2]))
        self.decoder.start(_TRIAL_TOKENS - 2, None, torch.full_like(text[:, :1], _TRIAL_TOKENS - 2))
        self.decoder.step(text[:, -2:-1])
        self.decoder.capture()
        theirs = twin(text, logits_to_keep=1, use_cache=False).logits
        if not torch.equal(self.decoder.step(text[:, -1:]), theirs):
            cause = weights_obstacle(twin) or "a step differs from its forward pass"
            raise ValueError(f"the model cannot be invariant: {cause}")

    def prefill(self, request: Request) -> Tensor:
        """It may fill the request's cache, and never raises `Unserved`."""
        cache, mask = request.cache, request.inputs.get("attention_mask")
        whole = all(getattr(layer, "is_sliding", False) for layer in cache.layers)
        self._room = (not whole and caches.static_length(cache)) or math.inf
        require_room(request.past + request.fed, self._room)
        embeddings = embedded(self._twin, request, slice(None))
        if (positions := request.inputs.get("position_ids")) is not None:
            positions = positions[:, -request.fed :]
        texts = find_texts(embeddings, request.past, mask, positions)
        real = embeddings.new_ones(len(embeddings), texts.slots) if mask is None else mask
        real = real.to(embeddings.device) != 0
        counts = real.sum(1, keepdim=True)
        if not torch.equal(texts.positions[:, -1:] + 1, counts):
            raise ValueError(
                "the invariant mode expects each row to be one text, padded on the left"
            )
        if texts.slots > self.decoder.room:
            self.decoder.grow(self._keys_for(texts.slots))
        if request.past:
            require_visible_keys(cache, self._windows, texts.slots)
            given = {"attention_mask": mask, "position_ids": positions}
            logits = self._texts_that_go_on(cache, texts, real, inputs_embeds=embeddings, **given)
        else:
            logits = self._new_texts(embeddings, real)
        self.decoder.start(texts.slots, None, counts, request.may_change_model)
        self._real, self._cached = real, texts.slots if request.past else 0
        return logits

    def _new_texts(self, embeddings: Tensor, real: Tensor) -> Tensor:
        """Each moves to the front of its row, where it cannot see its padding."""
        twin, (rows, tokens), device = self._twin, real.shape, real.device
        embeddings = embeddings.take_along_dim(_text_first(real)[..., None], 1)
        positions, everything = torch.arange(tokens, device=device), torch.ones_like(real).int()
        tables = rotary_tables(twin, self._ops.family, embeddings, positions[None])
        buffers = [(layer.keys, layer.values) for layer in self._layers]
        zero_all([buffer for pair in buffers for buffer in pair])
        states = [
            (
                Place(pair, cache, positions[:1]),
                Causal(everything, 0, window or tokens, self.length),
            )
            for pair, cache, window in zip(tables, buffers, self._windows, strict=True)
        ]
        last = torch.arange(rows, device=device)[:, None], real.sum(1, keepdim=True) - 1
        return forward_pass(twin, self._ops, embeddings, states, kept=last)

    def _texts_that_go_on(self, cache: Any, texts: Texts, real: Tensor, **inputs: Any) -> Tensor:
        """The model's own pass fills the cache. Then each row's keys move to the front of ours."""
        inputs[compat.cache_keyword()] = cache
        logits = self._twin(**inputs, logits_to_keep=1, use_cache=True).logits
        order = _text_first(real)
        for ours, theirs in zip(self._layers, cache.layers, strict=True):
            kept = (order - dropped_slots(texts, theirs.keys)).clamp(min=0)
            for buffer, source in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
                buffer[:, :, texts.slots :] = 0
                buffer[:, :, : texts.slots] = _at(source, kept)
        return logits

    def finish(self, cache: Any | None) -> None:
        self.decoder.join()
        if cache is not None and (tokens := self.decoder.tokens) > self._cached:
            real = pad(self._real, (0, tokens - self._real.shape[1]), value=True)
            slots = (real.cumsum(1) - 1).clamp(min=0)[:, self._cached :]
            for index, layer in enumerate(self._layers):
                cache.update(_at(layer.keys, slots), _at(layer.values, slots), index)


def _text_first(real: Tensor) -> Tensor:
    return (real == 0).argsort(stable=True)


def _zeros(keys: Tensor, values: Tensor, length: int) -> Any:
    keys, values = (x.new_zeros(*x.shape[:2], length, x.shape[3]) for x in (keys, values))
    return types.SimpleNamespace(keys=keys, values=values, max_cache_len=length, is_sliding=False)


def _at(heads: Tensor, slots: Tensor) -> Tensor:
    return heads.take_along_dim(slots[:, None, :, None], 2)
