"""The forward pass of every fused family."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ops.cuda_graph import forked
from .batch import Batch
from .blocks import Blocks, Observer
from .families import Family, decoder_of
from .gemma4 import Gemma4Blocks
from .mode import ModeOps
from .rotary_tables import by_layer, rotary_tables

Tensor = torch.Tensor
_BLOCKS = {"usual": Blocks, "gemma4": Gemma4Blocks}


def unobserved(*_: object) -> None:
    """The observer of an ordinary pass."""


def hidden_states(
    model: Any,
    ops: ModeOps,
    tokens: Tensor,
    batch: Batch,
    positions: Tensor,
    tables: Sequence[Tensor] = (),
    observe: Observer = unobserved,
) -> Tensor:
    """The last norm's result for `tokens [B, T]` or their embeddings. Rotary `tables` replace `positions`."""
    family, wait_for_tables, embeddings = ops.family, None, tokens
    if tokens.dim() == 2:
        tokens = _without_placeholders(model, family, tokens)
        embeddings = decoder_of(model).embed_tokens(tokens)
    embeddings = embeddings.to(ops.dtype or embeddings.dtype)
    if not tables:
        with forked(tokens.device, 4) as wait_for_tables:  # a dozen tiny kernels
            tables = rotary_tables(model, family, positions)
    blocks = _BLOCKS[family.blocks](model, ops, observe, wait_for_tables)
    return blocks.run(tokens, embeddings, batch, by_layer(model, tables))


def _without_placeholders(model: Any, family: Family, tokens: Tensor) -> Tensor:
    config, text = model.config, decoder_of(model).config
    if family.placeholders == "pad":
        for name in ("image_token_id", "video_token_id", "audio_token_id"):
            if (placeholder := getattr(config, name)) is not None:
                tokens = tokens.masked_fill(tokens == placeholder, text.pad_token_id)
    elif family.placeholders and config.image_token_id >= text.vocab_size:
        tokens = tokens.masked_fill(tokens == config.image_token_id, 0)
    return tokens


def logits_of_each(model: Any, ops: ModeOps, hidden: Tensor) -> Tensor:
    """`[B * T, vocabulary]`"""
    return logits_of(model, ops, hidden if hidden.shape[1] == 1 else hidden.flatten(0, 1)[:, None])


def logits_of(model: Any, ops: ModeOps, hidden: Tensor) -> Tensor:
    """`[B, vocabulary]`, at each row's last token."""
    logits, config = ops.head(model.lm_head, hidden)[:, -1], decoder_of(model).config
    if ops.family.logits == "scaled":
        return logits / config.logits_scaling
    cap = config.final_logit_softcapping if ops.family.logits == "capped" else None
    return logits if cap is None else torch.tanh(logits / cap) * cap
