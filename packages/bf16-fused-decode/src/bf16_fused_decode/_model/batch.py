"""What a forward pass works on: some new tokens of some rows, and their cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._ops.pages import Pages, Rows

Tensor = torch.Tensor
Pair = tuple[Tensor, Tensor]


class Layer(NamedTuple):
    """One layer's part of a batch. Layers with the same window share their `rows`."""

    pages: Pages
    rows: Rows
    window: int | None


Batch = Sequence[Layer]


class Padded(NamedTuple):
    """The eager pass whose bits the exact mode gives."""

    rows: int
    tokens: int  # new in each row, padding included
    past: int | None  # a prompt's slots in the cache; None in a step
    cache_length: int


class PaddingNeeded(Exception):
    """An op of the prompt has eager's bits only at eager's shape."""


def head_shapes(model: Any) -> list[tuple[int, int, int]]:
    """Each layer's KV heads, and the channels of a key and of a value."""
    layers = [layer.self_attn for layer in model.model.layers[: model.config.num_hidden_layers]]
    return [
        (
            layer.config.num_attention_heads // layer.num_key_value_groups,
            layer.head_dim,
            getattr(layer, "v_head_dim", layer.head_dim),
        )
        for layer in layers
    ]
