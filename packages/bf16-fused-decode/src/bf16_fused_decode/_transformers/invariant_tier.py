"""The invariant mode's tier: the model's forward pass for a prompt, and then a fused step."""

import math
import types
from typing import Any

import torch

from .._invariant.step import InvariantOps, TextDecoder
from .._invariant.texts import dropped_slots, find_texts
from .._step.families import Family
from . import caches, compat
from .fused_tier import GrowingTier, empty_states
from .request import Request, require_room

Tensor = torch.Tensor
_TRIAL_TOKENS = 40  # more than a softmax has lanes


class InvariantTier(GrowingTier):
    def __init__(self, twin: Any, family: Family, rows: int, length: int, tokens: int) -> None:
        """Capture the graph, and compare a whole step with the forward pass."""
        self.eager_ops: list[str] = []
        states, layers = empty_states(twin, rows), caches.empty_static(twin, length).layers
        super().__init__(twin, caches.rounded_length(length), states)
        windows = [twin.config.sliding_window if layer.is_sliding else None for layer in layers]
        stored = min(self._keys_for(tokens), self.length)
        with torch.inference_mode(False), torch.no_grad():
            self._layers = [_zeros(*pair, stored) for pair in states]
            buffers = types.SimpleNamespace(layers=self._layers)
            self.decoder = TextDecoder(
                twin, InvariantOps(twin, family), buffers, self.length, windows
            )
            self._require_equal_step(rows)

    def _require_equal_step(self, rows: int) -> None:
        from transformers import DynamicCache

        twin, cache = self._twin, DynamicCache(config=self._twin.config)
        text = torch.arange(rows * _TRIAL_TOKENS, device=twin.device) % twin.config.vocab_size
        text = text.view(rows, -1)
        self._begin(cache, 0, None, input_ids=text[:, :-2])
        self.decoder.step(text[:, -2:-1])
        self.decoder.capture()
        theirs = twin(text, logits_to_keep=1, use_cache=False).logits
        if not torch.equal(self.decoder.step(text[:, -1:]), theirs):
            raise ValueError("the model cannot be invariant: a step differs from its forward pass")

    def prefill(self, request: Request) -> Tensor:
        """It fills the request's cache, and never raises `Unserved`."""
        cache, inputs = request.cache, request.inputs
        whole = all(getattr(layer, "is_sliding", False) for layer in cache.layers)
        self._room = (not whole and caches.static_length(cache)) or math.inf
        require_room(request.past + request.fed, self._room)
        name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
        fed = {name: inputs.get(name, request.input_ids)[:, -request.fed :].to(self._twin.device)}
        if (positions := inputs.get("position_ids")) is not None:
            fed["position_ids"] = positions[:, -request.fed :]
        return self._begin(cache, request.past, inputs.get("attention_mask"), **fed)

    def _begin(self, cache: Any, past: int, mask: Tensor | None, **inputs: Tensor) -> Tensor:
        """Run the prompt, and move each row's keys to the front of its buffers."""
        like = next(iter(inputs.values()))
        texts = find_texts(like, past, mask, inputs.get("position_ids"))
        real = like.new_ones(len(like), texts.slots) if mask is None else mask.to(like.device)
        counts = (real != 0).sum(1, keepdim=True)
        if not torch.equal(texts.positions[:, -1:] + 1, counts):
            raise ValueError(
                "the invariant mode expects each row to be one text, padded on the left"
            )
        given = {"attention_mask": mask, compat.cache_keyword(): cache}
        logits = self._twin(**inputs, **given, logits_to_keep=1, use_cache=True).logits
        if texts.slots > self.decoder.room:
            self.decoder.grow(self._keys_for(texts.slots))
        order = (real == 0).argsort(stable=True)
        for ours, theirs in zip(self._layers, cache.layers, strict=True):
            kept = (order - dropped_slots(texts, theirs.keys)).clamp(min=0)
            for buffer, source in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
                buffer[:, :, texts.slots :] = 0
                buffer[:, :, : texts.slots] = _at(source, kept)
        self.decoder.start(texts.slots, None, counts)
        self._start = texts.slots, counts
        return logits

    def finish(self, cache: Any | None) -> None:
        self.decoder.join()
        slots, counts = self._start
        if cache is not None and (steps := self.decoder.tokens - slots):
            new = counts + torch.arange(steps, device=counts.device)
            for index, layer in enumerate(self._layers):
                cache.update(_at(layer.keys, new), _at(layer.values, new), index)


def _zeros(keys: Tensor, values: Tensor, length: int) -> Any:
    keys, values = (x.new_zeros(*x.shape[:2], length, x.shape[3]) for x in (keys, values))
    return types.SimpleNamespace(keys=keys, values=values, max_cache_len=length, is_sliding=False)


def _at(heads: Tensor, slots: Tensor) -> Tensor:
    return heads.take_along_dim(slots[:, None, :, None], 2)
