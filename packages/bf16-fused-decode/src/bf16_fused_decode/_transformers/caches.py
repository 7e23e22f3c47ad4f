"""Moving keys and values between a caller's cache and the static one that a graph is bound to."""

from typing import Any

from .._runtime.internals import zero_all
from . import compat


def make_static(model: Any, rows: int, length: int) -> Any:
    """With its tensors allocated."""
    from transformers import StaticCache

    cache = StaticCache(model.config, length)
    for layer, (keys, values) in zip(cache.layers, _empty_states(model, rows), strict=True):
        layer.lazy_initialization(keys, values)
    return cache


def static_length(cache: Any) -> int | None:
    from transformers import StaticCache

    if type(cache) is not StaticCache:
        return None
    return max(layer.max_cache_len for layer in cache.layers)


def cache_obstacle(model: Any, cache: Any, rows: int) -> str | None:
    from transformers import DynamicCache, StaticCache

    if type(cache) not in (StaticCache, DynamicCache) or cache.offloading:
        kind = type(cache).__name__
        return f"the cache is a {kind}, not a static or dynamic one on the model's device"
    usual = StaticCache(model.config, static_length(cache) or 1).layers
    # A dynamic cache that was made without a config gets full layers, as they are asked for.
    sliding = [layer.is_sliding for layer in cache.layers] or [False] * len(usual)
    same_lengths = type(cache) is DynamicCache or all(
        ours.max_cache_len == theirs.max_cache_len
        for ours, theirs in zip(usual, cache.layers, strict=False)
    )
    if sliding != [layer.is_sliding for layer in usual] or not same_lengths:
        return "the cache's layers are not the model's; make it with the model's config"
    for layer, (keys, _) in zip(cache.layers, _empty_states(model, rows), strict=False):
        if getattr(layer, "record_past", False):
            return "the cache records its past"
        if layer.is_initialized and layer.keys.numel() and _layout(layer.keys) != _layout(keys):
            return f"the cache has another shape, dtype or device than {rows} rows of this model"
    return None


def load(ours: Any, theirs: Any, tokens: int) -> None:
    """Make `ours` hold the `tokens` of `theirs`, and zeros after them."""
    zero_all([tensor for layer in ours.layers for tensor in (layer.keys, layer.values)])
    compat.set_static_length(ours, tokens)
    for layer, source in zip(ours.layers, theirs.layers if tokens else (), strict=False):
        # A dynamic window lacks the oldest key, which the next token no longer sees.
        end = min(tokens, layer.max_cache_len)
        kept = min(source.keys.shape[2], end)
        layer.keys[:, :, end - kept : end] = source.keys[:, :, :kept]
        layer.values[:, :, end - kept : end] = source.values[:, :, :kept]


def store(ours: Any, theirs: Any, tokens: int) -> None:
    """Leave `theirs` as transformers' own steps would have, with tensors of its own."""
    if static_length(theirs) is None:
        for index, layer in enumerate(ours.layers):
            live = layer.keys[:, :, :tokens], layer.values[:, :, :tokens]
            compat.set_dynamic_layer(theirs, index, *live, tokens)
        return
    for layer, target in zip(ours.layers, theirs.layers, strict=True):
        if not target.is_initialized:
            target.lazy_initialization(layer.keys, layer.values)
        target.keys.copy_(layer.keys)
        target.values.copy_(layer.values)
    compat.set_static_length(theirs, tokens)


def _empty_states(model: Any, rows: int) -> list[tuple[Any, Any]]:
    states = []
    for layer in model.model.layers[: model.config.num_hidden_layers]:
        attention = layer.self_attn
        heads = attention.config.num_attention_heads // attention.num_key_value_groups
        dims = attention.head_dim, getattr(attention, "v_head_dim", attention.head_dim)
        keys, values = (attention.o_proj.weight.new_empty(rows, heads, 0, dim) for dim in dims)
        states.append((keys, values))
    return states


def _layout(keys: Any) -> tuple[object, ...]:
    return keys.shape[:2], keys.shape[3], keys.dtype, keys.device
