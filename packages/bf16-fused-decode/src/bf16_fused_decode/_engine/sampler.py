"""Turns logits into tokens.

A few small kernels guess each token, and tell whether a rounding or a tie could make transformers'
processors choose another. The next step starts on the guess. Only then do those processors run.
"""

import math
import typing
from collections.abc import Callable
from typing import Any

import torch

from .._ops.guess import BINS, EDGES, Guess, guess_op
from .._ops.orders.cancelling import seeded_normal
from .call import Logits

Tensor = torch.Tensor
# In the order in which they must come, with the setting of each.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
}
_USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1}
_TRIAL_LOGITS = 256, 48  # few tokens, so that each edge matters often
NO_WINNER = "a row's scores held NaN or infinity, or left no token to sample"
_proven: dict[object, bool] = {}


class Sampler:
    """For one call. Its noise is `torch.multinomial`'s, or is `keyed` by the row and the step."""

    def __init__(
        self,
        like: Tensor,
        processors: Any,
        samples: bool,
        padding: Tensor | None,
        keyed: bool,
        may_guess: bool,
    ) -> None:
        """Finished rows get the `padding`, if there is one."""
        self._processors, self._samples = processors, samples
        self._padding = None if padding is None else int(padding)
        self._settings = guessable(like, processors, samples) if may_guess else None
        self._call = call_for(like, self._settings or {})
        self._call.padding = self._padding or 0
        self._shape, self._device = like.shape, like.device
        self._generator: torch.Generator | None = None
        self.guesses = False
        self._failed = like.new_zeros(len(like), dtype=torch.bool)
        if samples and keyed:
            self._call.key = draw_key(like.device)
            self._call.key[1], self._call.failed = -1, self._failed

    @property
    def key(self) -> Tensor | None:
        return self._call.key

    def stop_guessing(self) -> None:
        self._settings = None

    def begin_token(self) -> None:
        """Draw the next token's noise, beside the step that gives its logits."""
        # The caller's code may have changed a processor.
        unchanged = self._settings == _settings_of(self._processors)
        self.guesses = self._settings is not None and unchanged
        self._generator = None
        if self._call.key is not None:
            self._call.key[1:] += 1
        elif self._samples and self.guesses:
            device, generators = self._device, torch.cuda.default_generators
            usual = generators[device.index] if device.type == "cuda" else torch.default_generator
            self._generator = usual.clone_state()  # which can draw the same for `multinomial`
            noise = torch.empty(self._shape, dtype=torch.float32, device=device)
            self._call.noise = noise.exponential_()

    def guess(self, logits: Logits, running: Tensor, next_waits: bool) -> tuple[Tensor, bool]:
        """`[B, 1]` until the next guess, and whether it is sure without asking the card.

        If the `next` step `waits` for sure tokens, a sync would leave the card idle.
        """
        call = self._call
        # A softmax's order follows its row's alignment, and an fp16 overflow is no failure.
        movable = self._shape[1] % 4 == 0 and logits.values.dtype == torch.bfloat16
        if next_waits and movable and call.noise is not None and call.counts is None:
            return self._padded(self._multinomial(logits, call.noise, running), running), True
        call.logits, call.sources = logits.values, logits.sources
        call.running = None if self._padding is None else running
        guess_op.run(call)
        return call.tokens, call.noise is None and call.counts is None

    def _multinomial(self, logits: Logits, noise: Tensor, running: Tensor) -> Tensor:
        """PyTorch's own arithmetic, on the live rows alone."""
        shares = self._processors(None, logits.values.float()).softmax(-1)
        noise = noise if logits.places is None else noise.index_select(0, logits.places)
        best, tokens = shares.div_(noise).max(-1, keepdim=True)
        self._failed |= logits._replace(values=best).by_row()[:, 0].isnan() & running
        return logits._replace(values=tokens).by_row()

    def is_sure(self) -> bool:
        """Of the latest guess. This syncs."""
        return not any(self._call.uncertain.tolist())

    def settle(self, logits: Logits, running: Tensor, process: Callable[..., Tensor]) -> Tensor:
        """The latest guess, with the processors' tokens in its uncertain rows. For keyed noise."""
        rows, key = self._call.uncertain.nonzero()[:, 0], typing.cast(Tensor, self.key)
        places = rows if logits.sources is None else logits.sources[rows]
        call = call_for(process(None, logits.values[places].float()).contiguous(), {})
        call.key, call.failed = key, torch.zeros_like(call.uncertain)
        call.counters = torch.stack([rows, key[1].expand_as(rows)], 1).int()
        guess_op.run(call)
        self._failed[rows] |= call.failed
        return self._padded(self._call.tokens.index_copy(0, rows, call.tokens), running)

    def choose(self, scores: Tensor, running: Tensor) -> Tensor:
        """`[B, 1]`, from the processors' results."""
        if self._call.key is not None:
            call = call_for(scores.to(self._device).contiguous(), {})
            call.key, call.failed = self._call.key, self._failed
            call.running = None if self._padding is None else running.to(self._device)
            guess_op.run(call)
            tokens = call.tokens.to(scores.device)
        elif self._samples:
            tokens = torch.multinomial(scores.softmax(-1), 1, generator=self._generator)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        return self._padded(tokens, running)

    def _padded(self, tokens: Tensor, running: Tensor) -> Tensor:
        return tokens if self._padding is None else tokens.where(running[:, None], self._padding)

    def finish(self) -> None:
        if self._samples and self._failed.any():
            raise RuntimeError(NO_WINNER)


def draw_key(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A call's seed, and room for a count."""
    return torch.randint(1 << 62, (2,), device=device, generator=generator)


def guessable(like: Tensor, processors: Any, samples: bool) -> dict[str, Any] | None:
    """The processors' settings, unless the call has others than we know."""
    settings, kinds = _settings_of(processors), tuple(map(type, processors))
    if settings is None or not samples:
        return None if processors else {}
    if settings.keys() & {"top_k", "top_p"} and like.dtype != torch.bfloat16:
        return None
    if (key := (kinds, like.device)) not in _proven:
        _proven[key] = _samples_as_we_think(kinds, like)
    return settings if _proven[key] else None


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


def call_for(like: Tensor, settings: dict[str, Any]) -> Guess[Tensor]:
    rows = len(like)
    call = Guess(
        like, like.new_zeros(rows, 1, dtype=torch.long), like.new_empty(rows, dtype=torch.bool)
    )
    call.inverse_temperature, call.top_p = (
        1 / settings.get("temperature", 1),
        float(settings.get("top_p", 2)),
    )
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
    call = call_for(scores, _settings_of(processors) or {})
    ours, theirs = (torch.Generator(like.device).manual_seed(1) for _ in range(2))
    call.noise = torch.empty_like(scores).exponential_(generator=ours)
    guess_op.run(call)
    for processor in processors:
        scores = processor(None, scores)
    same = torch.multinomial(scores.softmax(-1), 1, generator=theirs) == call.tokens
    return bool((same[:, 0] | call.uncertain).all()) and ours.get_state().equal(theirs.get_state())
