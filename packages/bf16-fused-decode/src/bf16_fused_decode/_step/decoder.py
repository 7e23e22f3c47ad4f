"""A fused step for one batch size and cache length, with the buffers that its graph is bound to."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from .attending import Window
from .ops import EagerOps, Place
from .recording import Recording
from .step import Observer, forward_pass
from .tables import TablesAhead

Tensor = torch.Tensor


class Decoder:
    """Steps on the tensors of a static `cache`, whose counters it leaves alone.

    Its bits are those of a cache whose layers have the `lengths`, which may be more than `cache`
    stores. Between `start` and `settle`, the sliding layers are rotated rings.
    """

    def __init__(self, model: Any, ops: EagerOps, cache: Any, lengths: Sequence[int]) -> None:
        self._model, self._ops, self._layers = model, ops, cache.layers
        self._kinds = [
            (n, layer.is_sliding) for n, layer in zip(lengths, cache.layers, strict=True)
        ]
        rows, device = len(cache.layers[0].keys), model.device
        self._tokens = torch.zeros(rows, 1, dtype=torch.long, device=device)
        # One launch advances them all. The spare column aligns each for the kernels.
        kinds = list(dict.fromkeys(self._kinds))
        self._counters = self._tokens.new_zeros(rows + 1 + len(kinds), 2)[:, :1]
        self._positions, self._since_refill = self._counters[:rows], self._counters[rows]
        # For each kind of layer: its next slot before wrapping, and which slots hold real keys.
        self._filled = {kind: self._counters[rows + 1 + n] for n, kind in enumerate(kinds)}
        self._real = {
            kind: torch.zeros(rows, layer.max_cache_len, dtype=torch.bool, device=device)
            for kind, layer in zip(self._kinds, cache.layers, strict=True)
        }
        self.room, self._shortest = self._room(), min(lengths)
        self._tables = TablesAhead(model, ops.family, rows)
        self._recording: Recording[Tensor] | None = None
        self.graphed = False
        self._first = self._steps = 0

    @property
    def tokens(self) -> int:
        return self._first + self._steps

    def _room(self) -> float:
        """For how many tokens. Only a ring of its whole length has no end."""
        stored = {kind: real.shape[1] for kind, real in self._real.items()}
        ends = [n for (length, sliding), n in stored.items() if n < length or not sliding]
        return min(ends, default=math.inf)

    def grow(self, keys: int) -> None:
        """Store up to so many, a layer at a time. The next step makes a new graph."""
        self._recording = None
        with torch.inference_mode(False):
            for layer, (length, _) in zip(self._layers, self._kinds, strict=True):
                if more := min(keys, length) - layer.max_cache_len:
                    layer.keys = pad(layer.keys, (0, 0, 0, more))
                    layer.values = pad(layer.values, (0, 0, 0, more))
                    layer.max_cache_len += more
            for kind, real in self._real.items():
                self._real[kind] = pad(real, (0, min(keys, kind[0]) - real.shape[1]))
        self.room = self._room()

    def capture(self) -> None:
        """After a first step, which has checked the ops. The interpreter gets no graph."""
        if self._model.device.type == "cuda":
            self._recording, self.graphed = Recording(self._run, self._model.device), True

    def start(
        self, tokens: int, attention_mask: Tensor | None, positions: Tensor, changing: bool = False
    ) -> None:
        """Go on from the cache's first `tokens`. `positions [B, 1]` are the next token's.

        If the model's tensors may be `changing` between steps, nothing is computed ahead from them.
        """
        self._refill_period = 1 if changing else self._tables.steps
        self._first, self._steps = tokens, 0
        self._positions.copy_(positions)
        for kind, real in self._real.items():
            kept = min(self._first, kind[0])
            self._filled[kind].fill_(kept)
            real[:, kept:] = False
            real[:, :kept] = (
                True
                if attention_mask is None
                else attention_mask[:, self._first - kept : self._first]
            )

    def settle(self) -> int:
        """Put the rings in the order of transformers' windows. Returns the tokens in the cache."""
        for (length, _), layer in zip(self._kinds, self._layers, strict=True):
            if (overflow := min(self._first, length) + self._steps - length) > 0:
                for buffer in (layer.keys, layer.values):
                    buffer.copy_(buffer.roll(-overflow, 2))
        self._first, self._steps = self._first + self._steps, 0
        return self._first

    def can_launch_ahead(self, keeps_cache: bool) -> bool:
        """A step that is never asked for leaves a key too many, which in a ring replaces one."""
        room = min(self.room, self._shortest) if keeps_cache else self.room
        return bool(self._recording) and not self._tables.branches and self.tokens < room

    def launch_ahead(self, tokens: Tensor) -> None:
        """Start the next step on the side stream, so that the host may sync and prepare meanwhile."""
        if self._recording:
            self._feed(tokens, self._steps)
            self._recording.launch()

    def take_back(self) -> None:
        """Forget a step that was launched ahead. The next one writes the same slot."""
        if self.join():
            self._counters -= 1

    def join(self) -> bool:
        """Order the current stream after a step launched ahead; say whether there was one."""
        return self._recording is not None and self._recording.join()

    def step(self, tokens: Tensor, observe: Observer | None = None) -> Tensor:
        """The logits, which the next step overwrites. An observer runs outside the graph."""
        self._steps += 1
        if self._recording and self._recording.join():
            return self._recording.result
        self._feed(tokens, self._steps - 1)
        if observe:
            return self._run(observe)
        if self._recording is None:
            logits = self._run()
            if self.graphed:
                self.capture()
            return logits
        self._recording.launch()
        self._recording.join()
        return self._recording.result

    def _feed(self, tokens: Tensor, earlier_steps: int) -> None:
        self._tokens.copy_(tokens)
        if earlier_steps % self._refill_period == 0:
            self._tables.refill(self._positions)
            self._since_refill.zero_()

    def _run(self, *observer: Observer) -> Tensor:
        tables = self._tables.of_step(self._since_refill)
        states = [
            (Place(pair, (layer.keys, layer.values), slot), window)
            for pair, layer, (slot, window) in zip(
                tables, self._layers, self._places(), strict=True
            )
        ]
        self._counters += 1
        embeddings = self._model.model.embed_tokens(self._tokens)
        return forward_pass(self._model, self._ops, embeddings, states, *observer)

    def _places(self) -> list[tuple[Tensor, Window]]:
        """For each layer, where the step writes and what it reads once the counters have advanced."""
        places = {kind: self._place(*kind) for kind in self._filled}
        return [places[kind] for kind in self._kinds]

    def _place(self, length: int, sliding: bool) -> tuple[Tensor, Window]:
        """transformers rolls a full window by one key. Ours is a ring, read in the same order."""
        filled, real = self._filled[length, sliding], self._real[length, sliding]
        slot = filled % length
        real.index_fill_(1, slot, True)
        if not sliding or real.shape[1] < length:
            return slot, Window(real, length, filled)
        rotation = (filled - (length - 1)).clamp_(min=0) % length
        order = (torch.arange(length, device=real.device) + rotation) % length
        return slot, Window(real.index_select(1, order), length, filled, rotation)
