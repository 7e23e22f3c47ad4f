"""Each layer's window, as the model's own masks have it.

A layer's attributes, its config and its cache each name a window too, and they may all disagree.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from . import compat
from .modules import shallow_copy

Tensor = torch.Tensor
Windows = list[int | None]  # None for a layer that sees its whole text
_NAME = "bf16_fused_decode_windows"
_FAR = 1 << 30
_NO_WINDOW, _OTHER_MASK = 0, -1


def windows_of(original: Any, static_cache: bool = False) -> Windows | None:
    """Of a fused family's decoder: in a forward pass, or in `generate` with a static cache.

    None if some mask is not causal, with or without a window.
    """
    from transformers import AttentionMaskInterface
    from transformers.masking_utils import create_masks_for_generate

    AttentionMaskInterface.register(_NAME, _window_as_mask)
    decoder, found = shallow_copy(original), list[int]()

    def layer(states: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
        found.append(int(attention_mask))
        return states

    for name, _ in original.named_children():
        delattr(decoder, name)
    decoder.layers = [layer] * len(original.layers)
    decoder.rotary_emb = decoder.norm = lambda states, *_, **__: states
    decoder.config = copy.copy(decoder.config)
    compat.use_attention(decoder.config, _NAME)
    token = torch.zeros(1, 1, 1, device="cpu")
    given = None
    if static_cache and getattr(decoder.config, "sliding_window", None):  # even a Llama then slides
        masks = create_masks_for_generate(decoder.config, token, None, None)
        given = masks if isinstance(masks, Tensor) else None  # those by kind are the model's own
    type(decoder).forward(decoder, inputs_embeds=token, attention_mask=given, use_cache=False)
    return None if _OTHER_MASK in found else [window or None for window in found]


def _window_as_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Tensor:
    """A function of transformers' mask interface. It has four axes, so it reaches the layer as it is."""
    window = local_size or _FAR
    # A chunk looks like a window from its last query alone.
    queries = torch.tensor([[_FAR], [_FAR + 1]], device="cpu")
    keys = queries - queries.new_tensor([-1, 0, window - 1, window])
    causal = (
        mask_function(0, 0, queries, keys).tolist() == [[False, True, True, not local_size]] * 2
    )
    return queries.new_full((1, 1, 1, 1), (local_size or _NO_WINDOW) if causal else _OTHER_MASK)


def windows_kept(cache: Any) -> Windows:
    """How many of its latest keys each layer of a cache shows to a new token."""
    return [
        getattr(layer, "max_cache_len", None) or layer.sliding_window if layer.is_sliding else None
        for layer in cache.layers
    ]


def require_visible_keys(cache: Any, windows: Windows, tokens: int) -> None:
    """For a token that follows so many in the cache."""
    for index, (kept, window) in enumerate(zip(windows_kept(cache), windows, strict=False)):
        if kept is not None and kept <= tokens and (window is None or kept < window):
            raise ValueError(
                f"layer {index} of the cache keeps {kept} keys, but the model's mask shows "
                f"{window or 'all'}; expected a longer cache, or a config that names no other window"
            )
