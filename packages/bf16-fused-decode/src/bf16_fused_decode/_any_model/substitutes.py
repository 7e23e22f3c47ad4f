"""Our kernels in place of a model's own norms, attention and experts, wherever they prove equal."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .._compat import compat
from .._compat.attention_hook import attention_through
from .._compat.modules import replaced
from .._model import attending
from .._model.attending import AttentionOptions, Causal, Window
from .._model.base_ops import FusedOps
from .._model.batch import Pair
from .._model.families import Family
from .._model.op_checks import OpChecks
from .._runtime.spec import HALF_DTYPES

Tensor = torch.Tensor
_NORM_STYLES = ("llama", "olmo", "gemma")
_HARMLESS_TENSORS = ("position_ids", "s_aux")  # among an attention function's keywords


def attention_configs(model: Any) -> list[Any]:
    """Those of the text decoder."""
    configs = [vars(module).get("config") for module in model.get_decoder().modules()]
    return list({id(c): c for c in configs if compat.has_attention(c)}.values())


class Substitutes:
    def __init__(self, model: Any, replaces_attention: bool) -> None:
        self._styles = [
            (OpChecks(model, Family(style)), FusedOps(model, Family(style)))
            for style in _NORM_STYLES
        ]
        self._checks, self._ops = OpChecks(model, Family()), FusedOps(model, Family())
        self._configs = attention_configs(model) if replaces_attention else []
        modules = [
            m for m in model.modules() if type(m).__module__.startswith("transformers.models.")
        ]
        self._norms, self._experts = (
            list(filter(_is_norm, modules)),
            list(filter(_is_experts, modules)),
        )
        self._own_norms: dict[str, None] = {}

    @property
    def eager_ops(self) -> list[str]:
        return [*self._checks.eager_ops, *self._own_norms]

    def in_prefill(self, past: int) -> contextlib.AbstractContextManager[None]:
        return attention_through(self._configs, functools.partial(self._attend, past, {}))

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        forwards = {module: functools.partial(self._norm, module) for module in self._norms}
        forwards |= {module: functools.partial(self._route, module) for module in self._experts}
        attend = functools.partial(self._attend, None, {})
        with replaced("forward", forwards), attention_through(self._configs, attend):
            yield

    def _norm(self, module: Any, states: Tensor, *more: Any, **keywords: Any) -> Tensor:
        if not (more or keywords) and states.dtype in HALF_DTYPES and states.is_contiguous():
            for checks, ops in self._styles:
                if checks.norm(module, states, None):
                    return ops.norm(module, states, None)[0]
        self._own_norms[
            f"{type(module).__name__} of {list(states.shape)}: no kernel has its bits"
        ] = None
        return type(module).forward(module, states, *more, **keywords)

    def _route(self, module: Any, *given: Any, **keywords: Any) -> Tensor:
        bound = inspect.signature(type(module).forward).bind(module, *given, **keywords).args
        usual = len(bound) == 4 and all(tensor.dim() == 2 for tensor in bound[1:])
        if usual and self._checks.experts(*bound):
            return self._ops.experts(*bound)
        return type(module).forward(*bound)

    def _attend(
        self,
        past: int | None,
        reaches: dict[object, Any],
        module: Any,
        query: Tensor,
        cache: Pair,
        mask: Any,
        keywords: dict[str, Any],
    ) -> Tensor:
        """`past` is None in a step. `reaches` serves one forward pass, whose layers share masks."""
        options = AttentionOptions.of(module, keywords, getattr(module, "sinks", None) is not None)
        tensors = [name for name, value in keywords.items() if isinstance(value, Tensor)]
        usual = (
            isinstance(mask, Tensor)
            and mask.shape == (len(query), 1, query.shape[2], cache[0].shape[2])
            and mask.dtype == query.dtype
            and all(name in _HARMLESS_TENSORS for name in tensors)
        )
        if not usual or (past is not None and attending.is_small(query, mask.shape[3])):
            return options.own(query, *cache, mask)
        window = keywords.get("sliding_window") or getattr(module, "sliding_window", None)
        if (key := (id(mask), window)) not in reaches:
            reaches[key] = mask, _window(mask) if past is None else _causal(mask, past, window)
        if (reach := reaches[key][1]) and query.dtype == cache[0].dtype in HALF_DTYPES:
            return self._checks.attend(options, query, cache, reach)
        return attending.own_attention(options, query, cache, lambda queries: mask[:, :, queries])


def _is_norm(module: Any) -> bool:
    has_eps = hasattr(module, "eps") or hasattr(module, "variance_epsilon")
    names = [name for name, _ in module.named_parameters()]
    return type(module).__name__.endswith("RMSNorm") and has_eps and names == ["weight"]


def _is_experts(module: Any) -> bool:
    weight = getattr(module, "down_proj", None)
    return hasattr(module, "has_gate") and type(weight) is torch.nn.Parameter


def _window(mask: Tensor) -> Window | None:
    if mask.shape[2] != 1:
        return None
    allowed, length = mask[:, 0, 0], mask.shape[3]
    if length <= 256:
        return Window(allowed)
    counts = torch.arange(1, length + 1, device=mask.device)
    ends = torch.where(allowed > torch.finfo(mask.dtype).min, counts, 0).amax(1)
    return Window(allowed, ends.masked_fill_(ends == 0, length).amax())


def _causal(mask: Tensor, past: int, window: int | None) -> Causal | None:
    """The description that gives exactly `mask`, if there is one."""
    tokens, length = mask.shape[2:]
    past = min(past, length - tokens)
    if past < 0:
        return None
    is_token = (mask[:, 0, :, : past + tokens].amax(1) == 0).long()
    causal = Causal(is_token, past, window or length, length)
    blocks = [slice(first, first + 1024) for first in range(0, tokens, 1024)]
    same = (torch.equal(causal.mask(block, mask.dtype), mask[:, :, block]) for block in blocks)
    return causal if all(same) else None
