"""The start of an invariant pass: its texts are found, and go to the layers in place of their masks."""

import inspect
from typing import Any

import torch

from ..._compat import caches, compat
from ..._compat.masks import require_visible_keys, windows_of
from ..._compat.modules import View, stand_in
from ..._ops.chained_linear import DTYPE
from . import attention
from .inputs import packed_texts, require_understood, text_positions, without_token_types
from .orders import in_fixed_orders, ours
from .texts import Step, Texts, find_texts

Tensor = torch.Tensor
# Each layer gets the pass's `Texts` by this keyword too, for a module that mixes tokens with no mask.
TEXTS = "invariant_texts"
_LAYOUT = "invariant_layout"  # the caller's mask and positions, on their way through a wrapper
_LAYOUT_NAMES = "attention_mask", "position_ids"


def wrapper(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A model around the decoder, which would add images to the text."""
    keywords = _named(module, arguments, keywords)
    if _LAYOUT not in keywords:
        require_understood(keywords := without_token_types(keywords))
        keywords[_LAYOUT] = {name: keywords.get(name) for name in _LAYOUT_NAMES}
    like = _tokens(keywords)
    # It makes no positions if it gets some, and no mask if it gets one with four axes.
    unused = torch.zeros(like.shape[:2], dtype=torch.long, device=like.device)
    keywords.update(attention_mask=unused[:, None, None], position_ids=unused)
    with torch.autocast(like.device.type, enabled=False):
        return type(module).forward(module, **keywords)


def decode(decoder: Any, fused: bool, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A `fused` family's sums all lie in modules that have a forward pass of ours."""
    attention.register()
    keywords = _named(decoder, arguments, keywords)
    if _LAYOUT in keywords:
        keywords.update(keywords.pop(_LAYOUT))
    else:
        require_understood(keywords)
    like = _tokens(keywords)
    texts = _lay_out(decoder, fused, like, keywords)
    if keywords.get("inputs_embeds") is not None:
        keywords["inputs_embeds"] = keywords["inputs_embeds"].to(DTYPE)
    changes = {"config": attention.routed(decoder.config, texts)}
    if hasattr(decoder, "embed_tokens"):
        changes["embed_tokens"] = _Rounded(decoder.embed_tokens)
    if hasattr(decoder, "first_kv_shared_layer_idx"):  # from which on it would drop tokens
        changes["first_kv_shared_layer_idx"] = None
    routed = stand_in(decoder, **changes)
    before = dict(vars(routed))
    with torch.autocast(like.device.type, enabled=False):
        forward = type(decoder).forward if fused else in_fixed_orders
        output = forward(routed, **keywords, **{TEXTS: texts})
    # transformers notes there that it has added its hooks.
    vars(decoder).update({name: x for name, x in vars(routed).items() if x is not before.get(name)})
    return output


class _Rounded(View):
    """A trainer's hook may widen the embeddings again."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._original(*arguments, **keywords).to(DTYPE)


def _named(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    if not arguments:
        return keywords
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict(zip(names, arguments, strict=False), **keywords)


def _tokens(keywords: dict[str, Any]) -> Tensor:
    tokens, embeddings = map(keywords.get, ("input_ids", "inputs_embeds"))
    if (like := embeddings if tokens is None else tokens) is None:
        raise ValueError("got neither input_ids nor inputs_embeds; expected one")
    return like


@ours
def _lay_out(decoder: Any, fused: bool, like: Tensor, keywords: dict[str, Any]) -> Texts | Step:
    """It gives `keywords` each token's position in its text."""
    mask, positions = keywords.get("attention_mask"), text_positions(keywords.get("position_ids"))
    if mask is None or isinstance(mask, Step):
        # With no mask, transformers would look for packed texts itself.
        keywords["attention_mask"] = torch.ones(
            like.shape[:2], dtype=torch.bool, device=like.device
        )
    if isinstance(mask, Step):
        keywords["position_ids"] = mask.lengths[:, None].long() - 1
        return mask
    if (cache := compat.given_cache(keywords)) is not None and not hasattr(cache, "layers"):
        raise ValueError(
            f"the cache is a {type(cache).__name__}; the invariant mode expects one with layers. "
            "For continuous batching, call generate_batch"
        )
    past = 0 if cache is None else caches.tokens_in(cache)
    if past and fused and (windows := windows_of(decoder)):  # before the cache is changed
        require_visible_keys(cache, windows, past)
    packed = packed_texts(like, past, keywords)
    texts = find_texts(like, past, mask, positions, packed)
    # Whole rows keep the model's own positions, so that the proof can hold ours to those.
    if past or any(given is not None for given in (mask, positions, packed)):
        keywords["position_ids"] = texts.positions
    return texts
