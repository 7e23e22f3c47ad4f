"""Moving a text's state between a caller's cache and the static one that a graph is bound to."""

from typing import Any

import torch

from .._runtime.integers import ceil_div, power_of_two_below
from .._runtime.internals import zero_all
from . import compat
from .rehearsal import tensors_in
from .request import Unserved

Tensor = torch.Tensor


def rounded_length(needed: int) -> int:
    """Few distinct lengths, so that graphs are reused, at an eighth more keys at most."""
    step = max(256, power_of_two_below(needed) // 8)
    return max(ceil_div(needed, step), 1) * step


def empty_static(model: Any, length: int) -> Any:
    from transformers import StaticCache

    return StaticCache(model.config, length)


def has_keys(layer: Any) -> bool:
    """Other layers keep a state of a fixed size, or nothing. Some keep both."""
    return hasattr(layer, "keys") and hasattr(layer, "get_seq_length")


def static_length(cache: Any) -> int | None:
    from transformers import StaticCache

    if type(cache) is not StaticCache:
        return None
    return max((layer.max_cache_len for layer in filter(has_keys, cache.layers)), default=None)


def tokens_in(cache: Any) -> int:
    if cache.layers and not any(map(has_keys, cache.layers)):
        if any(any(getattr(layer, "has_previous_state", {}).values()) for layer in cache.layers):
            raise Unserved("the cache does not tell how many tokens its state holds")
        return 0
    return int(cache.get_seq_length())


def holds_only(cache: Any, tokens: int) -> bool:
    """Some models keep an image's keys, or tokens of their own, in the same cache."""
    used = [layer for layer in filter(has_keys, cache.layers) if layer.is_initialized]
    return all(int(layer.get_seq_length()) == tokens for layer in used)


def kind_obstacle(cache: Any) -> str | None:
    from transformers import DynamicCache, StaticCache

    if type(cache) not in (StaticCache, DynamicCache):
        return f"the cache is a {type(cache).__name__}, not a static or dynamic one"
    return "the cache is offloaded" if cache.offloading else None


def cache_obstacle(model: Any, cache: Any, rows: int, usual: Any) -> str | None:
    """`usual` is the model's static cache, as long as `cache` if that is static."""
    from transformers import StaticCache

    def traits(layer: Any) -> tuple[object, ...]:
        length = getattr(layer, "max_cache_len", None) if type(cache) is StaticCache else None
        return has_keys(layer), getattr(layer, "is_sliding", False), length

    # A dynamic cache that was made without a config gets full layers, as they are asked for.
    given = [traits(layer) for layer in cache.layers] or [(True, False, None)] * len(usual.layers)
    if given != [traits(layer) for layer in usual.layers]:
        return "the cache's layers are not the model's; make it with the model's config"
    for layer in cache.layers:
        if getattr(layer, "record_past", False):
            return "the cache records its past"
        keys = getattr(layer, "keys", None)
        if keys is not None and keys.numel() and (len(keys), keys.device) != (rows, model.device):
            return f"the cache does not have {rows} rows on {model.device}"
    return None


def load(ours: Any, theirs: Any, tokens: int) -> None:
    """Make `ours` hold the `tokens` of `theirs`, and zeros after them."""
    zero_all(compat.forget_states(ours))
    for layer, source in zip(ours.layers, theirs.layers if tokens else (), strict=False):
        compat.copy_other_states(source, layer, tokens)
        if not (has_keys(layer) and source.is_initialized):
            continue
        if not layer.is_initialized:
            layer.lazy_initialization(source.keys, source.values)
        if _layout(layer.keys) != _layout(source.keys):
            raise Unserved("the cache has another shape or dtype than this model's")
        # A dynamic window lacks the oldest key, which the next token no longer sees.
        end = min(tokens, layer.max_cache_len)
        kept = min(source.keys.shape[2], end)
        layer.keys[:, :, end - kept : end] = source.keys[:, :, :kept]
        layer.values[:, :, end - kept : end] = source.values[:, :, :kept]
    compat.set_static_length(ours, tokens)


def store(ours: Any, theirs: Any, tokens: int) -> None:
    """Leave `theirs` as transformers' own steps would have, with tensors of its own."""
    static = static_length(theirs) is not None
    for index, layer in enumerate(ours.layers):
        if has_keys(layer) and layer.is_initialized:
            keys, values = layer.keys[:, :, :tokens], layer.values[:, :, :tokens]
            if not static:
                compat.set_dynamic_layer(theirs, index, keys, values, tokens)
            else:
                target = theirs.layers[index]
                if not target.is_initialized:
                    target.lazy_initialization(keys, values)
                target.keys[:, :, :tokens], target.values[:, :, :tokens] = keys, values
        if index < len(theirs.layers):
            compat.copy_other_states(layer, theirs.layers[index], tokens)
    if static:
        compat.set_static_length(theirs, tokens)


def lost_state(model: Any, static: Any, length: int, tokens: int) -> str | None:
    """The name of a layer's state that does not survive the way through a caller's dynamic cache."""
    from transformers import DynamicCache

    dynamic, copy = DynamicCache(config=model.config), empty_static(model, length)
    store(static, dynamic, tokens)
    load(copy, dynamic, tokens)
    for layer, copied in zip(static.layers, copy.layers, strict=True):
        for name, value in vars(layer).items():
            before, after = tensors_in(value), tensors_in(vars(copied).get(name))
            same = len(before) == len(after) and all(map(torch.equal, before, after))
            if not same and name not in ("keys", "values"):  # a window loses its oldest
                return name
    return None


def _layout(keys: Tensor) -> tuple[object, ...]:
    return keys.shape[:2], keys.shape[3], keys.dtype
