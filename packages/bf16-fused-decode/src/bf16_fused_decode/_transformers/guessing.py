"""Guess each token with a few small kernels, which also tell whether it is surely transformers' own.

The next step starts on the guess. Only in doubt do transformers' processors run, and then may take
that step back.
"""

import math
from typing import Any

import torch

from .._guess_op import BINS, EDGES, Guess, guess_op
from .._orders.cancelling import seeded_normal
from .._step.decoder import Decoder

Tensor = torch.Tensor
# In the order in which they must come, with the setting of each.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
}
_USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1}
_TRIAL_LOGITS = 256, 48  # few tokens, so that each edge matters often
_proven: dict[object, bool] = {}


class Guesser:
    """For one call, whose logits are `like [B, vocabulary]`."""

    def __init__(
        self,
        decoder: Decoder,
        like: Tensor,
        settings: dict[str, Any] | None,
        padding: Tensor | None,
    ) -> None:
        """Without `settings` of sampling, the choice is greedy."""
        self._decoder, self._samples, self._padding = decoder, settings is not None, padding
        self._call = _call_for(like, settings or {})
        self._call.padding = 0 if padding is None else int(padding)
        self.generator: torch.Generator | None = None

    def draw_noise(self) -> None:
        """As `torch.multinomial` would. `generator` can then draw the same for it."""
        if self._samples:
            like, generators = self._call.logits, torch.cuda.default_generators
            usual = generators[like.device.index] if like.is_cuda else torch.default_generator
            self.generator = usual.clone_state()
            self._call.noise = like.new_empty(size=like.shape, dtype=torch.float32).exponential_()

    def launch_step(self, logits: Tensor, running: Tensor) -> Tensor | None:
        """The tokens `[B, 1]` if they are sure, until the next guess. This syncs."""
        call = self._call
        call.logits, call.running = logits, None if self._padding is None else running
        guess_op.run(call)
        self._decoder.launch_ahead(call.tokens)
        return None if any(call.doubts.tolist()) else call.tokens

    def correct(self, tokens: Tensor) -> None:
        if not torch.equal(tokens, self._call.tokens):
            self._decoder.take_back()


def guesser_for(
    decoder: Decoder, like: Tensor, processors: Any, samples: bool, padding: Tensor | None
) -> Guesser | None:
    """None if the call has other processors than we know."""
    settings, kinds = _settings_of(processors), tuple(map(type, processors))
    if settings is None or not samples:
        return None if processors else Guesser(decoder, like, None, padding)
    if settings.keys() & {"top_k", "top_p"} and like.dtype != torch.bfloat16:
        return None
    if (key := (kinds, like.device)) not in _proven:
        _proven[key] = _samples_as_we_think(kinds, like)
    return Guesser(decoder, like, settings, padding) if _proven[key] else None


def _settings_of(processors: Any) -> dict[str, Any] | None:
    settings, later = {}, iter(_WARPERS)
    for processor in processors:
        kind, given = type(processor), getattr(processor, "__dict__", {})
        if not (kind.__module__.startswith("transformers.") and kind.__name__ in later):
            return None
        name = _WARPERS[kind.__name__]
        if any(value != _USUAL.get(other) for other, value in given.items() if other != name):
            return None
        settings[name] = given[name]
    return settings


def _call_for(like: Tensor, settings: dict[str, Any]) -> Guess[Tensor]:
    rows = len(like)
    call = Guess(
        like, like.new_empty(rows, 1, dtype=torch.long), like.new_empty(rows, dtype=torch.bool)
    )
    call.coldness, call.top_p = 1 / settings.get("temperature", 1), float(settings.get("top_p", 2))
    if settings.keys() & {"top_k", "top_p"}:
        call.counts = like.new_zeros(rows, BINS, dtype=torch.int32)
        call.edges = like.new_zeros(rows, EDGES, dtype=torch.int32)
        call.top_k = min(settings.get("top_k", like.shape[1]), like.shape[1])
    return call


def _samples_as_we_think(kinds: tuple[Any, ...], like: Tensor) -> bool:
    """Whether this transformers' warpers and this torch's `multinomial` are the race of our kernels."""
    values = {"temperature": 0.7, "top_k": 5, "top_p": 0.6}
    processors = [kind(values[_WARPERS[kind.__name__]]) for kind in kinds]
    scores = seeded_normal(torch.bfloat16, like.device)(*_TRIAL_LOGITS).float()
    call = _call_for(scores, _settings_of(processors) or {})
    ours, theirs = (torch.Generator(like.device).manual_seed(1) for _ in range(2))
    call.noise = torch.empty_like(scores).exponential_(generator=ours)
    guess_op.run(call)
    for processor in processors:
        scores = processor(None, scores)
    same = torch.multinomial(scores.softmax(-1), 1, generator=theirs) == call.tokens
    return bool((same[:, 0] | call.doubts).all()) and ours.get_state().equal(theirs.get_state())
