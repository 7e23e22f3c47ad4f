"""An eager copy's attention, routed to a function of ours through transformers' attention interface."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from . import compat

Tensor = torch.Tensor
# Of the layer, its query, its cache, its mask and its other keywords. Gives [B, T, Hq, Dv].
Attend = Callable[[Any, Tensor, tuple[Tensor, Tensor], Any, dict[str, Any]], Tensor]
_NAME = "bf16_fused_decode"
_current: ContextVar[Attend] = ContextVar(_NAME)


class _AlsoEager(str):
    """A name that finds our function, and that a model's code takes for "eager".

    Such code may do more under that name than call its function: build a sparse mask, say.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("eager", _NAME)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    return _current.get()(module, query, (key, value), attention_mask, keywords), None


@contextlib.contextmanager
def attention_through(configs: Sequence[Any], attend: Attend) -> Iterator[None]:
    """For the layers with these configs. Their masks stay eager's."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["eager"])
    token = _current.set(attend)
    for config in configs:
        compat.use_attention(config, _AlsoEager(_NAME))
    try:
        yield
    finally:
        _current.reset(token)
        for config in configs:
            compat.use_attention(config, "eager")
