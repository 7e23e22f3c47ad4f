"""Trials of the attention kernels against a model's own code, on data that shows each sum's order."""

from collections.abc import Callable

import torch

from .._orders.cancelling import cancel_along, seeded_normal
from .._runtime.integers import ceil_div
from .._softmax_op import Softmax, softmax_op
from .attending import Causal, Pair, Recipe, Window

Tensor = torch.Tensor
# Says whether both ways agree on a query, a cache, and what the query may read.
Agreement = Callable[[Tensor, Pair, Window | Causal], bool]
STATISTIC_TRIALS = 32  # a wrong order changes about every other fp32 statistic


def same_attention(
    agree: Agreement, recipe: Recipe, like: Tensor, cache: Pair, reach: Window | Causal
) -> bool:
    """The trial's cache has `reach.length` keys, however many `cache` stores."""
    normal, (rows, _, tokens, _), length = (
        seeded_normal(like.dtype, like.device),
        like.shape,
        reach.length,
    )
    # Where the real cache is shorter, all heads share their data, so that the trial is no larger.
    distinct = (rows, cache[0].shape[1]) if cache[0].shape[2] == length else (1, 1)
    query = normal(like.shape)
    keys, values = (normal(*distinct, length, part.shape[3]) for part in cache)

    def agree_where(allowed: Tensor) -> bool:
        whole = rows, cache[0].shape[1], -1, -1
        if isinstance(reach, Window):
            trial: Window | Causal = Window(allowed, length, None, reach.rotation)
        else:
            trial = Causal(allowed.int(), length - tokens, length, length)
        return agree(query, (keys.expand(whole), values.expand(whole)), trial)

    some = normal(rows, length) > -1
    if not agree_where(some):
        return False
    everything = torch.ones_like(some)
    cancel_along(2, keys, values)  # shows the order of the sum over keys
    if not agree_where(everything):
        return False
    # Large channels that cancel leave rounding errors as big as ordinary scores.
    cancel_along(3, query.mul_(512), keys.mul_(512))
    return agree_where(everything) and _same_softmax(recipe, query, length)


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


def _same_softmax(recipe: Recipe, like: Tensor, length: int) -> bool:
    normal, sinks = seeded_normal(like.dtype, like.device), recipe.sinks
    heads, padded = like.shape[1], ceil_div(length, 64) * 64
    # A softmax in 16 bits hides its sum, which then takes millions of weights to tell.
    in_16_bits = recipe.round_shifted and (sinks is None or sinks.itemsize == 2)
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
