"""What a transformers model asks of its attention, and a refusal of all that we do not know."""

from typing import Any

import torch

Tensor = torch.Tensor
SURVEY = "survey_for_paged_decode_attn"  # the attention that `windows_of` needs the model to have
_TOKENS = 4
_UNDERSTOOD = frozenset({
    # The kernel's options. A layer's window is its mask's, if it asks for one.
    "scaling", "softcap", "s_aux", "is_causal", "sliding_window",
    # The manager's description of the step.
    "cache", "cu_seq_lens_q", "cu_seq_lens_k", "read_index", "write_index", "max_seqlen_q",
    "max_seqlen_k", "max_length_q", "max_length_k",
    # Meant for other parts of the model.
    "position_ids", "cache_position", "use_cache", "logits_indices", "logits_processor_args",
    "logits_to_keep", "return_dict", "output_attentions", "output_hidden_states",
    "output_router_logits",
})  # fmt: skip


def require_understood(mask: Tensor | None, given: dict[str, Any]) -> None:
    if mask is not None:
        raise ValueError("the model's attention passes a mask of its own, which the kernel lacks")
    if given.get("is_causal") is False:
        raise ValueError("the model's attention passes is_causal=False; expected a causal one")
    for name in given.keys() - _UNDERSTOOD:
        if isinstance(given[name], Tensor) or given[name]:
            raise ValueError(f"the model's attention passes {name}, which the kernel lacks")


def windows_of(model: Any) -> dict[int, int | None]:
    """Each layer's window, from a pass over a few tokens.

    A step has no masks, so only such a pass shows those that the model would ask for.
    """
    windows: dict[int, int | None] = {}
    tokens = torch.zeros(1, _TOKENS, dtype=torch.long, device=model.device)
    with torch.no_grad():
        model(input_ids=tokens, use_cache=False, found_windows=windows)
    if not windows:
        raise ValueError("the model has no attention that can be replaced")
    return windows


def survey_mask(*, local_size: int | None = None, use_vmap: bool = False, **given: Any) -> Tensor:
    """The mask that the model asks for, marked with its window or with why it is not served."""
    from transformers.masking_utils import sdpa_mask

    given.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask = sdpa_mask(**given, local_size=local_size, use_vmap=use_vmap)
    causal = torch.ones_like(mask).tril().triu(1 - (local_size or _TOKENS))
    kind = None
    if not torch.equal(mask, causal):
        kind = "a mask that is not causal"
    elif use_vmap:  # which transformers sets for a mask function of the model's
        kind = "a mask with an overlay"
    elif local_size and local_size == getattr(given["config"], "attention_chunk_size", None):
        kind = "a chunked mask"
    vars(mask).update(asked_window=local_size, unserved_kind=kind)
    return mask


def survey_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    found_windows: dict[int, int | None] | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    index = getattr(module, "layer_idx", None)
    if found_windows is None or index is None:
        raise ValueError(f"{type(module).__name__} has no layer_idx, or loses the model's keywords")
    if index in found_windows:
        raise ValueError(f"layer {index} attends twice; expected once, as it has one cache")
    if attention_mask is not None and hasattr(attention_mask, "asked_window"):
        marks = vars(attention_mask)
        if marks["unserved_kind"]:
            raise ValueError(f"layer {index} has {marks['unserved_kind']}, which the kernel lacks")
        require_understood(None, given)
        found_windows[index] = marks["asked_window"]
    else:
        require_understood(
            attention_mask, {"is_causal": getattr(module, "is_causal", True), **given}
        )
        found_windows[index] = given.get("sliding_window")
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
