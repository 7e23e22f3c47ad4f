"""Why our kernels cannot stand in for a model's modules. Each function gives None if they can."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from .._compat import compat
from .._compat.decoders import decoder_path, text_modules
from .._compat.modules import inner
from .._compat.sharding import is_shard
from .._compat.wrapped_forward import own_forward
from .._runtime.internals import own_parameters
from .._runtime.spec import HALF_DTYPES
from .._runtime.wrappers import class_of
from . import lora
from .delta_net import is_delta_net, why_net_unsupported
from .families import family_of
from .fp32_head import Fp32Head
from .rotary_tables import tables_branch

_USUAL_MODULES = (
    *("torch.nn.modules.", "transformers.models."),
    *("transformers.activations", "transformers.pytorch_utils"),
)
_RATE = re.compile(r"p|.*(dropout|dropout_p|dropout_prob|dropout_rate|layerdrop|jitter_noise)")
_rates: dict[type, list[str]] = {}  # by class, as every pass asks every module
REPLACED = "has a replaced forward"
RANDOM = "is in training mode with dropout; call model.eval()"


def why_not_invariant(model: Any) -> str | None:
    """On a card. A model outside the fused families must also pass `training.proof`."""
    if getattr(model, "is_quantized", False):
        return "it is quantised, and we have no fixed order for such layers"
    if model.config.is_encoder_decoder or not decoder_path(model):
        return "it is not a text decoder under a head"
    modules = list(text_modules(model))
    if cause := _why_unusual(model, modules, (Fp32Head,)):
        return cause
    for name, module in modules:
        if module is not model and not own_forward(module)[0]:
            return f"{name} {REPLACED}"
        if module.training and source_of_noise(module):
            return f"{name} {RANDOM}"
        if is_delta_net(module) and (cause := why_net_unsupported(module)):
            return f"{name} {cause}"
        if tables_branch(module):
            return "its rotary tables change with the text's length"
        for weight in own_parameters(module):
            if weight.dtype not in (torch.bfloat16, torch.float32):
                return f"{name} has a weight in {weight.dtype}, not in bfloat16 or float32"
    return None


def kept_in_fp32(model: Any, name: str, module: Any) -> frozenset[str]:
    """Those of the module's own weights that are no master weights if they are in fp32."""
    weights = dict(module.named_parameters(recurse=False))
    if family := family_of(model):
        is_router = type(module).__name__.endswith("Router")
        return frozenset(weights if family.routes_in_fp32 and is_router else ())
    # A rounded bias would choose other experts. Matrices are rounded, so that FSDP can shard them.
    vectors = (own for own, weight in weights.items() if weight.numel() == max(weight.shape or [1]))
    return frozenset(own for own in vectors if compat.stays_fp32(model, f"{name}.{own}"))


def why_not_shardable(model: Any) -> str | None:
    """FSDP would round a weight that stays in fp32 for a forward pass, and `generate` would not."""
    for name, module in () if family_of(model) else text_modules(model):
        for own in kept_in_fp32(model, name, module):
            if is_shard(weight := getattr(module, own)) and weight.dtype == torch.float32:
                return f"{name}.{own} must stay in float32, and is sharded"
    return None


def source_of_noise(module: Any) -> str | None:
    """The attribute that makes it random in training mode."""
    own = vars(module)
    if (names := _rates.get(type(module))) is None:
        names = _rates[type(module)] = list(filter(_RATE.fullmatch, own))
    return next((name for name in names if isinstance(rate := own.get(name), float) and rate), None)


def why_no_kernels(model: Any) -> str | None:
    if family_of(model) is None:
        return f"{class_of(model).__name__} has no fused step"
    return _why_unusual(model, text_modules(model))


def _why_unusual(
    model: Any, modules: Iterable[tuple[str, Any]], also_known: tuple[type, ...] = ()
) -> str | None:
    config = model.config.get_text_config()
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if bidirectional not in (False, None, "vision") or not getattr(config, "is_causal", True):
        return "the model's attention is bidirectional"
    for name, module in modules:
        kind = class_of(module)
        if not (kind in also_known or _is_usual(module)):
            found = f"{kind.__module__}.{kind.__name__}"
            return f"{name or 'the model'} is a {found}, not a usual or plain LoRA layer"
        # A multimodal class notes there how far its images have shifted the positions.
        loose = (x for own, x in vars(module).items() if own != "rope_deltas")
        if not tables_branch(module) and any(type(x) is torch.Tensor for x in loose):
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
