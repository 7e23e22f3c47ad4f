"""transformers' sliding layers count on the host, and branch on it. In a graph they must not."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from .._compat.modules import replaced
from .._compat.request import Unsupported
from .._model.batch import Pair

Tensor = torch.Tensor


@contextlib.contextmanager
def counting_on_device(cache: Any, tokens: Tensor, most_tokens: float) -> Iterator[None]:
    """For one step after so many `tokens`. A model that branches on the count must then sync."""
    layers = [layer for layer in cache.layers if getattr(layer, "is_sliding", False)]
    counts = dict.fromkeys(layers, tokens)
    after = functools.cache(lambda: tokens + 1)

    @functools.cache
    def places(length: int) -> tuple[Tensor, Tensor]:
        order = (torch.arange(length, device=tokens.device) + (tokens >= length)) % length
        return order, tokens.clamp(max=length - 1).view(1)

    def update(layer: Any, *new: Any, **_: Any) -> Pair:
        order, slot = places(layer.max_cache_len)
        for buffer, states in zip((layer.keys, layer.values), new, strict=False):
            if most_tokens > layer.max_cache_len:
                buffer.copy_(buffer.index_select(2, order))
            buffer.index_copy_(2, slot, states)
        counts[layer] = after()
        return layer.keys, layer.values

    def mask_sizes(layer: Any, _: int) -> tuple[int, int]:
        if most_tokens > layer.max_cache_len:
            raise Unsupported("the model's step makes its window's mask from a count on the host")
        return layer.max_cache_len, 0

    def for_each(function: Any) -> dict[Any, Any]:
        return {layer: functools.partial(function, layer) for layer in layers}

    with (
        replaced("update", for_each(update)),
        replaced("get_seq_length", for_each(counts.get)),
        replaced("get_mask_sizes", for_each(mask_sizes)),
    ):
        yield
