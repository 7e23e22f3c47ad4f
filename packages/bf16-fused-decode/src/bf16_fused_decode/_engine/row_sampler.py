"""Chooses the tokens of rows that are at different places, and keeps those that follow right drafts."""

import functools
from array import array
from typing import NamedTuple

import torch

from .._ops.guess import Guess, guess_op
from .._ops.logprobs import logprobs_of
from .._ops.seats import HEADER, Keep, Seats, keep_op
from .cache import upload
from .residents import Step
from .rows import Choice, Contexts, Row
from .sampler import call_for, guessable

Tensor = torch.Tensor
_KEPT_SIZES = 4
_LEAST_PROCESSED = 16  # tokens at a time; top-p takes many times the memory of their logits


class Report(NamedTuple):
    rows: Tensor  # see `Keep`
    logprobs: Tensor | None

    def read(self) -> tuple[list[list[int]], list[float] | None]:
        """It does not wait for the next step, whose graph has a stream of its own."""
        return self.rows.tolist(), None if self.logprobs is None else self.logprobs.tolist()


class RowSampler:
    """Its tokens are those of `Sampler`: the kernels' guess, or the processors' where that is in doubt."""

    def __init__(self, choice: Choice, seats: Seats, most_tokens: int) -> None:
        self._choice, self._seats = choice, seats
        self._processed_at_once = max(most_tokens // 8, _LEAST_PROCESSED)
        self._latest: dict[tuple[bool, int], Guess[Tensor]] = {}
        self._guesses: bool  # whether the kernels know the processors

    def guess(self, logits: Tensor, counters: Tensor, is_draft: bool = False) -> Guess[Tensor]:
        if (call := self._latest.get(size := (is_draft, len(logits)))) is None:
            if len(self._latest) == _KEPT_SIZES:
                self._latest.clear()
            settings = guessable(logits, self._choice.processors, self._choice.samples)
            self._guesses = settings is not None
            if settings is None and self._choice.samples:  # which will do for a draft
                found = (getattr(x, "temperature", 0) for x in self._choice.processors)
                settings = {"temperature": max(found, default=0) or 1}
            call = self._latest[size] = self._keyed(call_for(logits, settings or {}))
        call.logits, call.counters = logits, counters
        guess_op.run(call)
        call.logits = call.tokens  # so that the logits' memory goes back
        return call

    def _keyed(self, call: Guess[Tensor]) -> Guess[Tensor]:
        if self._choice.samples:
            call.key, call.failed = self._choice.key, torch.zeros_like(call.uncertain)
        return call

    def keep(self, step: Step, logits: Tensor, rows: list[Row], drafts: int, waits: bool) -> Report:
        """The host must know the rows' texts up to this step.

        A row keeps no token that is in doubt, and gets it from the processors in its next step.
        If the step cannot be taken again, the host `waits` to learn of doubts.
        """
        choice, width, call = self._choice, step.width, self.guess(logits, step.counters)
        tokens, doubts = call.tokens[:, 0], None if call.counts is None else call.uncertain
        rescored = choice.processed_logprobs and choice.logprobs_at is not None
        if not self._guesses or (rescored and doubts is not None):
            picked = list(range(len(logits)))
        elif waits and doubts is not None:
            picked, rescored = doubts.nonzero()[:, 0].tolist(), False
        else:
            picked, rescored = [n * width for n, row in enumerate(rows) if row.doubtful], False
        logprobs = logits.new_empty(len(logits), dtype=torch.float32) if rescored else None
        for first in range(0, len(picked), self._processed_at_once):
            part = picked[first : first + self._processed_at_once]
            self._choose(call, logits, part, rows, width, logprobs)
        if logprobs is None and choice.logprobs_at is not None:
            logprobs = logprobs_of(logits, tokens, choice.logprobs_at)
        report, (texts, lengths, _) = step.plan.new_empty(len(rows), HEADER + width), self._seats
        keep_op.run(
            Keep(
                texts,
                lengths,
                step.plan,
                tokens.view(-1, width),
                doubts,
                call.failed,
                report,
                drafts,
            )
        )
        return Report(report, logprobs)

    def _choose(
        self,
        call: Guess[Tensor],
        logits: Tensor,
        picked: list[int],
        rows: list[Row],
        width: int,
        logprobs: Tensor | None,
    ) -> None:
        """Replace these guesses."""
        places, owners = (
            upload(array("q", picked), logits.device),
            [rows[n // width] for n in picked],
        )
        lengths = [len(row.text) + n % width for row, n in zip(owners, picked, strict=True)]
        texts = functools.cache(functools.partial(self._texts, owners, lengths))
        scores = self._choice.process(logits[places].float(), Contexts(owners, lengths, texts))
        own = self._keyed(call_for(scores.contiguous(), {}))
        own.counters = call.counters[places]  # type: ignore[index]
        guess_op.run(own)
        call.tokens[places] = own.tokens
        call.uncertain.index_fill_(0, places, False)
        if call.failed is not None and own.failed is not None:
            call.failed[places] = own.failed
        if logprobs is not None:
            logprobs[places] = logprobs_of(own.logits, own.tokens[:, 0], 1.0)

    def _texts(self, rows: list[Row], lengths: list[int]) -> Tensor:
        texts = self._seats.texts
        both = upload(array("q", [row.seat for row in rows] + lengths), texts.device)
        seats, ends = both.view(2, -1, 1)
        return texts[
            seats, torch.arange(max(lengths), device=texts.device).minimum(ends - 1)
        ].long()
