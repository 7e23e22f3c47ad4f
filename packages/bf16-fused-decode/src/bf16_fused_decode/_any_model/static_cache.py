"""Moving a text's state between a caller's cache and the static one that a graph is bound to."""

from typing import Any

import torch

from .._compat import compat
from .._compat.caches import empty_static, has_keys, static_length
from .._compat.request import Unsupported
from .._runtime.internals import pytree, zero_all
from .rehearsal import tensors_in

Tensor = torch.Tensor


def holds_only(cache: Any, tokens: int) -> bool:
    """Some models keep an image's keys, or tokens of their own, in the same cache."""
    used = [layer for layer in filter(has_keys, cache.layers) if layer.is_initialized]
    return all(int(layer.get_seq_length()) == tokens for layer in used)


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
            raise Unsupported("the cache has another shape or dtype than this model's")
        # A dynamic window lacks the oldest key, which the next token no longer sees.
        end = min(tokens, layer.max_cache_len)
        kept = min(source.keys.shape[2], end)
        layer.keys[:, :, end - kept : end] = source.keys[:, :, :kept]
        layer.values[:, :, end - kept : end] = source.values[:, :, :kept]
    compat.set_static_length(ours, tokens)


def overwrite(ours: Any, fresh: Any) -> bool:
    """Give `ours` all that another static cache holds, in its own tensors, if the two are alike."""
    states = ([vars(layer) for layer in cache.layers] for cache in (ours, fresh))
    (targets, structure), (sources, other) = map(pytree.tree_flatten, states)
    if structure != other or list(map(_kind, targets)) != list(map(_kind, sources)):
        return False
    for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
        target.copy_(source)
    pairs = zip(targets, sources, strict=True)
    merged = [old if isinstance(old, Tensor) or old == new else new for old, new in pairs]
    for layer, state in zip(ours.layers, pytree.tree_unflatten(merged, structure), strict=True):
        vars(layer).update(state)
    return True


def _kind(value: Any) -> object:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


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
