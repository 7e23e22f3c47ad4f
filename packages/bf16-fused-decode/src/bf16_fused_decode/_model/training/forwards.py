"""Give each module of a model that holds a sum our forward pass, and take it back."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._compat import caches, compat
from ..._compat.hub_kernels import hub_forward, own_functions
from ..._compat.masks import require_visible_keys, windows_of
from ..._compat.modules import Forward, shallow_copy
from ..._ops.chained_linear import DTYPE, linear
from ..._runtime.hardware import hardware_for
from ..._runtime.wrappers import class_of
from ..families import family_of
from ..fp32_head import Fp32Head, invariant_head
from ..support import why_not_invariant
from . import attention
from .experts import experts
from .inputs import packed_texts, require_understood
from .norm import norm
from .orders import in_fixed_orders
from .texts import find_texts

Tensor = torch.Tensor


def is_invariant(model: Any) -> bool:
    decoder = getattr(model, "model", None)
    return decoder is not None and isinstance(vars(decoder).get("forward"), Forward)


def require_card(device: torch.device) -> None:
    if hardware_for(device) is None:
        raise ValueError("the model cannot be invariant: it is on the CPU")


def require_supported(model: Any) -> None:
    if cause := why_not_invariant(model):
        raise ValueError(f"the model cannot be invariant: {cause}")


def install(model: Any, watched: bool = True) -> None:
    """If `watched`, each pass looks the model over first, and serves layers that were added."""
    require_supported(model)
    if not is_invariant(model):
        model.model.forward = Forward(_decoder, model.model, model if watched else None)
    for module in model.modules():
        if displaced := hub_forward(module):
            module.forward = Forward(_function_for(module, model) or _own_code, module)
            module.forward.displaced = displaced
        elif not isinstance(vars(module).get("forward"), Forward) and (
            function := _function_for(module, model)
        ):
            module.forward = Forward(function, module)


def uninstall(model: Any) -> None:
    for module in model.modules():
        if isinstance(ours := vars(module).get("forward"), Forward):
            del module.forward
            if ours.displaced:
                module.forward = types.MethodType(ours.displaced, module)


def _function_for(module: Any, model: Any) -> Callable[..., Any] | None:
    kind = class_of(module)
    name, family = kind.__name__, family_of(model)
    if issubclass(kind, torch.nn.Linear):
        return invariant_head if kind is Fp32Head else _linear
    if name.endswith("ScaledWordEmbedding"):
        return _scaled_embedding
    if name.endswith("RMSNorm") and family:
        return functools.partial(norm, family.norm_style)
    if name.endswith("Router"):
        return in_fixed_orders
    if name.endswith("RotaryEmbedding"):
        return _rotary
    if name.endswith("Experts"):
        return experts
    return _attention_layer if name.endswith("Attention") else None


def _own_code(module: Any, *arguments: Any, **keywords: Any) -> Any:
    return type(module).forward(module, *arguments, **keywords)


def _linear(module: Any, input: Tensor) -> Tensor:
    return linear(input, module.weight, module.bias)


def _scaled_embedding(module: Any, input_ids: Tensor) -> Tensor:
    rounded = shallow_copy(module)
    vars(rounded)["weight"] = module.weight.to(DTYPE)
    return type(module).forward(rounded, input_ids)


class _Tables(Sequence[Tensor]):
    """A rotary module's results. FSDP would cast those in a tuple to its own dtype."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self._tables = tables

    def __getitem__(self, index: Any) -> Any:
        return self._tables[index]

    def __len__(self) -> int:
        return len(self._tables)


def _rotary(module: Any, *arguments: Any, **keywords: Any) -> _Tables:
    return _Tables(in_fixed_orders(module, *arguments, **keywords))


def _decoder(decoder: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    from transformers import AttentionInterface

    if model is not None:
        require_card(model.device)
        install(model)
    AttentionInterface.register(attention.NAME, attention.attention)
    usual = type(decoder).forward
    keywords.update(zip(list(inspect.signature(usual).parameters)[1:], arguments, strict=False))
    require_understood(keywords)
    if (windows := windows_of(decoder)) is None:
        raise ValueError("the invariant mode expects the model's masks to be causal")
    tokens, embeddings = (keywords.pop(name, None) for name in ("input_ids", "inputs_embeds"))
    if (tokens is None) == (embeddings is None):
        raise ValueError("got neither or both of input_ids and inputs_embeds; expected one")
    like = embeddings if tokens is None else tokens
    past = caches.tokens_in(cache) if (cache := compat.given_cache(keywords)) is not None else 0
    if past:
        require_visible_keys(cache, windows, past)
    mask, positions = keywords.get("attention_mask"), keywords.get("position_ids")
    texts = find_texts(like, past, mask, positions, packed_texts(like, past, keywords))
    # transformers builds no mask of its own if it gets one with four axes.
    keywords.update(attention_mask=texts.positions[:, None, None], position_ids=texts.positions)
    with torch.autocast(like.device.type, enabled=False):
        embeddings = embeddings if tokens is None else decoder.embed_tokens(tokens)
        keywords["inputs_embeds"] = embeddings.to(DTYPE)
        return usual(decoder, **keywords, **{attention.TEXTS: texts, attention.WINDOWS: windows})


class _View:
    """An object with some attributes changed. The object itself, which others see, stays as it is."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _attention_layer(module: Any, *arguments: Any, **keywords: Any) -> Any:
    if attention.TEXTS not in keywords:
        raise ValueError(
            "an invariant layer was called alone; expected a call of the whole decoder"
        )
    config = _View(module.config, _attn_implementation=attention.NAME)
    view = _View(module, config=config, **own_functions(module))
    return type(module).forward(view, *arguments, **keywords)
