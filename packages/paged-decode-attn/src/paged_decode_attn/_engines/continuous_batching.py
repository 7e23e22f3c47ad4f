"""Attention over the cache of transformers' continuous batching, a pool with pages of one token."""

import functools
from typing import Any, NamedTuple

import torch

from .._paged.append import append_kv
from .._paged.attention import paged_decode_attention
from .._paged.merge import merge_states
from .model_attention import require_understood

Tensor = torch.Tensor


class _Layer(NamedTuple):
    group: int
    kind: str
    window: int | None  # of its ring, if it has one
    pools: tuple[Tensor, Tensor] | None  # None if the cache holds latents, which the model expands


def _layer_of(cache: Any, index: int) -> _Layer:
    """All that we read of the cache's private layout."""
    if not hasattr(cache, "layer_to_allocator"):  # 5.17
        group, place = cache.layer_index_to_group_indices[index]
        pools, window = (
            (cache.key_cache[place], cache.value_cache[place]),
            cache.sliding_windows[index],
        )
        if window == 1:
            return _Layer(group, "full_attention", None, pools)
        return _Layer(group, "sliding_attention", window, pools)
    if index not in cache.layer_to_allocator:
        raise ValueError(f"layer {index} has no cache of its own; hf.enable expects one in each")
    owner = cache.layer_to_allocator[index]
    views, window = getattr(owner, "_kv_token_views", None), getattr(owner, "sliding_window", None)
    kind = getattr(owner, "layer_type", "sliding_attention" if window else "full_attention")  # 5.18
    return _Layer(owner.index, kind, window, views and views[index])


class _Step:
    """One forward pass's lengths. It also stands in for the cache, which would gather all keys."""

    def __init__(self, given: dict[str, Any], windows: dict[int, int | None]) -> None:
        self.windows = windows
        self.cache, self.given, self.bounds = given["cache"], given, given["cu_seq_lens_q"]
        self.new_lengths = self.bounds.diff()
        self.updated: tuple[Tensor, Tensor] | None = None
        self._lengths: dict[str, tuple[Tensor, Tensor]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def update(
        self, key: Tensor, value: Tensor, layer_idx: int, kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """From 5.24 on, a layer calls this before its attention."""
        if _layer_of(self.cache, layer_idx).pools is None:
            return self.cache.update(key, value, layer_idx, kwargs)
        self.updated = key, value
        return key, value

    @functools.cached_property
    def in_order(self) -> Tensor:
        return torch.arange(self.given["input_ids"].shape[1], device=self.bounds.device)

    def keys_of(self, layer: _Layer) -> tuple[Tensor, Tensor]:
        """The rows' bounds among the keys read, and their lengths; in a ring, without the new keys."""
        if layer.kind not in self._lengths:
            bounds = self.given["cu_seq_lens_k"]
            bounds = bounds[layer.kind] if isinstance(bounds, dict) else bounds
            in_ring = layer.window and layer.pools
            lengths = bounds.diff() - self.new_lengths if in_ring else bounds.diff()
            self._lengths[layer.kind] = bounds, lengths
        return self._lengths[layer.kind]


class SteppedModel:
    """What a manager calls in place of the model."""

    def __init__(self, model: Any, implementation: str, windows: dict[int, int | None]) -> None:
        vars(self).update(_model=model, _implementation=implementation, _windows=windows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._model, name, value)

    def __call__(self, **given: Any) -> Any:
        if self._model.config._attn_implementation != self._implementation:
            return self._model(**given)
        if "cu_seq_lens_q" not in given:
            return self._model(**given, probes_shapes=True)
        step = _Step(given, self._windows)
        return self._model(**{**given, "cache": step}, paged_step=step)


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_step: _Step | None = None,
    probes_shapes: bool = False,
    **given: Any,
) -> tuple[Tensor, None]:
    """The inputs are `[1, heads, tokens, D]`."""
    if probes_shapes:  # the manager learns the cache's sizes, and drops the result
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
    if (step := paged_step) is None:
        raise ValueError("the model was called directly while its continuous batching manager runs")
    require_understood(attention_mask, given)
    updated, step.updated = step.updated, None
    if updated and not (updated[0] is key and updated[1] is value):
        raise ValueError("the model changes its keys or values between the cache and its attention")
    layer, sinks = _layer_of(step.cache, module.layer_idx), given.get("s_aux")
    window = step.windows[module.layer_idx]
    if layer.window and not (window and window <= layer.window):
        raise ValueError(
            f"layer {module.layer_idx} sees {window or 'all'} keys, but its cache keeps "
            f"{layer.window}; the config's sliding_window or layer_types does not fit the model"
        )
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    bounds, lengths = step.keys_of(layer)
    attend = functools.partial(
        paged_decode_attention, query, cu_seqlens_q=step.bounds, scale=given.get("scaling"),
        softcap=given.get("softcap"), window=window,
    )  # fmt: skip
    if layer.pools is None:
        table = torch.arange(len(key), device=key.device)
        return attend(*_as_pools(key, value), table, lengths, page_indptr=bounds, sinks=sinks)[
            None
        ], None

    table, slots = step.given["read_index"][layer.group], step.given["write_index"][layer.group]
    size = min(map(len, layer.pools))
    pools = layer.pools[0][:size, None], layer.pools[1][:size, None]
    if len(table) and not layer.window:
        _write(key, value, pools, slots)
        return attend(*pools, table, lengths, page_indptr=bounds, sinks=sinks)[None], None

    # The new tokens as a pool of their own: either nothing is cached, or they are about to
    # overwrite keys of a ring that the first of them still see.
    result, lse = attend(
        *_as_pools(key, value), step.in_order, step.new_lengths, page_indptr=step.bounds,
        sinks=sinks, return_lse=True,
    )  # fmt: skip
    if len(table):
        past, past_lse = attend(
            *pools, table, lengths, page_indptr=bounds, new_tokens_cached=False, return_lse=True
        )
        result, _ = merge_states((result, past), (lse, past_lse))
    _write(key, value, pools, slots)
    return result[None], None


def _write(key: Tensor, value: Tensor, pools: tuple[Tensor, Tensor], slots: Tensor) -> None:
    keys, values = pools
    if keys.untyped_storage().data_ptr() != values.untyped_storage().data_ptr():
        append_kv(key, value, keys, values, slots)
    else:  # after 5.17 they are shifted views of one tensor, and `append_kv` refuses an overlap
        keys[:, 0].index_copy_(0, slots, key)
        values[:, 0].index_copy_(0, slots, value)


def _as_pools(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A pool's strides are compiled in, so they must not follow the number of tokens."""
    keys, values = (x.clone(memory_format=torch.contiguous_format)[:, None] for x in (key, value))
    return keys, values
