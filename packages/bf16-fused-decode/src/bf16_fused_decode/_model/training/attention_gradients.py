"""Attention in PyTorch's own ops and in linear memory, whose gradients the invariant mode takes."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ..._runtime.internals import varlen_flash_attention
from ..attending import AttentionOptions, affordable_queries
from .runs import Runs, picked

Tensor = torch.Tensor
_LEAST_QUERIES = 128  # of a block
_WIDEST_FLASH_HEAD = 256
# cuDNN makes a slow plan for each new shape, and reuses it for a gradient with other strides.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def plain_attention(
    options: AttentionOptions, window: int | None, runs: Runs, query: Tensor, key: Tensor,
    value: Tensor, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """All are `[tokens, heads, D]`, text after text."""
    window, width = min(window or runs.most_whole, runs.most_whole), value.shape[2]
    fusable = not options.softcap and sinks is None and width <= key.shape[2] <= _WIDEST_FLASH_HEAD
    if fusable and width < key.shape[2]:  # flash attention has one head size
        widened = pad(value, (0, key.shape[2] - width))
        return plain_attention(options, window, runs, query, key, widened, None)[..., :width]

    if fusable and query.is_cuda and varlen_flash_attention and len(query):
        return varlen_flash_attention(
            query, key, value, runs.bounds, runs.key_bounds, runs.most_new, runs.most_whole, 0.0,
            True, False, scale=options.scale, window_size_left=window - 1, window_size_right=0,
        )[0]  # fmt: skip

    def of_rows(*tensors: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in tensors)
        if fusable and window >= key.shape[2] == query.shape[2]:
            with sdpa_kernel(_WITHOUT_CUDNN):
                mixed = scaled_dot_product_attention(
                    query, key, value, is_causal=True, scale=options.scale, enable_gqa=True
                )
        else:
            mixed = _in_blocks(options, min(window, key.shape[2]), query, key, value, sinks)
        return mixed.transpose(1, 2).flatten(0, 1)

    if runs.is_even:
        query = query.unflatten(0, (len(runs.rows), runs.most_new))
        return of_rows(
            query, *[x.unflatten(0, (len(query), runs.most_whole)) for x in (key, value)]
        )
    groups, sources = runs.groups
    results = [
        of_rows(picked(query, tokens), picked(key, keys), picked(value, keys))
        for _, tokens, keys in groups
    ]
    return torch.cat(results).index_select(0, sources)


def _in_blocks(
    options: AttentionOptions, window: int, query: Tensor, key: Tensor, value: Tensor,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    # A block sees its window and its own keys, either of which may be the larger.
    size = min(affordable_queries(query, window), math.isqrt(affordable_queries(query, 1)))
    size, past, blocks = max(size, _LEAST_QUERIES), key.shape[2] - query.shape[2], []
    for number, queries in enumerate(query.split(size, 2)):
        first = past + number * size
        seen = slice(max(first + 1 - window, 0), first + queries.shape[2])
        given = options, window, queries, key[:, :, seen], value[:, :, seen], sinks
        blocks.append(checkpoint(attend_block, *given, use_reentrant=False))
    return torch.cat(blocks, 2)


def attend_block(
    options: AttentionOptions, window: int, query: Tensor, key: Tensor, value: Tensor,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """`[B, Hq, T, Dv]`, for queries that are the last T of each row's keys."""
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
