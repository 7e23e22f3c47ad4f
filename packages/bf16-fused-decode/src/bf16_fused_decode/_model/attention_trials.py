"""Trials of the attention kernels against a model's own code, on data that shows each sum's order."""

import functools
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from .._ops.orders.cancelling import cancel_along, seeded_normal
from .._ops.pages import PAGE, Pages, Rows
from .._ops.softmax import Softmax, softmax_op
from .._runtime.integers import ceil_div
from . import attending
from .attending import AttentionOptions, Causal, Window
from .batch import Layer, Pair

Tensor = torch.Tensor
Attend = Callable[[Tensor, Pair, Tensor], Tensor]  # of a query, a cache, and which keys are tokens
STATISTIC_TRIALS = 32  # a wrong order changes about every other fp32 statistic


def empty_pages(like: Pages, slots: int) -> Pages:
    keys, values = (x.new_zeros(ceil_div(slots, PAGE), *x.shape[1:]) for x in like[:2])
    return _where_they_lie(keys, values)


def _where_they_lie(keys: Tensor, values: Tensor) -> Pages:
    return Pages(keys, values, torch.tensor([keys.data_ptr(), len(keys)], device=keys.device))


def as_layer(cache: Pair, allowed: Tensor) -> Layer:
    """A cache whose rows and heads all have the same data, in pages."""
    (rows, length), missing = allowed.shape, -allowed.shape[1] % PAGE
    keys, values = (
        pad(x[0, 0], (0, 0, 0, missing)).unflatten(0, (-1, 1, PAGE)).expand(-1, x.shape[1], -1, -1)
        for x in cache
    )
    numbers = functools.partial(torch.arange, dtype=torch.int32, device=allowed.device)
    holes = (pad(~allowed, (0, missing)).view(-1, PAGE).int() << numbers(PAGE)).sum(1).int()
    spans = holes.new_tensor([[0], [0], [length], [length]]).repeat(1, rows)
    spans[0] = numbers(rows) * len(keys)
    found = Rows(numbers(len(keys)).repeat(rows), holes, spans, holes, None, length)
    return Layer(_where_they_lie(keys, values), found, None)


def same_attention(ours: Attend, options: AttentionOptions, like: Tensor, whole: Pair) -> bool:
    """For the shapes of `like` and `whole`. All heads share their data, so the trial is small."""
    normal, (rows, _, length, _) = seeded_normal(like.dtype, like.device), whole[0].shape
    query, tokens = normal(like.shape), like.shape[2]
    keys, values = (normal(1, 1, length, part.shape[3]) for part in whole)

    def agree_where(allowed: Tensor) -> bool:
        cache = keys.expand_as(whole[0]), values.expand_as(whole[1])
        if tokens == 1:
            theirs = attending.eager_token(options, query, cache, Window(allowed))
        else:
            causal = Causal(allowed.int(), length - tokens, length, length)
            theirs = attending.eager_prompt(options, query, cache, causal)
        found = ours(query, cache, allowed)
        return found.dtype == theirs.dtype and torch.equal(found, theirs)

    some = normal(rows, length) > -1
    some[:, -1] = True  # as a row of the engine always has a key
    if not agree_where(some):
        return False
    everything = torch.ones_like(some)
    cancel_along(2, keys, values)  # shows the order of the sum over keys
    if not agree_where(everything):
        return False
    # Large channels that cancel leave rounding errors as big as ordinary scores.
    cancel_along(3, query.mul_(512), keys.mul_(512))
    return agree_where(everything) and _same_softmax(options, query, length)


def same_products(sample: Tensor, query: Tensor, value_dim: int, length: int) -> bool:
    """Whether cuBLAS sums both of attention's products for `query` as it does for a `sample` of it.

    All heads share their operands and their scores, so this takes one head's square.
    """
    normal = seeded_normal(query.dtype, query.device)

    def product(like: Tensor, left: Tensor, right: Tensor, shared: bool) -> Tensor:
        heads, tokens = like.shape[:2].numel(), like.shape[2]
        rows = left.repeat(ceil_div(tokens, len(left)), 1)[:tokens]
        out = rows.new_empty(1 if shared else heads, tokens, right.shape[1])
        torch.bmm(*(x.expand(heads, -1, -1) for x in (rows, right)), out=out.expand(heads, -1, -1))
        return out

    def same(depth: int, width: int, is_scores: bool) -> bool:
        left, right = normal(sample.shape[2], depth), normal(width, depth)
        cancel_along(1, left, right)
        right = right.T if is_scores else right.T.contiguous()
        expected, found = (product(like, left, right, is_scores) for like in (sample, query))
        repeats, rest = divmod(query.shape[2], len(left))
        whole = found[:, : repeats * len(left)].unflatten(1, (repeats, -1))
        last = found[:, repeats * len(left) :]
        return bool((whole == expected[0]).all() & (last == expected[0, :rest]).all())

    try:
        return same(query.shape[3], length, True) and same(length, value_dim, False)
    except torch.OutOfMemoryError:  # then eager attention has no bits to match
        return True


def _same_softmax(options: AttentionOptions, like: Tensor, length: int) -> bool:
    normal, sinks = seeded_normal(like.dtype, like.device), options.sinks
    heads, padded = like.shape[1], ceil_div(length, 64) * 64
    # A softmax in 16 bits hides its sum, which then takes millions of weights to tell.
    in_16_bits = options.round_shifted and (sinks is None or sinks.itemsize == 2)
    rows = ceil_div(2**21, heads * length) if in_16_bits else ceil_div(STATISTIC_TRIALS, heads)
    weights = like.new_empty(rows, heads, padded, dtype=torch.float32)
    for _ in range(STATISTIC_TRIALS if in_16_bits else 1):
        scores = normal(weights.shape)
        scores[..., length:] = -torch.inf
        softmax_op.run(Softmax(scores, sinks, weights, length, round_shifted=in_16_bits))
        last = [] if sinks is None else [sinks[:, None].expand(rows, -1, -1)]
        logits = torch.cat([scores[..., :length], *last], -1)
        if in_16_bits:
            expected = (logits - logits.amax(-1, keepdim=True)).softmax(-1)
        else:
            expected = logits.softmax(-1, dtype=torch.float32)
        if not torch.equal(weights[..., :length].to(expected.dtype), expected[..., :length]):
            return False
    return True
