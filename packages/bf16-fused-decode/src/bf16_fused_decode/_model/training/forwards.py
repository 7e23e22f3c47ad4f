"""Give each module of a model that may hold a sum our forward pass, and take it back."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn.utils import parametrize

from ..._compat import compat
from ..._compat.decoders import decoder_path, text_modules
from ..._compat.hub_kernels import hub_forward, own_functions
from ..._compat.modules import Forward, stand_in
from ..._compat.sharding import is_sharded
from ..._ops.chained_linear import DTYPE, linear
from ..._runtime.hardware import hardware_for
from ..._runtime.wrappers import class_of
from .. import lora
from ..delta_net import is_delta_net
from ..families import family_of
from ..fp32_head import Fp32Head, invariant_head
from ..support import kept_in_fp32, why_not_invariant
from . import attention
from .decoder import TEXTS, decode, wrapper
from .delta_net import delta_net
from .experts import experts, is_experts
from .norm import norm, norm_style, require_half
from .orders import in_fixed_orders, ours

Tensor = torch.Tensor
_WITH_SMALL_SUMS = ("Router", "Embedding", "Norm")  # in a fused family
_MODELS_CODE = ("transformers.", "torch.nn.")


def is_invariant(model: Any) -> bool:
    return any(isinstance(vars(child).get("forward"), Forward) for child in model.children())


def require_card(device: torch.device) -> None:
    if hardware_for(device) is None:
        raise ValueError("the model cannot be invariant: it is on the CPU")


def require_supported(model: Any) -> None:
    if cause := why_not_invariant(model):
        raise ValueError(f"the model cannot be invariant: {cause}")


def install(model: Any, watched: bool = True) -> None:
    """If `watched`, each pass looks the model over first, and serves layers that were added."""
    require_supported(model)
    (*wrappers, decoder), fused = decoder_path(model), family_of(model) is not None
    for name, module in text_modules(model):
        if module is model or isinstance(vars(module).get("forward"), Forward):
            continue
        displaced = hub_forward(module)
        if module is decoder:
            start = functools.partial(_decoder, fused)
            module.forward = Forward(start, module, model if watched else None)
        elif module in wrappers:
            module.forward = Forward(wrapper, module)
        elif function := _function_for(name, module, model, fused and not displaced):
            module.forward = Forward(function, module)
            module.forward.displaced = displaced


def uninstall(model: Any) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), Forward):
            del module.forward
            if forward.displaced:
                module.forward = types.MethodType(forward.displaced, module)


def _function_for(name: str, module: Any, model: Any, known: bool) -> Callable[..., Any] | None:
    """Unless the module is `known`, any code of its own may hold a sum."""
    kind = class_of(module)
    if kind is Fp32Head:
        return _fp32_head
    if kind.forward is torch.nn.Linear.forward:
        return _linear
    if kind is torch.nn.Embedding:
        return _embedding
    if (family := family_of(model)) and kind.__name__.endswith("RMSNorm"):
        return functools.partial(norm, family.norm_style)
    if family and is_delta_net(module):
        return _delta_net
    if lora.wraps_parameter(module):
        return _merging
    if style := norm_style(module):
        return functools.partial(_any_norm, style)
    if is_experts(module):
        return experts
    if attention.is_layer(module):
        if family:
            return _known_attention_layer
        return functools.partial(_attention_layer, kept_in_fp32(model, name, module))
    if kind.__name__.endswith("RotaryEmbedding"):
        return _rotary
    if known and not kind.__name__.endswith(_WITH_SMALL_SUMS):
        return None
    if not kind.__module__.startswith(_MODELS_CODE) or kind.forward is torch.nn.Module.forward:
        return None
    return functools.partial(_own_code, kept_in_fp32(model, name, module))


def _decoder(fused: bool, decoder: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if model is not None:
        require_card(model.device)
        install(model)
    return decode(decoder, fused, arguments, keywords)


def _own_code(kept: frozenset[str], module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """With its master weights rounded, which are those in fp32 that are not `kept` so."""
    if is_sharded(module) and arguments and arguments[0].is_floating_point():
        require_half("a sharded module", arguments[0])
    if parametrize.is_parametrized(module):
        module = _merged(module, kept)
    changes = own_functions(module) | _rounded(module.named_parameters(recurse=False), kept)
    return in_fixed_orders(
        stand_in(module, **changes) if changes else module, *arguments, **keywords
    )


def _rounded(weights: Iterable[tuple[str, Tensor]], kept: frozenset[str]) -> dict[str, Tensor]:
    return {
        name: x.to(DTYPE) for name, x in weights if x.dtype == torch.float32 and name not in kept
    }


@ours
def _merged(module: Any, kept: frozenset[str]) -> Any:
    """With the weights that an adapter makes, in the orders that the eager copy's are made in."""
    weights = {name: getattr(module, name) for name in module.parametrizations}
    merged = stand_in(module, **weights | _rounded(weights.items(), kept))
    merged.__class__ = parametrize.type_before_parametrizations(module)
    return merged


@ours
def _merging(wrapper: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """PEFT's, whose products make a weight and hold no token."""
    return type(wrapper).forward(wrapper, *arguments, **keywords)


def _any_norm(style: str, module: Any, states: Tensor) -> Tensor:
    """Some models keep their residual stream in fp32."""
    if states.dtype == DTYPE:
        return norm(style, module, states)
    return _own_code(frozenset(), module, states)


def _attention_layer(kept: frozenset[str], module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    routed = stand_in(module, config=attention.routed(module.config))
    return _own_code(kept, routed, *arguments, **keywords)


def _known_attention_layer(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    routed = stand_in(module, config=attention.routed(module.config), **own_functions(module))
    return type(module).forward(routed, *arguments, **keywords)


def _delta_net(module: Any, hidden_states: Tensor, **keywords: Any) -> Tensor:
    return delta_net(module, hidden_states, keywords[TEXTS], compat.given_cache(keywords))


@ours
def _linear(module: Any, input: Tensor) -> Tensor:
    return linear(input, module.weight, module.bias)


@ours
def _fp32_head(module: Any, input: Tensor) -> Tensor:
    return invariant_head(module, input)


def _embedding(module: Any, input: Tensor) -> Tensor:
    return type(module).forward(module, input).to(DTYPE)


class _Tables(Sequence[Tensor]):
    """A rotary module's results. FSDP would cast those in a tuple to its own dtype."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self._tables = tables

    def __getitem__(self, index: Any) -> Any:
        return self._tables[index]

    def __len__(self) -> int:
        return len(self._tables)


def _rotary(module: Any, *arguments: Any, **keywords: Any) -> Any:
    tables = in_fixed_orders(module, *arguments, **keywords)
    return _Tables(tables) if isinstance(tables, tuple) else tables
