"""The inputs of a forward pass that the invariant mode understands. Any other might change attention."""

from typing import Any

import torch

Tensor = torch.Tensor
_FOLLOWED = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "past_key_values"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "is_causal"),
}
_WITHOUT_EFFECT = {
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits"),
    *("output_attentions", "max_length_q", "max_length_k", "cache_position", "token_type_ids"),
    *("logits_to_keep", "vision_feature_layer", "vision_feature_select_strategy"),
    *("labels", "shift_labels", "ignore_index", "num_items_in_batch"),  # the loss's
}
KNOWN_INPUTS = _FOLLOWED | _WITHOUT_EFFECT
MARKS_OF_IMAGES = "token_type_ids", "mm_token_type_ids"


def given_names(inputs: dict[str, Any]) -> list[str]:
    """`generate` passes an empty dict for the images that it did not get."""
    return [name for name, x in inputs.items() if not (x is None or (type(x) is dict and not x))]


def without_token_types(inputs: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal model, whose processor gives these for plain text too."""
    for name in MARKS_OF_IMAGES:
        if inputs.get(name) is not None and inputs[name].any():
            raise ValueError(f"{name} marks an image or a sound; the invariant mode expects text")
    return {name: value for name, value in inputs.items() if name not in MARKS_OF_IMAGES}


def text_positions(positions: Tensor | None) -> Tensor | None:
    """A multimodal model has several kinds of positions, which are equal for text."""
    if positions is None or positions.dim() < 3:
        return positions
    if (positions != positions[0]).any():
        raise ValueError("position_ids differ among their kinds; the invariant mode expects text")
    return positions[0]


def require_understood(inputs: dict[str, Any]) -> None:
    given = set(given_names(inputs))
    if unknown := sorted(given - KNOWN_INPUTS):
        raise ValueError(f"the invariant mode does not know {', '.join(unknown)}; leave it out")
    if "is_causal" in given and not inputs["is_causal"]:
        raise ValueError("is_causal is False; the invariant mode expects causal attention")


def packed_texts(like: Tensor, past: int, inputs: dict[str, Any]) -> Tensor | None:
    """`[B, T]` on the CPU, equal within a packed text and not across its ends, if the call has bounds."""
    bounds, key_bounds, numbers = map(inputs.get, ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"))
    shape = like.shape[:2]
    if key_bounds is not None and (bounds is None or key_bounds.tolist() != bounds.tolist()):
        raise ValueError("the invariant mode expects cu_seq_lens_k to equal cu_seq_lens_q")
    if past and not (bounds is None and numbers is None):
        raise ValueError("the invariant mode expects an empty cache with cu_seq_lens_q or seq_idx")
    if numbers is not None and numbers.shape != shape:
        raise ValueError(f"seq_idx has shape {list(numbers.shape)}; expected {list(shape)}")
    if bounds is None:
        return None if numbers is None else numbers.cpu()
    edges, tokens = bounds.tolist(), shape.numel()
    row_edges = set(range(0, tokens + 1, shape[1]))
    if bounds.dim() != 1 or not row_edges <= set(edges) or edges != sorted(edges):
        raise ValueError(f"cu_seq_lens_q is {edges}; expected it to ascend through each row's ends")
    if (edges[0], edges[-1]) != (0, tokens):
        raise ValueError(f"cu_seq_lens_q is {edges}; expected it to go from 0 to {tokens}")
    texts = torch.repeat_interleave(bounds.cpu().diff()).view(shape)
    if numbers is not None and not torch.equal(texts.diff() != 0, numbers.cpu().diff() != 0):
        raise ValueError(
            "the invariant mode expects seq_idx and cu_seq_lens_q to mark the same texts"
        )
    return texts
