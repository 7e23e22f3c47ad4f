"""What a cache of transformers holds, and whether we can serve it."""

import functools
from typing import Any

from .._runtime.integers import ceil_div, power_of_two_below
from . import compat
from .request import Unsupported


def rounded_length(needed: int) -> int:
    """Few distinct lengths, so that graphs are reused, at an eighth more keys at most."""
    step = max(256, power_of_two_below(needed) // 8)
    return max(ceil_div(needed, step), 1) * step


def empty_static(model: Any, length: int) -> Any:
    return _static_type()(model.config, length)


@functools.cache
def _static_type() -> Any:
    from transformers import StaticCache

    class WideningCache(StaticCache):
        """Under autocast, fp32 weights give fp32 keys and 16-bit values. A dynamic cache widens those."""

        def update(self, key_states: Any, value_states: Any, *more: Any, **keywords: Any) -> Any:
            return super().update(key_states, value_states.to(key_states.dtype), *more, **keywords)

    return WideningCache if compat.version() < (5, 25) else StaticCache


def has_keys(layer: Any) -> bool:
    """Other layers keep a state of a fixed size, or nothing. Some keep both."""
    return hasattr(layer, "keys") and hasattr(layer, "get_seq_length")


def static_length(cache: Any) -> int | None:
    from transformers import StaticCache

    if type(cache) not in (StaticCache, _static_type()):
        return None
    layers = filter(has_keys, cache.layers)  # a window may keep compressed keys of the whole text
    return max((getattr(x, "max_compression_len", x.max_cache_len) for x in layers), default=None)


def tokens_in(cache: Any) -> int:
    if cache.layers and not any(map(has_keys, cache.layers)):
        if any(any(getattr(layer, "has_previous_state", {}).values()) for layer in cache.layers):
            raise Unsupported("the cache does not tell how many tokens its state holds")
        return 0
    return int(cache.get_seq_length())


def why_kind_unsupported(cache: Any) -> str | None:
    from transformers import DynamicCache, StaticCache

    if type(cache) not in (StaticCache, DynamicCache):
        return f"the cache is a {type(cache).__name__}, not a static or dynamic one"
    return "the cache is offloaded" if cache.offloading else None


def why_cache_unsupported(model: Any, cache: Any, rows: int, usual: Any) -> str | None:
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
