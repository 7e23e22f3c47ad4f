"""Why a model or a call of `generate` cannot take the fused step. Each function gives None if it can."""

from typing import Any

import torch

from .._runtime.internals import forward_hooks, own_parameters
from .._runtime.spec import HALF_DTYPES
from .._step.families import Family

_OWN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
_KNOWN_INPUTS = {
    *("attention_mask", "position_ids", "past_key_values", "inputs_embeds", "use_cache"),
    "logits_to_keep",
}


def model_obstacle(model: Any) -> str | None:
    if getattr(model, "hf_quantizer", None) is not None:
        return "the model is quantised"
    if model.dtype not in HALF_DTYPES:
        return f"the model's dtype is {model.dtype}, not bfloat16 or float16"
    if getattr(model.config, "use_bidirectional_attention", False):
        return "the model's attention is bidirectional"
    if forward_hooks(None):
        return "global forward hooks are registered"
    device = model.device
    for name, module in model.named_modules():
        if obstacle := _module_obstacle(module, device):
            return f"{name or 'the model'} {obstacle}"
    return None


def _module_obstacle(module: Any, device: torch.device) -> str | None:
    kind = type(module)
    if not kind.__module__.startswith(_OWN_MODULES):
        return f"is a {kind.__module__}.{kind.__name__}, such as a LoRA or quantised layer"
    # transformers' own hooks only collect hidden states, in calls that ask for them.
    if any(
        getattr(hook, "__name__", "") != "output_capturing_hook" for hook in forward_hooks(module)
    ):
        return "has forward hooks"
    if "forward" in module.__dict__:
        return "has a replaced forward"
    if module.training and (module.__dict__.get("attention_dropout") or module.__dict__.get("p")):
        return "is in training mode with dropout"
    for weight in own_parameters(module):
        if type(weight) is not torch.nn.Parameter:
            return f"has a weight of type {type(weight).__name__}"
        if weight.device != device:
            return f"is on {weight.device} and the model on {device}: several devices"
    return None


def call_obstacle(
    model: Any, family: Family, settings: Any, mode: Any, inputs: dict[str, Any]
) -> str | None:
    """`settings` is the call's generation config, and `inputs` what the model will be given."""
    from transformers import StaticCache

    if mode.value not in ("greedy_search", "sample") or settings.is_assistant:
        return f"{mode.value.replace('_', ' ')} is not supported"
    if settings.use_cache is False:
        return "use_cache is False"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if unknown := [
        name for name in inputs if name not in _KNOWN_INPUTS and inputs[name] is not None
    ]:
        return f"{', '.join(unknown)} is not supported"
    cache = inputs.get("past_key_values")
    if cache is not None and (type(cache) is not StaticCache or cache.offloading):
        return (
            f"past_key_values is a {type(cache).__name__}, not a StaticCache on the model's device"
        )
    if settings.cache_implementation not in (None, "static"):
        return f"cache_implementation is {settings.cache_implementation!r}, not 'static'"
    if family.restarts_when_long:
        edge = model.config.original_max_position_embeddings
        if inputs["attention_mask"].shape[1] <= edge < settings.max_length - 1:
            return f"the text may pass {edge} tokens, where this model drops its cache"
    return None
