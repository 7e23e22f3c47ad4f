"""One layer's attention, for a token or a prompt: through the model's own code and our kernels."""

import contextlib
import dataclasses
import math
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from .._ops.attention import Attention, attention_op
from .._ops.pages import Rows
from .._ops.prefill import Prefill, prefill_op
from .._paged import call as paged
from .._paged import operator as paged_operator
from .batch import Layer, Pair

Tensor = torch.Tensor
# What eager attention may take at once. A score is held twice in 16 bits and twice in 32.
EAGER_BYTES, _BYTES_PER_SCORE = 64 << 20, 12
_LEAST_BYTES_PER_SCORE = 6  # in any model's code
LEAST_QUERIES = 64  # that repay a kernel or a block


class AttentionOptions(NamedTuple):
    own: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of query, keys, values and mask
    scale: float
    softcap: float | None
    sinks: Tensor | None
    round_shifted: bool
    source: type  # the layer's class; layers of one class and shape are tried once

    @property
    def traits(self) -> tuple[Hashable, ...]:
        """All that a trial depends on."""
        sinks = None if self.sinks is None else self.sinks.dtype
        return self.scale, self.softcap, sinks, self.round_shifted, self.source

    @staticmethod
    def of(layer: Any, keywords: dict[str, Any], round_shifted: bool) -> "AttentionOptions":
        """`keywords` are those that the layer gives its attention function."""
        function = sys.modules[type(layer).__module__].eager_attention_forward
        return AttentionOptions(
            lambda *tensors: function(layer, *tensors, **keywords)[0],
            float(keywords.get("scaling") or 0),
            keywords.get("softcap"),
            getattr(layer, "sinks", None),
            round_shifted,
            type(layer),
        )


class Window(NamedTuple):
    """What one new token may read of a layer's cache."""

    allowed: Tensor  # [B, length]; boolean or additive
    filled: Tensor | None = None  # no key is allowed from here on


@dataclasses.dataclass
class Causal:
    """What each token of a prompt may read; see `Prefill`."""

    is_token: Tensor
    past: int
    window: int
    length: int
    _latest: tuple[object, Tensor] | None = None  # the layers of a short prompt share one mask

    def mask(self, queries: slice, dtype: torch.dtype) -> Tensor:
        """Eager's, `[B, 1, queries, length]`."""
        if self._latest is None or self._latest[0] != (queries, dtype):
            places = torch.arange(self.is_token.shape[1], device=self.is_token.device)
            ages = places[self.past :][queries, None] - places
            visible = (self.is_token != 0)[:, None, None] & (ages >= 0) & (ages < self.window)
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


def may_fit(size: int, device: torch.device) -> bool:
    """Whether so many bytes would, on an empty card."""
    return device.type != "cuda" or size < torch.cuda.get_device_properties(device).total_memory


def square_may_fit(query: Tensor, length: int) -> bool:
    """If it cannot, then eager attention has no bits to match."""
    return may_fit(_LEAST_BYTES_PER_SCORE * query.shape[:3].numel() * length, query.device)


def _scoring(options: AttentionOptions) -> dict[str, Any]:
    cap, capped = float(options.softcap or 1), options.softcap is not None
    return {"scale": options.scale, "softcap": cap, "softcap_inverse": 1 / cap, "capped": capped}


def eager_token(options: AttentionOptions, query: Tensor, cache: Pair, window: Window) -> Tensor:
    """`[B, 1, Hq, Dv]`"""
    mask = _additive(window.allowed, query.dtype, cache[0].shape[2])[:, None, None]
    return options.own(query, *cache, mask)


def fused_token(options: AttentionOptions, query: Tensor, cache: Pair, window: Window) -> Tensor:
    filled = window.filled if options.sinks is None else None
    return _token(options, query, cache, window.allowed, filled=filled)


def paged_token(options: AttentionOptions, query: Tensor, layer: Layer, length: int) -> Tensor:
    """With the bits of a static layer of that `length`."""
    (keys, values, address), rows = layer.pages, layer.rows
    return _token(
        options, query, (keys, values), None, address=address, table=rows.table, holes=rows.holes,
        spans=rows.spans, most_slots=rows.most_slots, eager_length=length, window=layer.window or 0,
    )  # fmt: skip


def _token(
    options: AttentionOptions, query: Tensor, cache: Pair, allowed: Tensor | None, **more: Any
) -> Tensor:
    out = query.new_empty(*query.shape[:3], cache[1].shape[3])
    more.update(_scoring(options), round_shifted=options.round_shifted)
    attention_op.run(Attention(query, *cache, allowed, options.sinks, out, **more))
    return out.view(len(out), 1, *out.shape[1::2])


def own_attention(
    options: AttentionOptions, query: Tensor, cache: Pair, mask_of: Callable[[slice], Tensor]
) -> Tensor:
    """The model's own, on all queries at once if they fit: cuBLAS's order follows their number."""
    tokens, length = query.shape[2], cache[0].shape[2]
    block = max(affordable_queries(query, length), LEAST_QUERIES)
    if tokens <= block:
        return options.own(query, *cache, mask_of(slice(None)))
    if square_may_fit(query, length):
        with contextlib.suppress(torch.OutOfMemoryError):
            return options.own(query, *cache, mask_of(slice(None)))
    warnings.warn(
        f"eager attention runs out of memory on {len(query)} x {tokens} tokens, so this prompt "
        "goes through it in blocks, whose bits may differ",
        stacklevel=2,
    )
    parts = [slice(first, first + block) for first in range(0, tokens, block)]
    return torch.cat([options.own(query[:, :, part], *cache, mask_of(part)) for part in parts], 1)


def eager_prompt(options: AttentionOptions, query: Tensor, cache: Pair, causal: Causal) -> Tensor:
    """`[B, T, Hq, Dv]`"""
    whole = _lengthened(cache, causal.length)
    return own_attention(options, query, whole, lambda queries: causal.mask(queries, query.dtype))


def fused_prompt(
    options: AttentionOptions,
    query: Tensor,
    cache: Pair,
    causal: Causal,
    ragged: tuple[Rows, int, int] | None = None,
) -> Tensor:
    """`ragged` queries come with their rows, the slots before the first key, and a row's most tokens."""
    rows, heads, tokens, _ = query.shape
    out = query.new_empty(rows, tokens, heads, cache[1].shape[3])
    call = Prefill(
        query, *cache, causal.is_token, out, **_scoring(options), past=causal.past,
        window=causal.window, length=causal.length, scale_is_positive=options.scale > 0,
        scale_is_power_of_two=math.frexp(options.scale)[0] == 0.5,
    )  # fmt: skip
    if ragged:
        call.bounds, call.spans = ragged[0].bounds, ragged[0].spans
        call.skipped, call.most_tokens = ragged[1], min(ragged[2], tokens)
    prefill_op.run(call)
    return out


def invariant_attention(
    options: AttentionOptions, window: int | None, query: Tensor, keys: Tensor, values: Tensor,
    table: Tensor, lengths: Tensor, table_rows: Tensor | None = None, bounds: Tensor | None = None,
    address: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`paged_decode_attention` in its one order."""
    out = query.new_empty(size=(*query.shape[:-1], values.shape[3]))
    call = paged.Attention(query, keys, values, table, lengths, out, options.scale, bounds)
    call.table_rows, call.pool_address, call.batch_invariant = table_rows, address, True
    call.softcap, call.capped = float(options.softcap or 0), options.softcap is not None
    call.sinks, call.window = options.sinks, window or 0
    call.max_query_len = 0 if bounds is None else len(query)
    paged_operator.attention_op.run(call)
    return out
