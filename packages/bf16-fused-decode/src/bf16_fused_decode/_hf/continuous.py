"""A call of `generate` whose rows run at their own pace: to take drafts, or to wait for memory."""

import contextlib
import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from .._compat import caches, compat
from .._compat.request import Request, Unsupported
from .._engine.continuous import ContinuousCall, Ends, Limits
from .._engine.drafts import Speculation
from .._engine.prompts import Prompts
from .._engine.rows import Choice, Row
from .._engine.runner import Runner, has_graphs
from .._engine.sampler import draw_key
from . import cache_io
from . import processors as adapted
from .outputs import temperature_of
from .pacing import END_TOKENS, STRINGS
from .paged import checked_prompts

Tensor = torch.Tensor


class Finished(NamedTuple):
    """How such a call ran."""

    length: int
    graphed: bool
    drafted: int
    accepted: int
    name: str = "fused"
    eager_ops: tuple[str, ...] = ()


def finished(call: ContinuousCall, engine: Runner, longest: int) -> Finished:
    length = caches.rounded_length(longest - 1)
    return Finished(length, has_graphs(engine.device), call.drafted, call.accepted)


def generate_apart(
    engine: Runner,
    request: Request,
    processors: Any,
    criteria: Any,
    streamer: Any,
    speculation: Speculation | None,
    with_logprobs: bool,
    key: Tensor | None,
) -> tuple[Tensor, Tensor | None, Finished]:
    """The sequences and the log-probabilities that the rows would have had in step.

    A sampled call draws its `key` here, unless it already has one.
    """
    text, settings = request.input_ids, request.settings
    padded, prompts = text.cpu(), checked_prompts(engine, request, request.steps, 0)
    # A prompt need not repeat what the cache holds, and only drafts would read that.
    whole = torch.nn.functional.pad(padded, (prompts.is_token.shape[1] - text.shape[1], 0))
    rows = [
        Row(index, tokens[flags].tolist(), request.steps + 1, int(flags[: request.past].sum()))
        for index, (tokens, flags) in enumerate(
            zip(whole.numpy(), prompts.is_token.numpy(), strict=True)
        )
    ]
    cache = _OwnCache(engine, request, prompts) if request.keeps_cache else None
    process = functools.partial(adapted.apart, processors, text)
    temperature = temperature_of(settings) if with_logprobs else None
    if settings.do_sample and key is None:
        key = draw_key(engine.device)
    choice = Choice(processors, process, key, temperature)
    pad = compat.pad_token(settings)
    padding = 0 if pad is None else int(pad)
    ends, load = _ends(criteria, padded), cache.load if cache and request.past else None
    call = ContinuousCall(engine, rows, choice, ends, speculation, Limits(), load)
    stream = _Stream(streamer, padded, rows, padding) if streamer is not None else None
    with contextlib.closing(call.run()) as steps:
        for moved in steps:
            if error := next((row.error for row in moved if row.error), None):
                raise torch.OutOfMemoryError(error)
            if stream:
                stream.catch_up()
            if cache and rows[0].ended and moved:
                cache.store(len(rows[0].answer))
    if streamer is not None:
        streamer.end()
    answers = _filled([row.answer for row in rows], padding, torch.long).to(text.device)
    logprobs = None
    if with_logprobs:
        logprobs = _filled([row.logprobs for row in rows], 0.0, torch.float32).to(text.device)
    return torch.cat([text, answers], 1), logprobs, finished(call, engine, settings.max_length)


def _filled(rows: list[list[Any]], padding: float, dtype: torch.dtype) -> Tensor:
    result = torch.full((len(rows), max(map(len, rows))), padding, dtype=dtype, device="cpu")
    for line, row in zip(result.numpy(), rows, strict=True):
        line[: len(row)] = row
    return result


def _ends(criteria: Any, padded: Tensor) -> Ends:
    by_kind = defaultdict[str | None, list[Any]](list)
    for criterion in criteria:
        by_kind[adapted.known_name(criterion)].append(criterion)
    tokens = frozenset(
        x for own in by_kind[END_TOKENS] for x in own.eos_token_id.flatten().tolist()
    )
    if not (strings := by_kind[STRINGS]):
        return Ends(tokens)
    seen = max(criterion.maximum_token_len for criterion in strings)
    return Ends(tokens, functools.partial(_stop_strings, strings, seen, padded[:, -seen:].tolist()))


def _stop_strings(
    criteria: list[Any], seen: int, prompts: list[list[int]], rows: list[Row], lengths: list[int]
) -> list[int | None]:
    """On the host. A criterion looks at so many last tokens, or at all of a shorter padded text."""
    windows = defaultdict[int, list[tuple[int, int, list[int]]]](list)
    for place, (row, before) in enumerate(zip(rows, lengths, strict=True)):
        for end in range(before + 1, len(row.text) + 1):
            tail = prompts[row.index] + row.text[max(end - seen, row.prompt_length) : end]
            windows[min(len(tail), seen)].append((place, end, tail[-seen:]))
    ends: list[int | None] = [None] * len(rows)
    for group in windows.values():
        tails = torch.tensor([tail for *_, tail in group], device="cpu")
        with torch.device("cpu"):
            stops = torch.stack([criterion(tails, None) for criterion in criteria]).any(0)
        for (place, end, _), stopped in zip(group, stops.tolist(), strict=True):
            if stopped:
                ends[place] = min(end, ends[place] or end)
    return ends


class _OwnCache:
    """That of a call's only row, which has no states."""

    def __init__(self, engine: Runner, request: Request, prompts: Prompts) -> None:
        self._engine, self._theirs, self._prompts = engine, request.cache, prompts
        usual = caches.empty_static(engine.model, request.past + request.fed + request.steps)
        if cause := caches.why_cache_unsupported(engine.model, request.cache, 1, usual):
            raise Unsupported(cause)

    def load(self) -> None:
        cache_io.load_keys(self._slots()[:, : self._prompts.past], self._engine.cache, self._theirs)

    def store(self, generated: int) -> None:
        self._engine.join()
        cache_io.store_keys(
            self._slots(generated - 1)[:, self._prompts.past :], self._engine.cache, self._theirs
        )

    def _slots(self, steps: int = 0) -> Tensor:
        is_token = self._prompts.is_token_up_to(self._prompts.is_token.shape[1] + steps)
        slots = (is_token.cumsum(1) - 1).masked_fill_(~is_token, -1)
        return slots.to(self._engine.device)


class _Stream:
    """Gives a streamer each column once all rows have it."""

    def __init__(self, streamer: Any, prompts: Tensor, rows: list[Row], padding: int) -> None:
        self._streamer, self._rows, self._padding, self._given = streamer, rows, padding, 0
        streamer.put(prompts)

    def catch_up(self) -> None:
        counts = [(len(row.text) - row.prompt_length, row.ended) for row in self._rows]
        complete = min((count for count, ended in counts if not ended), default=max(counts)[0])
        for column in range(self._given, complete):
            tokens = [
                row.text[row.prompt_length + column] if column < count else self._padding
                for row, (count, _) in zip(self._rows, counts, strict=True)
            ]
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        self._given = complete
