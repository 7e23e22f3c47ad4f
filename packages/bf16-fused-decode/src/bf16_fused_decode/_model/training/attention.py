"""Attention in which each text lies from slot 0 on, so that a key's place in every sum is fixed."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ..._compat import compat
from ..._compat.masks import is_causal, require_window
from ..._compat.modules import View
from ..._ops.gradients import with_gradient_of
from ..attending import AttentionOptions, affordable_queries, invariant_attention
from .inputs import KNOWN_INPUTS
from .orders import ours
from .texts import Step, Texts, dropped_slots

Tensor = torch.Tensor
_NAME = "bf16_fused_decode_invariant"
_LEAST_QUERIES = 128  # of a block in the backward pass
_WIDEST_FLASH_HEAD = 256
_WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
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
    if isinstance(texts := reach.texts, Step):
        return _step(options, reach, texts, query, key, value), None
    attend = functools.partial(_attend, options, reach.window)
    if texts.groups is None or texts.sources is None:
        return attend(query, key[:, :, : texts.slots], value[:, :, : texts.slots]), None
    (rows, heads, tokens, _), dropped = query.shape, dropped_slots(texts, key.shape[2])
    if dropped:
        require_window("a layer of the cache", key.shape[2] - tokens + 1, reach.window)
    results = [query.new_zeros(1, heads, value.shape[3])]
    for owners, slots, cached in texts.groups:
        kept = (slots - dropped).clamp(min=0)  # a dropped key lies outside every window
        queries = _picked(query, owners, slots[:, cached:] - (texts.slots - tokens))
        result = attend(
            queries, _picked(key, owners, kept), _picked(value, owners, kept), uneven=True
        )
        results.append(result.flatten(0, 1))
    return torch.cat(results).index_select(0, texts.sources).unflatten(0, (rows, tokens)), None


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
    found = _block(options, len(sizes), query, key, value, options.sinks).transpose(1, 2)
    if found.shape != expected.shape or not torch.allclose(found, expected.double(), 0, 2e-3):
        raise ValueError("the model's attention function is not the one that our kernels compute")


def _step(
    options: AttentionOptions, reach: _Reach, step: Step, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """A full sliding layer holds the latest columns. An entry for an older one is never read."""
    rows, length = len(key), key.shape[2]
    if length not in reach.tables:
        if length < step.columns.shape[1]:
            require_window("a layer of the cache", length, reach.window)
        places = (step.columns - (step.slots - length).clamp(min=0)).clamp(0, length - 1)
        firsts = torch.arange(0, rows * length, length, dtype=torch.int32, device=key.device)
        reach.tables[length] = places + firsts[:, None]
    return _paged(options, reach.window, query, key, value, reach.tables[length], step.lengths)


def _paged(
    options: AttentionOptions, window: int | None, query: Tensor, key: Tensor, value: Tensor,
    table: Tensor, lengths: Tensor,
) -> Tensor:  # fmt: skip
    """Each key is a page, so no length causes a compile."""
    keys, values = (x.transpose(1, 2).contiguous().flatten(0, 1)[:, None] for x in (key, value))
    queries = (query if query.stride(3) == 1 else query.contiguous()).transpose(1, 2)
    return invariant_attention(options, window, queries, keys, values, table, lengths)


def _no_eager(*_: Tensor) -> Tensor:
    raise ValueError("the invariant mode has no eager attention")


def _picked(heads: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
    places = (rows * heads.shape[2] + slots).flatten()
    by_token = heads.transpose(1, 2).flatten(0, 1).index_select(0, places)
    return by_token.unflatten(0, slots.shape).transpose(1, 2)


def _attend(
    options: AttentionOptions, window: int | None, query: Tensor, key: Tensor, value: Tensor,
    uneven: bool = False,
) -> Tensor:  # fmt: skip
    """`[B, T, Hq, Dv]`, for queries that are the last T of each row's keys."""
    rows, length = len(key), key.shape[2]

    def exact(query: Tensor, key: Tensor, value: Tensor, _: Tensor | None) -> Tensor:
        table = torch.arange(rows * length, dtype=torch.int32, device=key.device).view(rows, length)
        return _paged(options, window, query, key, value, table, table.new_full([rows], length))

    def plain(*tensors: Any) -> Tensor:
        # cuDNN makes a plan for each new shape, which takes far longer than the attention.
        with sdpa_kernel(_WITHOUT_PLANS) if uneven else contextlib.nullcontext():
            return _plain(options, min(window or length, length), *tensors)

    return with_gradient_of(plain, exact, query, key, value, options.sinks)


def _plain(
    options: AttentionOptions,
    window: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    """For the gradients, in linear memory: PyTorch's fused kernels where they serve, else blocks."""
    past = key.shape[2] - query.shape[2]
    too_wide = key.shape[3] > _WIDEST_FLASH_HEAD
    if not (past or options.softcap or window < key.shape[2] or too_wide) and sinks is None:
        widened = pad(value, (0, max(key.shape[3] - value.shape[3], 0)))  # as flash attention needs
        out = scaled_dot_product_attention(
            query, key, widened, is_causal=True, scale=options.scale, enable_gqa=True
        )
        return out[..., : value.shape[3]].transpose(1, 2)
    # A block sees its window and its own keys, either of which may be the larger.
    size = min(affordable_queries(query, window), math.isqrt(affordable_queries(query, 1)))
    size, blocks = max(size, _LEAST_QUERIES), []
    for number, queries in enumerate(query.split(size, 2)):
        first = past + number * size
        seen = slice(max(first + 1 - window, 0), first + queries.shape[2])
        given = options, window, queries, key[:, :, seen], value[:, :, seen], sinks
        blocks.append(checkpoint(_block, *given, use_reentrant=False))
    return torch.cat(blocks, 2).transpose(1, 2)


def _block(
    options: AttentionOptions,
    window: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = (grouped @ key[:, :, None].mT).float() * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    places = torch.arange(key.shape[2], device=key.device)
    ages = places[-query.shape[2] :, None] - places
    scores = scores.masked_fill((ages < 0) | (ages >= window), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(*grouped.shape[1:3], 1, 1))
    return ((scores - total).exp().to(value.dtype) @ value[:, :, None]).flatten(1, 2)
