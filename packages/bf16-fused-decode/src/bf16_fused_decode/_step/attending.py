"""One layer's attention, for a token or a prompt: through the model's own code and our kernels."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from .._attention_op import Attention, attention_op
from .._prefill_op import Prefill, prefill_op

Tensor = torch.Tensor
Pair = tuple[Tensor, Tensor]
# What eager attention may take at once. A score is held twice in 16 bits and twice in 32.
EAGER_BYTES, _BYTES_PER_SCORE = 64 << 20, 12
_LEAST_BYTES_PER_SCORE = 6  # in any model's code
LEAST_QUERIES = 64  # that repay a kernel or a block


class Recipe(NamedTuple):
    own: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of query, keys, values and mask
    scale: float
    softcap: float | None
    sinks: Tensor | None
    round_shifted: bool
    source: type  # the layer's class; layers of one class and shape are tried once
    fixed_order: bool = False  # one softmax order for all lengths, in place of eager's

    @staticmethod
    def of(layer: Any, keywords: dict[str, Any], round_shifted: bool) -> "Recipe":
        """`keywords` are those that the layer gives its attention function."""
        function = sys.modules[type(layer).__module__].eager_attention_forward
        return Recipe(
            lambda *tensors: function(layer, *tensors, **keywords)[0],
            float(keywords.get("scaling") or 0),
            keywords.get("softcap"),
            getattr(layer, "sinks", None),
            round_shifted,
            type(layer),
        )


class Window(NamedTuple):
    """What one new token may read of a layer's cache."""

    allowed: Tensor  # [B, stored], oldest key first; boolean or additive
    length: int  # of the cache whose bits are wanted; its further keys are masked
    filled: Tensor | None = None  # no key is allowed from here on
    rotation: Tensor | None = None  # where the oldest key lies, if the cache is a ring


@dataclasses.dataclass
class Causal:
    """What each token of a prompt may read; see `Prefill`."""

    real: Tensor
    past: int
    window: int
    length: int
    _latest: tuple[object, Tensor] | None = None  # the layers of a short prompt share one mask

    def mask(self, queries: slice, dtype: torch.dtype) -> Tensor:
        """Eager's, `[B, 1, queries, length]`."""
        if self._latest is None or self._latest[0] != (queries, dtype):
            places = torch.arange(self.real.shape[1], device=self.real.device)
            ages = places[self.past :][queries, None] - places
            visible = (self.real != 0)[:, None, None] & (ages >= 0) & (ages < self.window)
            self._latest = (queries, dtype), _additive(visible, dtype, self.length)
        return self._latest[1]


def _additive(allowed: Tensor, dtype: torch.dtype, length: int) -> Tensor:
    lowest = torch.finfo(dtype).min
    if allowed.dtype == torch.bool:
        allowed = torch.full_like(allowed, lowest, dtype=dtype).masked_fill_(allowed, 0)
    missing = length - allowed.shape[-1]
    return pad(allowed, (0, missing), value=lowest) if missing else allowed


def _lengthened(cache: Pair, length: int) -> Pair:
    missing = (0, 0, 0, length - cache[0].shape[2])
    return (pad(cache[0], missing), pad(cache[1], missing)) if missing[-1] else cache


def affordable_queries(query: Tensor, length: int) -> int:
    """How many of its queries eager attention may take at once."""
    return EAGER_BYTES // (_BYTES_PER_SCORE * query.shape[0] * query.shape[1] * length)


def is_small(query: Tensor, length: int) -> bool:
    """Whether eager attention can afford the call, with its copy of the cache for each head."""
    copies = 4 * query.shape[3] // _BYTES_PER_SCORE
    return query.shape[2] + copies <= affordable_queries(query, length)


def square_may_fit(query: Tensor, length: int) -> bool:
    """If it cannot, even on an empty card, then eager attention has no bits to match."""
    least = _LEAST_BYTES_PER_SCORE * query.shape[:3].numel() * length
    return not query.is_cuda or least < torch.cuda.get_device_properties(query.device).total_memory


def eager_token(recipe: Recipe, query: Tensor, cache: Pair, window: Window) -> Tensor:
    """`[B, 1, Hq, Dv]`"""
    if window.rotation is not None:
        order = (torch.arange(window.length, device=query.device) + window.rotation) % window.length
        cache = cache[0].index_select(2, order), cache[1].index_select(2, order)
    mask = _additive(window.allowed, query.dtype, window.length)[:, None, None]
    return recipe.own(query, *_lengthened(cache, window.length), mask)


def fused_token(recipe: Recipe, query: Tensor, cache: Pair, window: Window) -> Tensor:
    out, cap = query.new_empty(*query.shape[:3], cache[1].shape[3]), float(recipe.softcap or 1)
    attention_op.run(
        Attention(
            query=query, keys=cache[0], values=cache[1], allowed=window.allowed, sink=recipe.sinks,
            out=out, scale=recipe.scale, softcap=cap, softcap_inverse=1 / cap,
            capped=recipe.softcap is not None, round_shifted=recipe.round_shifted,
            rotation=window.rotation, filled=window.filled if recipe.sinks is None else None,
            eager_length=window.length, fixed_order=recipe.fixed_order,
        )
    )  # fmt: skip
    return out.view(len(out), 1, *out.shape[1::2])


def own_attention(
    recipe: Recipe, query: Tensor, cache: Pair, mask_of: Callable[[slice], Tensor]
) -> Tensor:
    """The model's own, on all queries at once if they fit: cuBLAS's order follows their number."""
    tokens, length = query.shape[2], cache[0].shape[2]
    block = max(affordable_queries(query, length), LEAST_QUERIES)
    if tokens <= block:
        return recipe.own(query, *cache, mask_of(slice(None)))
    if square_may_fit(query, length):
        with contextlib.suppress(torch.OutOfMemoryError):
            return recipe.own(query, *cache, mask_of(slice(None)))
    warnings.warn(
        f"eager attention runs out of memory on {len(query)} x {tokens} tokens, so this prompt "
        "goes through it in blocks, whose bits may differ",
        stacklevel=2,
    )
    parts = [slice(first, first + block) for first in range(0, tokens, block)]
    return torch.cat([recipe.own(query[:, :, part], *cache, mask_of(part)) for part in parts], 1)


def eager_prompt(recipe: Recipe, query: Tensor, cache: Pair, causal: Causal) -> Tensor:
    """`[B, T, Hq, Dv]`"""
    whole = _lengthened(cache, causal.length)
    return own_attention(recipe, query, whole, lambda queries: causal.mask(queries, query.dtype))


def fused_prompt(recipe: Recipe, query: Tensor, cache: Pair, causal: Causal) -> Tensor:
    rows, heads, tokens, _ = query.shape
    out, cap = query.new_empty(rows, tokens, heads, cache[1].shape[3]), float(recipe.softcap or 1)
    prefill_op.run(
        Prefill(
            query=query, keys=cache[0], values=cache[1], real=causal.real, out=out,
            scale=recipe.scale, softcap=cap, softcap_inverse=1 / cap,
            capped=recipe.softcap is not None, past=causal.past, window=causal.window,
            length=causal.length, sink=recipe.sinks, fixed_order=recipe.fixed_order,
        )
    )  # fmt: skip
    return out
