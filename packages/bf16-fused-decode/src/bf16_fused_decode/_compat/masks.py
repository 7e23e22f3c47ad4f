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

    None if some mask is not causal, with or without a window. A layer with no mask has no window.
    """
    from transformers import AttentionMaskInterface
    from transformers.masking_utils import create_masks_for_generate

    AttentionMaskInterface.register(_NAME, _window_as_mask)
    decoder, found = shallow_copy(original), list[int]()

    def layer(states: Tensor, *_: Any, attention_mask: Tensor | None, **__: Any) -> Tensor:
        found.append(_NO_WINDOW if attention_mask is None else int(attention_mask))
        return states

    for name, _ in original.named_children():
        delattr(decoder, name)
    decoder.layers = [layer] * len(original.layers)
    decoder.rotary_emb = decoder.norm = lambda states, *_, **__: states
    decoder.hidden_size_per_layer_input = 0  # Gemma 4's layers then get no embeddings of their own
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
    window = (local_size or _NO_WINDOW) if is_causal(mask_function, local_size) else _OTHER_MASK
    return torch.full((1, 1, 1, 1), window, device="cpu")


def is_causal(mask_function: Callable[..., Tensor], window: int | None) -> bool:
    """Whether a query sees exactly the latest `window` keys, or all up to its own."""
    # A chunk looks like a window from its last query alone.
    queries, reach = torch.tensor([[_FAR], [_FAR + 1]], device="cpu"), window or _FAR
    keys = queries - queries.new_tensor([-1, 0, reach - 1, reach])
    try:
        with _WithoutLookUps():
            return (
                mask_function(0, 0, queries, keys).tolist() == [[False, True, True, not window]] * 2
            )
    except IndexError:
        return False


class _WithoutLookUps(torch.overrides.TorchFunctionMode):
    """A mask that looks tokens up is no plain one. On a card, a far index would end the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            raise IndexError
        return func(*args, **(kwargs or {}))


def windows_kept(cache: Any) -> Windows:
    """How many of its latest keys each layer of a cache shows to a new token."""
    return [
        getattr(layer, "max_cache_len", None) or layer.sliding_window
        if getattr(layer, "is_sliding", False)
        else None
        for layer in cache.layers
    ]


def require_visible_keys(cache: Any, windows: Windows, tokens: int) -> None:
    """For a token that follows so many in the cache."""
    for index, (kept, window) in enumerate(zip(windows_kept(cache), windows, strict=False)):
        if kept is not None and kept <= tokens:
            require_window(f"layer {index} of the cache", kept, window)


def require_window(layer: str, kept: int, window: int | None) -> None:
    """Of a layer that drops all but so many keys."""
    if window is None or kept < window:
        raise ValueError(
            f"{layer} keeps {kept} keys, but the model's mask shows {window or 'all'}; "
            "expected a longer cache, or a config that names no other window"
        )
