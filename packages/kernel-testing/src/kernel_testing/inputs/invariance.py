"""What an invariant model is held to, for any of transformers' causal language models."""

import inspect
from typing import Any

import torch

from ..compare import assert_same_bits
from .models import cache_of, generate_with_logits

Tensor = torch.Tensor
_NEW = 6


def assert_chat_is_invariant(model: Any, token_logprobs: Any) -> None:
    """Two turns past a window of 16 tokens, against passes alone, padded and packed."""
    text = torch.randint(1, 200, (2, 13), device=model.device)
    text[0, :3] = 0
    options = {"max_new_tokens": _NEW, "suppress_tokens": [0]}
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    first = generate_with_logits(model, text, **options)
    text = torch.cat([first.sequences, text[:, -2:]], 1)
    second = generate_with_logits(
        model, text, **options, output_logprobs=True, **{name: cache_of(first)}
    )
    text = second.sequences
    is_token = text != 0
    padded = model(text, attention_mask=is_token.long(), use_cache=False).logits.detach()
    generated = torch.stack([*first.logits, *second.logits], 1)
    turns = padded[:, 12 : 12 + _NEW], padded[:, -_NEW - 1 : -1]
    assert_same_bits(generated, torch.cat(turns, 1).float())
    with torch.no_grad():
        alone = [model(row[row != 0][None], use_cache=False).logits[0] for row in text]
        positions = is_token.cumsum(1)[is_token] - 1
        packed = model(text[is_token][None], position_ids=positions[None], use_cache=False)
        scored = token_logprobs(model, text, is_token.long(), last=_NEW)
    assert_same_bits(torch.cat(alone), padded[is_token])
    assert_same_bits(packed.logits[0], padded[is_token])
    assert_same_bits(scored, second.logprobs)


def logits_and_gradients(model: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of all weights, in one vector."""
    model.zero_grad()
    logits = model(text, use_cache=False).logits.float()
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, text[:, 1:]).backward()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]
    model.zero_grad()
    return logits.detach(), torch.cat([x.flatten().float() for x in gradients])


def error_ratios(exact: Any, usual: Any, ours: Any) -> tuple[float, float]:
    """Of `logits_and_gradients`: how many times the usual distance from the exact ones ours have.

    They are medians, since one rounding may choose another expert for a token.
    """

    def errors(found: Any) -> Tensor:
        logits = (found[0] - exact[0]).norm(dim=-1).median()
        return torch.stack([logits, (found[1] - exact[1])[exact[1] != 0].abs().median()])

    logits, gradients = (errors(ours) / errors(usual)).tolist()
    return logits, gradients
