"""Attention in which each text lies from slot 0 on, so that a key's place in every sum is fixed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import torch

from ..._compat import compat
from ..._compat.masks import is_causal, require_window
from ..._compat.modules import View
from ..._ops.gradients import with_gradient_of
from ..attending import AttentionOptions, invariant_attention
from .attention_gradients import attend_block, plain_attention
from .inputs import KNOWN_INPUTS
from .orders import ours
from .runs import Runs
from .texts import Step, Texts, dropped_slots

Tensor = torch.Tensor
_NAME = "bf16_fused_decode_invariant"
_OWN_MASK = (
    "the model reads its mask itself, and not only through transformers' attention interface"
)
# Of a layer, its window, its queries, keys and values, and its other keywords.
Observer = Callable[[Any, int | None, tuple[Tensor, ...], dict[str, Any]], None]
_seen: ContextVar[Observer | None] = ContextVar("seen", default=None)


def is_layer(module: Any) -> bool:
    """Whether the module may call transformers' attention interface."""
    own = vars(module)
    named = "is_causal" in own or type(module).__name__.endswith("Attention")
    return named and compat.has_attention(own.get("config"))


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)


def routed(config: Any, texts: Texts | Step | None = None) -> Any:
    """A config whose layers attend through us, and whose masks describe these `texts`."""
    return View(config, _attn_implementation=_NAME, invariant_texts=texts)


class _Reach:
    """What a layer gets as its mask. So it arrives wherever that would, in a recomputation too."""

    def __init__(self, texts: Texts | Step, window: int | None, causal: bool) -> None:
        self.texts, self.window, self.causal = texts, window, causal
        self.tables: dict[int, Tensor] = {}  # of a step, by the length of a layer's cache

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_OWN_MASK)

    def __getitem__(self, index: Any) -> "_Reach":
        parts = index if isinstance(index, tuple) else [index]
        if not all(isinstance(x, slice) and x in (slice(None), slice(0, None)) for x in parts):
            raise ValueError(_OWN_MASK)
        return self

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(_OWN_MASK)


@ours
def _mask(
    mask_function: Callable[..., Tensor], config: Any, local_size: int | None = None, **_: Any
) -> _Reach:
    """A function of transformers' mask interface. A model may make masks that no layer takes."""
    return _Reach(config.invariant_texts, local_size, is_causal(mask_function, local_size))


@ours
def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    """A function of transformers' attention interface."""
    if not isinstance(reach := attention_mask, _Reach):
        raise ValueError(
            "an invariant layer got no causal mask from its decoder; expected a call of the whole "
            "decoder, and masks that transformers makes"
        )
    if not reach.causal:
        raise ValueError("the invariant mode expects the model's masks to be causal or windows")
    options = _options(module, query, keywords)
    if (seen := _seen.get()) is not None:
        seen(module, reach.window, (query, key, value), keywords)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if isinstance(texts := reach.texts, Step):
        return _step(options, reach, texts, query, key, value), None
    if dropped := dropped_slots(texts, key.shape[1]):  # they must lie outside every window
        require_window("a layer of the cache", key.shape[1] - query.shape[1] + 1, reach.window)
    runs = texts.runs()
    mixed = with_gradient_of(
        functools.partial(plain_attention, options, reach.window, runs),
        functools.partial(_attend, options, reach.window, runs),
        runs.new_tokens(query), runs.all_tokens(key, dropped), runs.all_tokens(value, dropped),
        options.sinks,
    )  # fmt: skip
    return runs.padded(mixed), None


def _options(module: Any, query: Tensor, keywords: dict[str, Any]) -> AttentionOptions:
    tensors = {name for name, value in keywords.items() if isinstance(value, Tensor)}
    if unknown := sorted(tensors - KNOWN_INPUTS - {"s_aux"}):
        raise ValueError(f"attention takes {', '.join(unknown)}, which our kernels do not know")
    if keywords.get("dropout"):
        raise ValueError("the model is in training mode with dropout; call model.eval()")
    sinks, scale = getattr(module, "sinks", None), keywords.get("scaling")
    sinks = None if sinks is None else sinks.to(query.dtype)
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    return AttentionOptions(_no_eager, scale, keywords.get("softcap"), sinks, False, object)


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    token = _seen.set(observer)
    try:
        yield
    finally:
        _seen.reset(token)


def require_like_eager(module: Any, heads: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
    """The model's own function and ours, in float64. Small scores show a sink, and large a cap."""
    sizes, seeded = torch.tensor([1, 0.25, 1, 4, 16, 64], device="cpu"), torch.Generator()
    query, key, value = (
        torch.randn(1, x.shape[1], len(sizes), x.shape[3], generator=seeded, device="cpu")
        .double()
        .to(x.device)
        for x in heads
    )
    options = _options(module, query, keywords)
    query = query * sizes.to(query)[:, None] / (options.scale * query.shape[3] ** 0.5)
    mask = query.new_full((1, 1, len(sizes), len(sizes)), -1e30).triu(1)
    expected = AttentionOptions.of(module, keywords, False).own(query, key, value, mask)
    found = attend_block(options, len(sizes), query, key, value, options.sinks).transpose(1, 2)
    if found.shape != expected.shape or not torch.allclose(found, expected.double(), 0, 2e-3):
        raise ValueError("the model's attention function is not the one that our kernels compute")


def _step(
    options: AttentionOptions, reach: _Reach, step: Step, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """A full sliding layer holds the latest columns. An entry for an older one is never read."""
    rows, length = key.shape[:2]
    if length not in reach.tables:
        if length < step.columns.shape[1]:
            require_window("a layer of the cache", length, reach.window)
        places = (step.columns - (step.slots - length).clamp(min=0)).clamp(0, length - 1)
        firsts = torch.arange(0, rows * length, length, dtype=torch.int32, device=key.device)
        reach.tables[length] = places + firsts[:, None]
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    return _paged(options, reach.window, query, key, value, reach.tables[length], step.lengths)


def _paged(
    options: AttentionOptions, window: int | None, query: Tensor, key: Tensor, value: Tensor,
    *layout: Tensor,
) -> Tensor:  # fmt: skip
    """Each key is a page, so no length causes a compile."""
    query = query if query.stride(-1) == 1 else query.contiguous()
    keys, values = key.contiguous()[:, None], value.contiguous()[:, None]
    return invariant_attention(options, window, query, keys, values, *layout)


def _no_eager(*_: Tensor) -> Tensor:
    raise ValueError("the invariant mode has no eager attention")


def _attend(
    options: AttentionOptions, window: int | None, runs: Runs, query: Tensor, key: Tensor,
    value: Tensor, _: Tensor | None,
) -> Tensor:  # fmt: skip
    """All are `[tokens, heads, D]`, text after text."""
    places = functools.partial(torch.arange, dtype=torch.int32, device=key.device)
    if runs.is_even:
        table = places(len(key)).view(len(runs.rows), runs.most_whole)
        query = query.unflatten(0, (len(table), runs.most_new))
        return _paged(options, window, query, key, value, table, runs.lengths).flatten(0, 1)
    table = places(len(key) + runs.most_whole).unfold(0, runs.most_whole, 1)  # from any key on
    layout = table, runs.lengths, runs.key_bounds[:-1], runs.bounds
    return _paged(options, window, query, key, value, *layout)
