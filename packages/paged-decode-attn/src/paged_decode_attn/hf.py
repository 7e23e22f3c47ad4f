"""A back end for transformers' continuous batching. transformers is imported only when used."""

import functools
from typing import Any, TypeVar

import torch

from ._runtime.spec import HALF_DTYPES
from ._runtime.wrappers import unwrapped
from .append import append_kv
from .attention import paged_decode_attention
from .merge import merge_states

Model = TypeVar("Model")
Tensor = torch.Tensor
IMPLEMENTATION = "paged|paged_decode_attn"
# Arguments by which a model would change its attention in a way that the kernel lacks.
_UNSUPPORTED = ("dropout", "position_bias", "head_mask", "alibi", "attention_chunk_size")


def enable(model: Model) -> Model:
    """Make `model.generate_batch` and its managers use our kernels. Other calls stay as they are."""
    import transformers

    # The back end reads the private layout of transformers' cache, which later versions change.
    if not transformers.__version__.startswith("5.17."):
        raise RuntimeError(f"transformers is {transformers.__version__}; hf.enable expects 5.17")

    target = unwrapped(model)
    if not hasattr(target, "init_continuous_batching") or not target.is_backend_compatible():
        raise TypeError(
            f"model is a {type(model).__name__}; expected a generative transformers model "
            "whose attention back end can be replaced"
        )
    if target.dtype not in HALF_DTYPES:
        raise TypeError(f"model has dtype {target.dtype}; expected torch.bfloat16 or torch.float16")
    if "chunked_attention" in (getattr(target.config, "layer_types", None) or ()):
        raise ValueError("model has chunked attention layers; expected full or sliding ones")
    transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
    target.init_continuous_batching = functools.partial(_init_continuous_batching, target)
    return model


def disable(model: Model) -> Model:
    """Undo `enable` for managers made from now on."""
    vars(unwrapped(model)).pop("init_continuous_batching", None)
    return model


def _init_continuous_batching(model: Any, *arguments: Any, **keywords: Any) -> Any:
    usual = model.config._attn_implementation
    model.set_attn_implementation(IMPLEMENTATION)
    try:
        manager = type(model).init_continuous_batching(model, *arguments, **keywords)
    except BaseException:
        model.set_attn_implementation(usual)
        raise
    if usual != IMPLEMENTATION:
        manager._original_attn_impl = usual  # which the manager puts back when it stops
    return manager


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cache: Any = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """The inputs are `[1, heads, tokens, D]`. The cache is a pool with pages of one token."""
    if cache is None:
        raise ValueError("the model was called directly while its continuous batching manager runs")
    for name in _UNSUPPORTED:
        if isinstance(given.get(name), Tensor) or given.get(name):
            raise ValueError(f"the model's attention passes {name}, which the kernel lacks")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    group, place = cache.layer_index_to_group_indices[module.layer_idx]
    pool = cache.key_cache[place][:, None], cache.value_cache[place][:, None]
    read_index, slots = given["read_index"][group], given["write_index"][group]
    window = cache.sliding_windows[module.layer_idx]
    sliding = window != 1  # transformers' mark for a full layer
    query_bounds, key_bounds = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
    if isinstance(key_bounds, dict):
        key_bounds = key_bounds["sliding_attention" if sliding else "full_attention"]
    attend = functools.partial(
        paged_decode_attention,
        query,
        cu_seqlens_q=query_bounds,
        scale=given.get("scaling"),
        softcap=given.get("softcap"),
        window=window if sliding else None,
    )
    sinks = given.get("s_aux")

    if len(read_index) and not sliding:
        lengths = key_bounds.diff()  # first, so that attention starts while the append runs
        append_kv(key, value, *pool, slots)
        return attend(*pool, read_index, lengths, page_indptr=key_bounds, sinks=sinks)[None], None

    # The new tokens as a pool of their own: either nothing is cached, or they are about to
    # overwrite keys of a ring that the first of them still see.
    new_lengths, in_order = query_bounds.diff(), torch.arange(len(query), device=query.device)
    result, lse = attend(
        key[:, None], value[:, None], in_order, new_lengths,
        page_indptr=query_bounds, sinks=sinks, return_lse=True,
    )  # fmt: skip
    if len(read_index):
        past, past_lse = attend(
            *pool, read_index, key_bounds.diff() - new_lengths,
            page_indptr=key_bounds, new_tokens_cached=False, return_lse=True,
        )  # fmt: skip
        result, _ = merge_states((result, past), (lse, past_lse))
    append_kv(key, value, *pool, slots)
    return result[None], None
