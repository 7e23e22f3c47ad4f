"""What differs between versions of transformers, and the few private parts that the loop reads."""

import contextlib
import copy
import functools
import inspect
import re
from typing import Any

import torch

OLDEST, NEWEST_TESTED = (5, 17), (5, 27)
# What `generate` notes on the model for its next call.
_REMEMBERED = "_previous_max_cache_length"
_FOR_CHECKPOINTING = ("_gradient_checkpointing", "_require_grads_hook")  # trainers renew them often
WINDOW_COUNT = "cumulative_length_int"  # of a static sliding layer


def version() -> tuple[int, ...]:
    import transformers
    from packaging.version import Version  # which transformers needs too

    return Version(transformers.__version__).release[:2]


@functools.cache
def cache_keyword() -> str:
    from transformers import GenerationMixin

    parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def cache_name(model: Any) -> str:
    older_mamba = cache_keyword() != "cache" and "mamba" in type(model).__name__.lower()
    return "cache_params" if older_mamba else cache_keyword()


def given_cache(keywords: dict[str, Any]) -> Any | None:
    caches = map(keywords.get, ("cache", "past_key_values", "cache_params"))
    return next((cache for cache in caches if cache is not None), None)


def prefill(model: Any, input_ids: torch.Tensor, settings: Any, inputs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, settings, inputs)


def next_inputs(model: Any, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return model._update_model_kwargs_for_generation(outputs, inputs, is_encoder_decoder=False)


def pad_token(settings: Any) -> torch.Tensor | None:
    return settings._pad_token_tensor


def batch_processors(model: Any, settings: Any) -> Any:
    """Continuous batching takes them from its generation config alone, without any defaults."""
    settings = copy.deepcopy(settings)
    model._prepare_special_tokens(settings, True, model.device)  # noqa: SLF001
    return model._get_logits_processor(settings, 1, device=model.device)  # noqa: SLF001


def without_processors(settings: Any) -> dict[str, Any]:
    """Keywords that undo this generation config, and transformers' default top-k."""
    own = {"_from_model_config", "transformers_version", "do_sample", "max_new_tokens"}
    names = (x for x in settings.to_diff_dict() if x not in own and not x.endswith("_token_id"))
    return {**dict.fromkeys(names), "top_k": None, "use_cache": True, "num_return_sequences": 1}


def mask_length(settings: Any, mask: torch.Tensor | None) -> int:
    """Newer versions drop a mask that hides nothing, and note its length."""
    return getattr(settings, "_mask_length", -1) if mask is None else mask.shape[1]


def decoding(model: Any) -> contextlib.AbstractContextManager[None]:
    """Older versions switch the experts' implementation for the steps after the prefill."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def experts_wait_for_host(model: Any) -> bool:
    """While `decoding`. torch's grouped product is one kernel only in bf16 on Hopper."""
    (implementation,) = set(model.get_experts_implementation().values())
    if implementation in ("auto", "grouped_mm") and model.device.type == "cuda":
        on_hopper = torch.cuda.get_device_capability(model.device) == (9, 0)
        return not (on_hopper and model.dtype == torch.bfloat16)
    return implementation != "batched_mm"


def has_attention(config: Any) -> bool:
    return hasattr(config, "_attn_implementation")


def use_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def stays_fp32(model: Any, name: str) -> bool:
    """Whether transformers loads the weight of that name in fp32 into a bf16 model."""
    parts = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(part, name) for part in parts)


def settings_of(config: Any) -> list[object]:
    return [
        (name, settings_of(value) if has_attention(value) else repr(value))
        for name, value in vars(config).items()
        if not changes_no_step(name)
    ]


def copy_remembered(source: Any, target: Any) -> None:
    if _REMEMBERED in vars(source):
        vars(target)[_REMEMBERED] = vars(source)[_REMEMBERED]
    else:
        vars(target).pop(_REMEMBERED, None)


def changes_no_step(name: str) -> bool:
    """Of an attribute of the model or of its config."""
    return name == _REMEMBERED or name.startswith(("_attn_implementation", *_FOR_CHECKPOINTING))


def set_static_length(cache: Any, tokens: int) -> None:
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:  # a layer for images may stay empty
            layer.cumulative_length.fill_(min(tokens, layer.max_cache_len))
    set_window_counts(cache, tokens)


def set_window_counts(cache: Any, tokens: int) -> None:
    for layer in cache.layers:
        if hasattr(layer, WINDOW_COUNT):
            setattr(layer, WINDOW_COUNT, tokens)


def forget_states(cache: Any) -> list[torch.Tensor]:
    """The cache is empty once the returned tensors are zeros."""
    tensors = []
    for layer in cache.layers:
        for value in vars(layer).values():
            parts = value.values() if isinstance(value, dict) else [value]
            tensors += [part for part in parts if isinstance(part, torch.Tensor)]
        if hasattr(layer, "has_previous_state"):
            layer.has_previous_state = dict.fromkeys(layer.has_previous_state, False)
    return tensors


def copy_other_states(source: Any, target: Any, tokens: int) -> None:
    """What a layer holds besides keys and values: recurrent states, or an indexer's keys."""
    if getattr(source, "indexer_keys", None) is not None:
        if getattr(target, "indexer_cumulative_length", None) is not None:
            target.indexer_cumulative_length.zero_()
        else:
            target.is_indexer_initialized = False
        target.update_indexer(source.indexer_keys[:, :tokens])
    for name, keys in getattr(source, "compressed_states", {}).items():  # their newer form
        if name not in source.compression_tails:  # or a row would be several tokens
            _set_indexer_keys(target, name, keys[:, :tokens])
    for name in ("conv_states", "recurrent_states"):
        for index, state in getattr(source, name, {}).items():
            if state is not None:
                if getattr(target, name)[index] is None:
                    target.lazy_initialization(**{name: state}, state_idx=index)
                getattr(target, name)[index].copy_(state)
                target.has_previous_state[index] = source.has_previous_state[index]
    if hasattr(source, "cumulative_length_linear"):
        target.cumulative_length_linear.copy_(source.cumulative_length_linear)


def _set_indexer_keys(layer: Any, name: str, keys: torch.Tensor) -> None:
    (rows, tokens, width), states = keys.shape, layer.compressed_states
    if not hasattr(layer, "max_cache_len"):
        states[name] = keys.clone()
        return
    if name not in states:
        states[name] = keys.new_zeros(rows, max(layer.max_cache_len, tokens), width)
    states[name][:, :tokens] = keys


def set_dynamic_layer(
    cache: Any, index: int, keys: torch.Tensor, values: torch.Tensor, tokens: int
) -> None:
    """`keys` and `values` are the latest of `tokens`, and at least as many as the layer keeps."""
    cache.update(keys[:, :, :0], values[:, :, :0], index)  # makes the layer, if it is lazy
    layer, first = cache.layers[index], 0
    if layer.is_sliding:
        layer.cumulative_length, first = tokens, 1 - layer.sliding_window
    layer.keys, layer.values = keys[:, :, first:].clone(), values[:, :, first:].clone()
