"""What differs between versions of transformers, and the few private parts that the loop reads."""

import contextlib
import functools
import inspect
from typing import Any

import torch

OLDEST, NEWEST_TESTED = (5, 17), (5, 27)
# What `generate` notes on the model for its next call.
_REMEMBERED = "_previous_max_cache_length"


def version() -> tuple[int, ...]:
    import transformers

    return tuple(int(part) for part in transformers.__version__.split(".")[:2])


@functools.cache
def cache_keyword() -> str:
    from transformers import GenerationMixin

    parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def given_cache(keywords: dict[str, Any]) -> Any:
    """The caller's, under either name."""
    cache = keywords.get("cache")
    return keywords.get("past_key_values") if cache is None else cache


def pad_token(settings: Any) -> torch.Tensor | None:
    return settings._pad_token_tensor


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


def use_eager_attention(config: Any) -> None:
    config._attn_implementation = "eager"


def copy_remembered(source: Any, target: Any) -> None:
    if _REMEMBERED in vars(source):
        vars(target)[_REMEMBERED] = vars(source)[_REMEMBERED]
    else:
        vars(target).pop(_REMEMBERED, None)


def changes_no_step(name: str) -> bool:
    """Of an attribute of the model or of its config."""
    return name == _REMEMBERED or name.startswith("_attn_implementation")


def set_static_length(cache: Any, tokens: int) -> None:
    for layer in cache.layers:
        layer.cumulative_length.fill_(min(tokens, layer.max_cache_len))
        if layer.is_sliding:
            layer.cumulative_length_int = tokens


def set_dynamic_layer(
    cache: Any, index: int, keys: torch.Tensor, values: torch.Tensor, tokens: int
) -> None:
    """`keys` and `values` are the latest of `tokens`, and at least as many as the layer keeps."""
    cache.update(keys[:, :, :0], values[:, :, :0], index)  # makes the layer, if it is lazy
    layer, first = cache.layers[index], 0
    if layer.is_sliding:
        layer.cumulative_length, first = tokens, 1 - layer.sliding_window
    layer.keys, layer.values = keys[:, :, first:].clone(), values[:, :, first:].clone()
