"""Why our kernels cannot stand in for a model's modules. Each function gives None if they can."""

from typing import Any

import torch

from .._compat.modules import inner
from .._compat.sharding import is_shard
from .._compat.wrapped_forward import own_forward
from .._runtime.internals import own_parameters
from .._runtime.spec import HALF_DTYPES
from .._runtime.wrappers import class_of
from . import lora
from .families import family_of
from .fp32_head import Fp32Head
from .rotary_tables import tables_branch

_USUAL_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
REPLACED = "has a replaced forward"
RANDOM = "is in training mode with dropout; call model.eval()"


def why_not_invariant(model: Any) -> str | None:
    """On a card."""
    if cause := why_no_kernels(model, (Fp32Head,)):
        return cause
    for name, module in model.named_modules():
        if module is not model and not own_forward(module)[0]:
            return f"{name} {REPLACED}"
        if module.training and source_of_noise(module):
            return f"{name} {RANDOM}"
        if tables_branch(module):
            return "its rotary tables change with the text's length"
        for weight in own_parameters(module):
            if weight.dtype not in (torch.bfloat16, torch.float32):
                return f"{name} has a weight in {weight.dtype}, not in bfloat16 or float32"
    return None


def source_of_noise(module: Any) -> str | None:
    """The attribute that makes it random in training mode."""
    return next(filter(vars(module).get, ("attention_dropout", "p", "jitter_noise")), None)


def why_no_kernels(model: Any, also_known: tuple[type, ...] = ()) -> str | None:
    if family_of(model) is None:
        return f"{class_of(model).__name__} has no fused step"
    config = model.config
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        return "the model's attention is bidirectional"
    for name, module in model.named_modules():
        kind = class_of(module)
        if not (kind in also_known or _is_usual(module)):
            return f"{name} is a {kind.__module__}.{kind.__name__}, not a usual or plain LoRA layer"
        if not tables_branch(module) and any(
            type(x) is torch.Tensor for x in vars(module).values()
        ):
            return f"{name} has a tensor that is neither a parameter nor a buffer"
        for weight in own_parameters(module):
            if type(weight) is not torch.nn.Parameter and not is_shard(weight):
                return f"{name} has a weight of type {type(weight).__name__}"
    return None


def _is_usual(module: Any) -> bool:
    if class_of(module).__module__.startswith(_USUAL_MODULES):
        return True
    if lora.is_lora(module):
        return lora.is_plain_lora(module)
    return lora.wraps_parameter(module) or inner(module) is not module


def why_not_finite(model: Any) -> str | None:
    """For when a self-check has failed, since NaN equals nothing. It reads every weight."""
    for name, weight in model.named_parameters():
        if weight.dtype in (*HALF_DTYPES, torch.float32) and not weight.isfinite().all():
            return f"{name} holds NaN or infinity"
    return None
