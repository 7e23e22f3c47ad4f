"""Rotary tables, which always come from the model's own module."""

from collections.abc import Sequence
from typing import Any

import torch

from .batch import Pair
from .families import Family, decoder_of

Tensor = torch.Tensor


def tables_branch(module: Any) -> bool:
    """Whether this is a rotary module that branches on the host, and so cannot run in a graph."""
    kind = vars(module).get("rope_type")
    return kind is not None and any(word in str(kind) for word in ("dynamic", "longrope"))


def rotary_tables(model: Any, family: Family, positions: Tensor) -> list[Tensor]:
    """The cosines and the sines `[B, T, R]` of each kind of layer."""
    like, tables = positions.new_empty(0, dtype=model.dtype), []
    if hasattr(module := decoder_of(model).rotary_emb, "mrope_section"):
        positions = positions.expand(3, -1, -1)  # a text has the same in time, height and width
    for kind in dict.fromkeys(_kinds(model)):
        tables += module(like, positions, *([kind] if kind else []))
    return [torch.cat((x, x), -1) if family.half_width_tables else x.contiguous() for x in tables]


def by_layer(model: Any, tables: Sequence[Tensor]) -> list[Pair]:
    pairs = zip(tables[::2], tables[1::2], strict=True)
    by_kind = dict(zip(dict.fromkeys(_kinds(model)), pairs, strict=True))
    return [by_kind[kind] for kind in _kinds(model)]


def _kinds(model: Any) -> list[str | None]:
    decoder = decoder_of(model)
    by_kind, config = isinstance(decoder.rotary_emb.rope_type, dict), decoder.config
    return config.layer_types if by_kind else [None] * config.num_hidden_layers
