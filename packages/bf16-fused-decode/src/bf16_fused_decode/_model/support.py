"""Why our kernels cannot stand in for a model's modules. Each function gives None if they can."""

from typing import Any

import torch

from .._compat.wrapped_forward import own_forward
from .._runtime.hardware import hardware_for
from .._runtime.internals import own_parameters
from .._runtime.spec import HALF_DTYPES
from . import lora
from .families import family_of
from .rotary_tables import tables_branch

_USUAL_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
REPLACED = "has a replaced forward"
RANDOM = "is in training mode with dropout; call model.eval()"


def why_not_invariant(model: Any) -> str | None:
    if cause := why_no_kernels(model):
        return cause
    if hardware_for(model.device) is None:
        return "it is on the CPU"
    for name, module in model.named_modules():
        if module is not model and not own_forward(module)[0]:
            return f"{name} {REPLACED}"
        if is_random(module):
            return f"{name} {RANDOM}"
        if tables_branch(module):
            return "its rotary tables change with the text's length"
        may_be_fp32 = ".lora_" in name or type(module).__name__.endswith("Router")
        for weight in () if may_be_fp32 else own_parameters(module):
            if weight.dtype != torch.bfloat16:
                return f"{name} has a weight in {weight.dtype}, not in torch.bfloat16"
    return None


def is_random(module: Any) -> bool:
    return module.training and any(
        map(vars(module).get, ("attention_dropout", "p", "jitter_noise"))
    )


def why_no_kernels(model: Any) -> str | None:
    if family_of(model) is None:
        return f"{type(model).__name__} has no fused step"
    if model.dtype not in HALF_DTYPES:
        return f"the model's dtype is {model.dtype}"
    config = model.config
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        return "the model's attention is bidirectional"
    for name, module in model.named_modules():
        kind = type(module)
        if not (
            lora.is_plain_lora(module)
            if lora.is_lora(module)
            else kind.__module__.startswith(_USUAL_MODULES)
        ):
            return f"{name} is a {kind.__module__}.{kind.__name__}, not a usual or plain LoRA layer"
        if not tables_branch(module) and any(
            type(x) is torch.Tensor for x in vars(module).values()
        ):
            return f"{name} has a tensor that is neither a parameter nor a buffer"
        for weight in own_parameters(module):
            if type(weight) is not torch.nn.Parameter:
                return f"{name} has a weight of type {type(weight).__name__}"
    return None


def why_not_finite(model: Any) -> str | None:
    """For when a self-check has failed, since NaN equals nothing. It reads every weight."""
    for name, weight in model.named_parameters():
        if weight.dtype in (*HALF_DTYPES, torch.float32) and not weight.isfinite().all():
            return f"{name} holds NaN or infinity"
    return None
