"""What a forward pass works on: some new tokens of some rows, and their cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._ops.delta_net import Moves, States
from .._ops.pages import Pages, Rows
from .families import blocks_of

Tensor = torch.Tensor
Pair = tuple[Tensor, Tensor]


class Layer(NamedTuple):
    """One layer's part of a batch. Layers with the same window share their `rows`."""

    pages: Pages
    rows: Rows
    window: int | None


class StateLayer(NamedTuple):
    """The same for a layer that keeps a state of each row. All such layers share their `moves`."""

    states: States
    moves: Moves


Batch = Sequence[Layer | StateLayer]


class Padded(NamedTuple):
    """The eager pass whose bits the exact mode gives."""

    rows: int
    tokens: int  # new in each row, padding included
    past: int | None  # a prompt's slots in the cache; None in a step
    cache_length: int
    logits_kept: int = 0  # of each row; 0 for all


class PaddingNeeded(Exception):
    """An op of the prompt has eager's bits only at eager's shape."""


class HeadSizes(NamedTuple):
    """What a layer stores of each token."""

    heads: int
    key_dim: int
    value_dim: int


class StateSizes(NamedTuple):
    """The shapes of what a layer stores of each row; see `States`."""

    recent: tuple[int, ...]
    memory: tuple[int, ...]


def stored_by_layer(model: Any) -> list[HeadSizes | StateSizes | int]:
    """An integer is the earlier layer whose keys and values this one reads."""
    stored, latest = list[HeadSizes | StateSizes | int](), dict[object, int]()
    for index, block in enumerate(blocks_of(model)):
        if net := getattr(block, "linear_attn", None):
            stored.append(state_of(net))
        elif shares_keys(layer := block.self_attn):
            stored.append(latest[layer.layer_type])
        else:
            latest[getattr(layer, "layer_type", None)] = index
            count = layer.config.num_attention_heads // layer.num_key_value_groups
            stored.append(
                HeadSizes(count, layer.head_dim, getattr(layer, "v_head_dim", layer.head_dim))
            )
    return stored


def state_of(net: Any) -> StateSizes:
    return StateSizes(
        (net.conv_dim, net.conv_kernel_size), (net.num_v_heads, net.head_k_dim, net.head_v_dim)
    )


def shares_keys(attention: Any) -> bool:
    return getattr(attention, "is_kv_shared_layer", False)
