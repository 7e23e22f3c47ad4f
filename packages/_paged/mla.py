"""`mla_attention` and `sparse_mla_attention`."""

from typing import Any

import torch

from .._runtime.arguments import Scale, finite, require_choice, require_tensor
from .._runtime.operator import require_memory
from .call import Attention
from .latent import DENSE_LAYOUTS, SPARSE_LAYOUTS, LatentQuery, latent_views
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
    require_choice("layout", layout, DENSE_LAYOUTS)
    call = latent_call(query, cache, block_table, seq_lens, scale, layout, cache_scale, out)
    return run_latent(call, k_scale=cache_scale, v_scale=cache_scale, **options)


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
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_slot_counts: Tensor | None = None,
    extra_layout: str | None = None,
) -> Any:
    """`mla_attention` in which each token, of decode or of prefill, lists the keys that it sees.

    Args:
        query: `[tokens, H, latent + rope]`, or a pair of its two parts.
        cache: `[pages, page_size, row]`.
        slots: `[tokens, topk]`, each `page * page_size + offset`, in any order. -1 is skipped, and
            any other slot outside the cache gives NaN in its token.
        scale: Multiplies the scores.
        layout: As for `mla_attention`; or "v4" or "v4.1", for DeepSeek's rows of 584 and 528 bytes.
            Their query has 512 channels, the rope among them.
        cache_scale: As for `mla_attention`.
        sinks: `[H]` logits that join the softmax's denominator.
        return_lse: Also return the fp32 log-sum-exp of each query's scores.
        validate: Sync, and raise for a bad slot in place of giving NaN.
        out: Receives the output, `[tokens, H, latent]`.
        slot_counts: `[tokens]`; only so many of a token's slots count, and cost time.
        batch_invariant: Make a token's bits depend only on its query and its list of keys.
        extra_cache: A second cache beside a "v4" or "v4.1" one, with any page size. One softmax
            spans both.
        extra_slots: `[tokens, extra topk]`, as `slots` and of their dtype, in the extra cache.
        extra_slot_counts: As `slot_counts`, for those.
        extra_layout: `layout` by default. Beside "v4.1" it may be "v4.1-fp4".
    """
    call = latent_call(query, cache, slots, slot_counts, scale, layout, cache_scale, out)
    make_sparse(call, extra_cache, extra_slots, extra_slot_counts, extra_layout)
    return run_latent(
        call, k_scale=cache_scale, v_scale=cache_scale, sinks=sinks, return_lse=return_lse,
        validate=validate, batch_invariant=batch_invariant,
    )  # fmt: skip


def make_sparse(
    call: Attention[Tensor],
    extra_cache: Tensor | None = None,
    slots: Tensor | None = None,
    counts: Tensor | None = None,
    layout: str | None = None,
) -> None:
    """The call's table lists slots. The other arguments are its extra cache's."""
    require_tensor("query", call.query, 3)
    require_tensor("slots", call.block_table, 2)
    call.sparse = True
    if extra_cache is None:
        if slots is not None or counts is not None or layout is not None:
            raise ValueError(
                "extra_cache is None; expected one, as it has slots, counts or a layout"
            )
        return
    if not SPARSE_LAYOUTS[call.layout]:
        raise ValueError(f'layout is {call.layout!r}; extra_cache expects "v4" or "v4.1"')
    require_tensor("extra_cache", extra_cache, 3)
    require_memory("extra_cache", extra_cache)
    require_tensor("extra_slots", slots, 2)
    call.extra_layout = call.layout if layout is None else layout
    require_choice("extra_layout", call.extra_layout, SPARSE_LAYOUTS[call.layout])
    call.extra_cache, call.extra_slots, call.extra_counts = extra_cache.unsqueeze(2), slots, counts


def run_latent(call: Attention[Tensor], **options: Any) -> Any:
    try:
        return run_with(call, **options)
    except (TypeError, ValueError) as error:
        message = str(error)
        for field, name in (_SPARSE_NAMES if call.sparse else _NAMES).items():
            message = message.replace(field, name)
        error.args = (message,)
        raise


def latent_call(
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
