"""A tiny call that shows whether a model works with a static cache at all."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._compat import caches, compat
from .._compat.attention_hook import attention_through
from .._model.attending import AttentionOptions
from . import static_cache
from .substitutes import attention_configs

_PROMPT, _NEW, _LENGTH = 6, 4, 64
_HELD = _PROMPT + _NEW - 1
# Between rounding, which differs with the cache, and attending to the wrong keys.
_MOST_DIFFERENCE = 0.1
# Only transformers' code runs under these, and a model has no other way to say that it cannot.
_FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@contextlib.contextmanager
def trial_settings(model: Any, tokens: int) -> Iterator[None]:
    from transformers import GenerationConfig

    usual = model.generation_config
    model.generation_config = GenerationConfig(
        max_new_tokens=tokens, pad_token_id=0, output_logits=True, return_dict_in_generate=True,
        disable_compile=True, use_cache=True,
    )  # fmt: skip
    try:
        yield
    finally:
        model.generation_config = usual


class Trial(NamedTuple):
    failure: str | None
    replaces_attention: bool = False  # it may go through a function of ours
    lost_state: str | None = None  # of the cache, on its way to the caller's and back


def try_static_cache(model: Any) -> Trial:
    with trial_settings(model, _NEW):
        try:
            usual = _logits(model, None)
            static = _logits(model, filled := caches.empty_static(model, _LENGTH))
            _logits(
                model, caches.empty_static(model, _LENGTH), padding=0
            )  # its mask may be dropped
        except torch.OutOfMemoryError:
            raise
        except _FAILURES as failure:
            cause = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
            return Trial(f"the model fails with eager attention and a static cache ({cause})")
        errors = (static - usual).norm(dim=-1) / (usual - usual.mean(-1, keepdim=True)).norm(dim=-1)
        if not errors.median() <= _MOST_DIFFERENCE:
            return Trial("the model gives other results with a static cache")
        lost = static_cache.lost_state(model, filled, _LENGTH, _HELD)

        def own(module: Any, query: Any, cache: Any, mask: Any, keywords: Any) -> torch.Tensor:
            return AttentionOptions.of(module, keywords, False).own(query, cache[0], cache[1], mask)

        with contextlib.suppress(*_FAILURES), attention_through(attention_configs(model), own):
            same = torch.equal(_logits(model, caches.empty_static(model, _LENGTH)), static)
            return Trial(None, same, lost)
    return Trial(None, False, lost)


def _logits(model: Any, static: Any | None, padding: int = 2) -> torch.Tensor:
    text = torch.arange(11, 11 + 2 * _PROMPT, device=model.device).view(2, -1)
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 1 << 30)
    text, mask = text % vocabulary, (text >= text[0, padding]).long()
    given = {compat.cache_name(model): static} if static is not None else {}

    def forced(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).index_fill_(1, (so_far[0, -1:] + 1) % vocabulary, 1)

    result = model.generate(text, attention_mask=mask, logits_processor=[forced], **given)
    if static is not None and not static_cache.holds_only(static, _HELD):
        raise ValueError("the cache holds more than the text's tokens")
    return torch.stack(result.logits)
