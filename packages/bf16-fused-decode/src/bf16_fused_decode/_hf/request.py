"""Reading what transformers hands to a decoding loop."""

from typing import Any

import torch

from .._compat import caches, compat
from .._compat.request import Request, Unsupported
from .support import why_call_unsupported, why_restart_unsupported

Tensor = torch.Tensor


def read_request(
    model: Any, input_ids: Tensor, settings: Any, inputs: dict[str, Any], may_change_model: bool
) -> Request:
    """It raises `Unsupported` for a call that no runner serves."""
    cache = inputs.pop(name := compat.cache_name(model), None)
    if cause := why_call_unsupported(settings, cache, inputs) or caches.why_kind_unsupported(cache):
        raise Unsupported(cause)
    if len(input_ids) == 0:
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; expected one row or more")
    past = caches.tokens_in(cache)
    fed = _tokens_to_feed(settings, input_ids, past, inputs)
    request = Request(input_ids, settings, inputs, name, cache, past, fed, may_change_model)
    if cause := why_restart_unsupported(model, request):
        raise Unsupported(cause)
    return request


def _tokens_to_feed(settings: Any, input_ids: Tensor, past: int, inputs: dict[str, Any]) -> int:
    """A prompt may repeat what the cache holds, which its mask then tells."""
    embeddings = inputs.get("inputs_embeds")
    masked = compat.mask_length(settings, inputs.get("attention_mask"))
    given = (input_ids if embeddings is None else embeddings).shape[1]
    fed = given - past if masked == given or embeddings is not None else given
    if fed < 1 or masked != past + fed:
        raise Unsupported(
            f"the cache's {past} tokens and the prompt's {given} do not fit a mask of {masked}"
        )
    if settings.prefill_chunk_size and (past or embeddings is not None):
        raise Unsupported("prefill_chunk_size is supported only for token ids and an empty cache")
    return fed
