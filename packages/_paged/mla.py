"""`mla_attention` and `sparse_mla_attention`."""

from typing import Any

import torch

from .._runtime.arguments import Scale, finite, require_tensor
from .call import Attention
from .latent import LatentQuery, latent_views
from .options import run_with

Tensor = torch.Tensor
# What the caller knows the fields of the shared call as, for its errors.
_NAMES = {
    **dict.fromkeys(("key_cache", "value_cache"), "cache"),
    **dict.fromkeys(("k_scale", "v_scale"), "cache_scale"),
    "rope_query": "query[1]",
}
_SPARSE_NAMES = {**_NAMES, "block_table": "slots", "seq_lens": "slot_counts"}


def mla_attention(
    query: LatentQuery,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    layout: str = "flat",
    cache_scale: Scale | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention of all heads over one paged cache of latents, which are keys and values at once.

    Args:
        query: `[..., H, latent + rope]` in any of `paged_decode_attention`'s three shapes, or a
            pair of its two parts.
        cache: `[pages, page_size, row]`.
        block_table: `[B, width]` page ids.
        seq_lens: `[B]` keys in each row, the new tokens included.
        scale: Multiplies the scores. It follows from the model's heads, not from the latent.
        layout: "flat", in the query's dtype or FP8; or "tiled", with rows of 656 or 528 bytes.
        cache_scale: Of a flat cache; real = stored x scale. A float or an fp32 scalar tensor.
        out: Receives the output, `[..., H, latent]`.
        **options: `paged_decode_attention`'s other keywords.
    """
    call = _call(query, cache, block_table, seq_lens, scale, layout, cache_scale, out)
    return _run(call, k_scale=cache_scale, v_scale=cache_scale, **options)


def sparse_mla_attention(
    query: LatentQuery,
    cache: Tensor,
    slots: Tensor,
    *,
    scale: float,
    layout: str = "flat",
    cache_scale: Scale | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    validate: bool = False,
    out: Tensor | None = None,
    slot_counts: Tensor | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`mla_attention` in which each token, of decode or of prefill, lists the keys that it sees.

    Args:
        query: `[tokens, H, latent + rope]`, or a pair of its two parts.
        cache: `[pages, page_size, row]`.
        slots: `[tokens, topk]`, each `page * page_size + offset`, in any order. -1 is skipped, and
            any other slot outside the cache gives NaN in its token.
        scale: Multiplies the scores.
        layout: As for `mla_attention`.
        cache_scale: The same.
        sinks: `[H]` logits that join the softmax's denominator.
        return_lse: Also return the fp32 log-sum-exp of each query's scores.
        validate: Sync, and raise for a bad slot in place of giving NaN.
        out: Receives the output, `[tokens, H, latent]`.
        slot_counts: `[tokens]`; only so many of a token's slots count, and cost time.
        batch_invariant: Make a token's bits depend only on its query and its list of keys.
    """
    call = _call(query, cache, slots, slot_counts, scale, layout, cache_scale, out)
    require_tensor("query", call.query, 3)
    require_tensor("slots", slots, 2)
    call.sparse = True
    return _run(
        call, k_scale=cache_scale, v_scale=cache_scale, sinks=sinks, return_lse=return_lse,
        validate=validate, batch_invariant=batch_invariant,
    )  # fmt: skip


def _run(call: Attention[Tensor], **options: Any) -> Any:
    try:
        return run_with(call, **options)
    except (TypeError, ValueError) as error:
        message = str(error)
        for field, name in (_SPARSE_NAMES if call.sparse else _NAMES).items():
            message = message.replace(field, name)
        error.args = (message,)
        raise


def _call(
    query: LatentQuery,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor | None,
    scale: float,
    layout: str,
    cache_scale: Scale | None,
    out: Tensor | None,
) -> Attention[Tensor]:
    main, rope, keys, values = latent_views(query, cache, layout, cache_scale)
    if out is None:
        out = main.new_empty(size=(*main.shape[:-1], values.shape[3]))
    call = Attention(
        query=main, key_cache=keys, value_cache=values, block_table=table, seq_lens=lengths,
        out=out, scale=finite("scale", scale),
    )  # fmt: skip
    call.rope_query, call.layout = rope, layout
    return call
