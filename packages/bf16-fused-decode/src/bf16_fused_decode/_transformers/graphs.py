"""A model's twin with its decoders, each checked once and kept for later calls."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._orders.cancelling import seeded_normal
from .._step import checked_ops
from .._step.decoder import Decoder
from .._step.families import family_of
from . import caches, compat
from .twin import eager_twin

_KEPT_DECODERS = 2  # each holds a whole KV cache


class Graph(NamedTuple):
    decoder: Decoder
    cache: Any  # whose tensors the decoder is bound to
    exact: bool  # a whole step equals the model's


class Graphs:
    def __init__(self, model: Any) -> None:
        self.twin = eager_twin(model)
        self._kept: dict[object, Graph] = {}
        self._released: torch.cuda.Event | None = None

    @contextlib.contextmanager
    def using(self, rows: int, length: int) -> Iterator[Graph]:
        """Orders this use after the one before it, which may have been on another stream."""
        with on_card(self.twin.device):
            if self._released:
                self._released.wait()
            try:
                yield self._graph(rows, length)
            finally:
                if self.twin.device.type == "cuda":
                    self._released = torch.cuda.current_stream().record_event()

    def _graph(self, rows: int, length: int) -> Graph:
        from transformers import StaticCache

        # Where all layers slide, many lengths give one cache.
        key = (rows, caches.static_length(StaticCache(self.twin.config, length)))
        if key not in self._kept:
            while len(self._kept) >= _KEPT_DECODERS:
                del self._kept[next(iter(self._kept))]
            decoder, _, exact = self._kept[key] = set_up(self.twin, rows, length)
            if not exact:
                warnings.warn(
                    "a fused step differs from the model's, so its own steps run; see verify()",
                    stacklevel=2,
                )
            elif decoder.ops.surprises:
                warnings.warn(
                    "these ops run eagerly: " + "; ".join(decoder.ops.surprises), stacklevel=2
                )
        self._kept[key] = self._kept.pop(key)
        return self._kept[key]


def on_card(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def set_up(twin: Any, rows: int, length: int) -> Graph:
    """Check each op, capture the graph, and compare a whole step with the model's."""
    # Tensors made in inference mode could not be updated by a later call outside it.
    with torch.inference_mode(False), torch.no_grad(), _keeping_state(twin.model.rotary_emb):
        cache, normal = (
            caches.make_static(twin, rows, length),
            seeded_normal(twin.dtype, twin.device),
        )
        family = family_of(twin)
        decoder = Decoder(twin, family, cache)
        for layer in cache.layers:
            normal(layer.keys.shape, out=layer.keys)
            normal(layer.values.shape, out=layer.values)
        seen = min(layer.max_cache_len for layer in cache.layers) - 1
        compat.set_static_length(cache, seen)
        tokens = torch.arange(rows, device=twin.device)[:, None] % twin.config.vocab_size
        positions = torch.ones_like(tokens)
        with compat.decoding(twin):
            decoder.start(seen, None, positions)
            decoder.step(tokens)
            if not (family.has_experts and compat.experts_wait_for_host(twin)):
                decoder.capture()
            decoder.start(seen, None, positions)
            ours = decoder.step(tokens)  # the model then writes the same slot
            theirs = twin(tokens, position_ids=positions, **{compat.cache_keyword(): cache}).logits
    return Graph(
        decoder, cache, not checked_ops.checks_orders(twin.device) or torch.equal(ours, theirs)
    )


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
