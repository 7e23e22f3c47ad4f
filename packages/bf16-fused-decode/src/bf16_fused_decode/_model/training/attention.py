"""Attention in which each text lies from slot 0 on, so that a key's place in every sum is fixed."""

import functools
import math
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ..._ops.gradients import with_gradient_of
from ..attending import AttentionOptions, affordable_queries, invariant_attention
from .texts import Texts, dropped_slots

Tensor = torch.Tensor
NAME = "bf16_fused_decode_invariant"
TEXTS, WINDOWS = "invariant_texts", "invariant_windows"  # keywords that reach each layer
_LEAST_QUERIES = 128  # of a block in the backward pass


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    """A function of transformers' attention interface."""
    texts: Texts = keywords[TEXTS]
    sinks, softcap = getattr(module, "sinks", None), keywords.get("softcap")
    sinks = None if sinks is None else sinks.to(query.dtype)
    options = AttentionOptions(_no_eager, float(keywords["scaling"]), softcap, sinks, False, object)
    attend = functools.partial(_attend, options, keywords[WINDOWS][module.layer_idx])
    if texts.groups is None or texts.sources is None:
        return attend(query, key[:, :, : texts.slots], value[:, :, : texts.slots]), None
    (rows, heads, tokens, _), dropped = query.shape, dropped_slots(texts, key.shape[2])
    results = [query.new_zeros(1, heads, value.shape[3])]
    for owners, slots, cached in texts.groups:
        kept = (slots - dropped).clamp(min=0)  # a dropped key lies outside every window
        queries = _picked(query, owners, slots[:, cached:] - (texts.slots - tokens))
        result = attend(queries, _picked(key, owners, kept), _picked(value, owners, kept))
        results.append(result.flatten(0, 1))
    return torch.cat(results).index_select(0, texts.sources).unflatten(0, (rows, tokens)), None


def _no_eager(*_: Tensor) -> Tensor:
    raise ValueError("the invariant mode has no eager attention")


def _picked(heads: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
    places = (rows * heads.shape[2] + slots).flatten()
    by_token = heads.transpose(1, 2).flatten(0, 1).index_select(0, places)
    return by_token.unflatten(0, slots.shape).transpose(1, 2)


def _attend(
    options: AttentionOptions, window: int | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """`[B, T, Hq, Dv]`, for queries that are the last T of each row's keys."""
    rows, length = len(key), key.shape[2]

    def exact(query: Tensor, key: Tensor, value: Tensor, _: Tensor | None) -> Tensor:
        """Each key is a page, so no length causes a compile."""
        keys, values = (x.transpose(1, 2).contiguous().flatten(0, 1)[:, None] for x in (key, value))
        table = torch.arange(rows * length, dtype=torch.int32, device=key.device).view(rows, length)
        lengths = table.new_full([rows], length)
        return invariant_attention(
            options, window, query.transpose(1, 2), keys, values, table, lengths
        )

    plain = functools.partial(_plain, options, min(window or length, length))
    return with_gradient_of(plain, exact, query, key, value, options.sinks)


def _plain(
    options: AttentionOptions,
    window: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    """For the gradients, in linear memory: PyTorch's fused kernels where they serve, else blocks."""
    past = key.shape[2] - query.shape[2]
    if not (past or options.softcap or window < key.shape[2]) and sinks is None:
        widened = pad(value, (0, max(key.shape[3] - value.shape[3], 0)))  # as flash attention needs
        out = scaled_dot_product_attention(
            query, key, widened, is_causal=True, scale=options.scale, enable_gqa=True
        )
        return out[..., : value.shape[3]].transpose(1, 2)
    # A block sees its window and its own keys, either of which may be the larger.
    size = min(affordable_queries(query, window), math.isqrt(affordable_queries(query, 1)))
    size, blocks = max(size, _LEAST_QUERIES), []
    for number, queries in enumerate(query.split(size, 2)):
        first = past + number * size
        seen = slice(max(first + 1 - window, 0), first + queries.shape[2])
        given = options, window, queries, key[:, :, seen], value[:, :, seen], sinks
        blocks.append(checkpoint(_block, *given, use_reentrant=False))
    return torch.cat(blocks, 2).transpose(1, 2)


def _block(
    options: AttentionOptions,
    window: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = (grouped @ key[:, :, None].mT).float() * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    places = torch.arange(key.shape[2], device=key.device)
    ages = places[-query.shape[2] :, None] - places
    scores = scores.masked_fill((ages < 0) | (ages >= window), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(*grouped.shape[1:3], 1, 1))
    return ((scores - total).exp().to(value.dtype) @ value[:, :, None]).flatten(1, 2)
