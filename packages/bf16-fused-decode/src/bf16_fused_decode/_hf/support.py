"""Why a model or a call cannot be accelerated, or not fused. Each function gives None if it can."""

import inspect
from typing import Any

import torch

from .._compat import compat
from .._compat.decoders import decoder_path
from .._compat.foreign_code import foreign_module
from .._compat.masks import windows_kept, windows_of
from .._compat.request import Request
from .._compat.sharding import own_hooks
from .._compat.wrapped_forward import own_forward
from .._model.batch import HeadSizes, stored_by_layer
from .._model.families import decoder_of, family_of
from .._model.gemma4 import own_input_size
from .._model.rotary_tables import tables_branch
from .._model.support import RANDOM, REPLACED, source_of_noise, why_no_kernels
from .._model.training.inputs import MARKS_OF_IMAGES, given_names
from .._runtime.internals import forward_hooks, own_parameters
from .._runtime.spec import HALF_DTYPES

# transformers' own: one collects hidden states in calls that ask for them, one serves checkpointing.
# TRL's rounds the embeddings that an fp32 head shares.
_HARMLESS_HOOKS = (
    *("output_capturing_hook", "make_inputs_require_grads"),
    "cast_outputs_to_original_dtype",
)
_KNOWN_INPUTS = {
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache"),
    "logits_to_keep",
}


def require_generative(model: Any) -> None:
    from transformers import GenerationMixin

    if not isinstance(model, GenerationMixin):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"model is a {kind}; expected a transformers model that can generate")


def why_model_unsupported(model: Any) -> str | None:
    from transformers import GenerationMixin

    if model.config.is_encoder_decoder:
        return "the model is an encoder and a decoder"
    if type(model).generate is not GenerationMixin.generate:
        return "the model has a generate of its own"
    if forward_hooks(None):
        return "global forward hooks are registered"
    device = model.device
    for name, module in model.named_modules():
        if cause := _why_module_unsupported(module, device, module is model):
            return f"{name or 'the model'} {cause}"
    return None


def _why_module_unsupported(module: Any, device: torch.device, is_root: bool) -> str | None:
    own = vars(module)
    if any(getattr(hook, "__name__", "") not in _HARMLESS_HOOKS for hook in own_hooks(module)):
        return "has forward hooks, which a graph would skip; remove them for the call"
    if module.training and own.get("gradient_checkpointing"):
        return "drops its cache, as it trains with gradient checkpointing; call model.eval()"
    usual, autocast = own_forward(module)
    if not usual or (autocast and not is_root):
        return REPLACED
    if module.training and source_of_noise(module):
        return RANDOM
    for weight in own_parameters(module):
        if weight.device != device:
            return f"is on {weight.device} and the model on {device}: several devices"
    return None


def why_not_fused(model: Any, has_autocast: bool) -> str | None:
    """Of an eager copy, in a call."""
    if family_of(model) and (torch.is_autocast_enabled(model.device.type) or has_autocast):
        return "autocast is on"
    if family_of(model) and model.dtype not in HALF_DTYPES:
        return f"the model's dtype is {model.dtype}"
    if (family := family_of(model)) and family.has_delta_nets:
        return "no kernel has the bits of its delta nets"
    if cause := why_no_kernels(model):
        return cause
    if name := foreign_module(model):
        return f"{name} runs code that is not transformers'"
    from transformers import DynamicCache

    windows = windows_of(decoder_of(model), static_cache=True)
    kept = windows_kept(DynamicCache(config=model.config))
    own = sum(isinstance(x, HeadSizes) for x in stored_by_layer(model))  # the later ones share keys
    if windows is None or windows[:own] != kept[:own]:
        return "the model's masks are not the windows of its cache"
    return None


def why_call_not_fused(model: Any, request: Request, invariant: bool) -> str | None:
    given = given_names(request.inputs)
    if marks := [name for name in given if name in MARKS_OF_IMAGES]:
        multimodal = len(decoder_path(model)) > 1
        if multimodal and not any(request.inputs[name].any() for name in marks):
            given = [name for name in given if name not in marks]
    if unknown := [name for name in given if name not in _KNOWN_INPUTS]:
        return f"the call has {', '.join(unknown)}"
    if "inputs_embeds" in given and family_of(model) and own_input_size(decoder_of(model)):
        return "the call has inputs_embeds, and the model's layers need the tokens"
    if not isinstance(request.inputs.get("logits_to_keep", 0), int):
        return "the call has a tensor for logits_to_keep"
    mask = request.inputs.get("attention_mask")
    if not (invariant or mask is None or mask[:, -1].all()):
        return "a row ends in padding"
    return None


def why_own_step_unsupported(model: Any) -> str | None:
    if any(map(tables_branch, model.modules())):
        return "the model's rotary tables change with the text's length, on the host"
    return None


def setting(model: Any, keywords: dict[str, Any], name: str) -> Any:
    """A generation setting, before transformers has merged its three sources."""
    if name in keywords:
        return keywords[name]
    given = getattr(keywords.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def why_keywords_unsupported(model: Any, keywords: dict[str, Any]) -> str | None:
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
    if keywords.get("cache_implementation") == "paged":  # which never reaches a loop
        return "continuous batching is not supported"
    return None


def why_call_unsupported(settings: Any, cache: Any, inputs: dict[str, Any]) -> str | None:
    """`settings` is the call's generation config, and `inputs` what the model will be given."""
    mode = settings.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        return f"{mode.replace('_', ' ')} is not supported"
    if settings.is_assistant:
        return "assisted generation is not supported"
    if settings.use_cache is False:
        return "use_cache is False"
    if cache is None or not hasattr(cache, "layers"):
        return "the model does not use transformers' usual cache"
    for name in ("output_attentions", "output_hidden_states"):
        if inputs.get(name) or getattr(settings, name, None):
            return f"{name} is not supported"
    if (mask := inputs.get("attention_mask")) is not None and getattr(mask, "ndim", None) != 2:
        return "attention_mask does not have two axes"
    return None


def why_restart_unsupported(model: Any, request: Request) -> str | None:
    """Phi-3 and its kin drop their cache on passing a length."""
    edge = getattr(model.config, "original_max_position_embeddings", None)
    if edge is None or "prepare_inputs_for_generation" not in vars(type(model)):
        return None
    tokens = request.past + request.fed
    if (request.past or tokens) <= edge < tokens + request.steps:
        return f"the text may pass {edge} tokens, where this model drops its cache"
    return None
