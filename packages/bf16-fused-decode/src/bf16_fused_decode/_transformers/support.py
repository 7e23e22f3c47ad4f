"""Why a model or a call of `generate` cannot take the fused step. Each function gives None if it can."""

import inspect
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._runtime.internals import forward_hooks, own_parameters
from .._runtime.spec import HALF_DTYPES
from .._step.families import family_of
from . import caches, compat

_OWN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
# transformers' own: one collects hidden states in calls that ask for them, one serves checkpointing.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_KNOWN_INPUTS = {
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache"),
    "logits_to_keep",
}


class Unserved(Exception):
    """The call must run as the untouched model's, for the reason given."""


def unwrapped(model: Any) -> Any:
    """The model inside DistributedDataParallel, `torch.compile` or PEFT."""
    if isinstance(model, DistributedDataParallel) or type(model).__name__ == "OptimizedModule":
        return unwrapped(next(model.children()))
    if type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        return unwrapped(model.get_base_model())
    return model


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
    if any(getattr(hook, "__name__", "") not in _HARMLESS_HOOKS for hook in forward_hooks(module)):
        return "has forward hooks, which a graph would skip; remove them for the call"
    if module.training and module.__dict__.get("gradient_checkpointing"):
        return "drops its cache, as it trains with gradient checkpointing; call model.eval()"
    if getattr(module.forward, "__func__", None) is not kind.forward:
        return "has a replaced forward; if transformers chose it, load with use_kernels=False"
    if module.training and (module.__dict__.get("attention_dropout") or module.__dict__.get("p")):
        return "is in training mode with dropout; call model.eval()"
    for weight in own_parameters(module):
        if type(weight) is not torch.nn.Parameter:
            return f"has a weight of type {type(weight).__name__}"
        if weight.device != device:
            return f"is on {weight.device} and the model on {device}: several devices"
    return None


def setting(model: Any, keywords: dict[str, Any], name: str) -> Any:
    """A generation setting, before transformers has merged its three sources."""
    if name in keywords:
        return keywords[name]
    given = getattr(keywords.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def keywords_obstacle(model: Any, keywords: dict[str, Any]) -> str | None:
    """What must be known before our loop is handed to transformers."""
    from transformers import GenerationMixin

    if compat.version() < compat.OLDEST:
        return "transformers is older than {}.{}".format(*compat.OLDEST)
    for name in vars(model):
        in_every_step = name == "prepare_inputs_for_generation" or name.startswith("_")
        if in_every_step and inspect.isfunction(vars(GenerationMixin).get(name)):
            return f"the model has a replaced {name}"
    if keywords.get("assistant_model") is not None:
        return "assisted generation is not supported"
    for name in ("custom_generate", "synced_gpus", "token_healing"):
        if setting(model, keywords, name):
            return f"{name} is not supported"
    if (kind := setting(model, keywords, "cache_implementation")) not in (None, "static"):
        return f"cache_implementation is {kind!r}, not 'static'"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    return None


def call_obstacle(
    model: Any, settings: Any, input_ids: torch.Tensor, cache: Any, inputs: dict[str, Any]
) -> str | None:
    """`settings` is the call's generation config, and `inputs` what the model will be given."""
    mode = settings.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        return f"{mode.replace('_', ' ')} is not supported"
    if settings.is_assistant:
        return "assisted generation is not supported"
    if settings.use_cache is False:
        return "use_cache is False"
    if unknown := [
        name for name in inputs if name not in _KNOWN_INPUTS and inputs[name] is not None
    ]:
        return f"{', '.join(unknown)} is not supported"
    if family_of(model).restarts_when_long:
        edge = model.config.original_max_position_embeddings
        prompt = compat.mask_length(settings, inputs.get("attention_mask"))
        past = int(cache.get_seq_length())
        longest = prompt + settings.max_length - input_ids.shape[1] - 1
        if (past or prompt) <= edge < longest:
            return f"the text may pass {edge} tokens, where this model drops its cache"
    return caches.cache_obstacle(model, cache, len(input_ids))
