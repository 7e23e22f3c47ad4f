"""transformers' `generate_batch`, for an invariant model."""

import contextlib
import functools
import operator
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compat import compat
from .._engine.continuous import ContinuousCall, Ends, Limits
from .._engine.rows import Choice, Row
from .._engine.sampler import draw_key
from .._runtime.arguments import integer
from . import processors as adapted
from .continuous import Finished, finished
from .outputs import temperature_of
from .runners import Runners
from .speculation import speculation_for, take_wanted

_PADDED_ROWS = 32  # at a time, of a model that is not on the engine


class BatchCall:
    """One call, with the arguments of transformers' own. Its prompts are checked before any runs."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        from transformers import ContinuousBatchingConfig

        settings = self._settings = given.get("generation_config") or model.generation_config
        self._batching = (
            given.get("continuous_batching_config")
            or getattr(settings, "continuous_batching_config", None)
            or ContinuousBatchingConfig()
        )
        self._model, self._given, self._created = model, given, time.perf_counter()
        self._wanted, _ = take_wanted(model, given)
        self._copies, self._limits = settings.num_return_sequences or 1, _limits(self._batching)
        prompts = [_prompt(model, x, number) for number, x in enumerate(given["inputs"])]
        counts = _most_new(model, prompts, given.get("max_new_tokens"), settings)
        pairs = [pair for pair in zip(prompts, counts, strict=True) for _ in range(self._copies)]
        self._rows = [Row(index, list(text), most) for index, (text, most) in enumerate(pairs)]
        self._times: list[list[float]] = [[] for _ in self._rows]
        self._processors = _processors(model, settings, self._batching)
        ends = settings.eos_token_id
        self._ends = frozenset(torch.as_tensor([] if ends is None else ends).flatten().tolist())

    def on_engine(self, runners: Runners) -> Finished:
        batching, settings, engine = self._batching, self._settings, runners.bound_engine()
        generator = None
        if batching.seed is not None:
            generator = torch.Generator(engine.device).manual_seed(batching.seed)
        choice = Choice(
            self._processors,
            functools.partial(adapted.apart, self._processors, None),
            draw_key(engine.device, generator) if settings.do_sample else None,
            temperature_of(settings) if batching.return_logprobs else None,
            processed_logprobs=True,
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(runners.in_turn())
            speculation, ends = speculation_for(self._wanted, runners, stack), Ends(self._ends)
            call = ContinuousCall(engine, self._rows, choice, ends, speculation, self._limits)
            self._follow(stack.enter_context(contextlib.closing(call.run())))
        return finished(call, engine, max(row.limit for row in self._rows))

    def in_padded_batches(self, generate: Callable[..., Any]) -> None:
        """Through the model's `generate`."""
        device, seed = self._model.device, self._batching.seed
        cards = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(cards, enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            rows = sorted(self._rows, key=lambda row: len(row.text))
            size = min(self._limits.rows or _PADDED_ROWS, _PADDED_ROWS)
            batches = (rows[first : first + size] for first in range(0, len(rows), size))
            self._follow(self._padded(generate, batch) for batch in batches)

    def _padded(self, generate: Callable[..., Any], rows: list[Row]) -> list[Row]:
        width, device = max(len(row.text) for row in rows), self._model.device
        text = torch.tensor([[-1] * (width - len(x.text)) + x.text for x in rows], device=device)
        with_scores = self._batching.return_logprobs
        result = generate(
            text.clamp(min=0),
            attention_mask=(text >= 0).long(),
            logits_processor=self._processors,
            **compat.without_processors(self._model.generation_config),
            do_sample=bool(self._settings.do_sample),
            max_new_tokens=max(row.most_new for row in rows),
            eos_token_id=sorted(self._ends) or None,
            pad_token_id=0,
            return_dict_in_generate=with_scores,
            output_scores=with_scores,
        )
        answers = (result.sequences if with_scores else result)[:, width:]
        if with_scores:
            steps = zip(result.scores, answers.split(1, 1), strict=True)
            logprobs = torch.cat([x.log_softmax(-1).gather(1, y) for x, y in steps], 1).tolist()
        for place, (row, answer) in enumerate(zip(rows, answers.tolist(), strict=True)):
            ends = (n + 1 for n, token in enumerate(answer) if token in self._ends)
            count = min(next(ends, row.most_new), row.most_new)
            row.text += answer[:count]
            row.logprobs, row.ended = logprobs[place][:count] if with_scores else [], True
        return rows

    def _follow(self, steps: Iterator[list[Row]]) -> None:
        from tqdm import tqdm  # type: ignore[import-untyped]  # transformers needs it too

        total, hidden = len(self._rows), not self._given.get("progress_bar")
        with tqdm(desc="Generating", total=total, unit="request", disable=hidden) as bar:
            for rows in steps:
                now = time.perf_counter()
                for row in rows:
                    times = self._times[row.index]
                    times += [now] * (len(row.text) - row.prompt_length - len(times))
                bar.update(sum(row.ended for row in rows))

    def results(self) -> dict[str, Any]:
        """A prompt's other samples come before the one that has its plain name."""
        from transformers.generation.continuous_batching.requests import (
            GenerationOutput,
            RequestStatus,
        )

        results = {}
        for row, times in zip(self._rows, self._times, strict=True):
            number, copy = divmod(row.index, self._copies)
            name = f"req_{number}" + (f"__child#{copy}" if copy < self._copies - 1 else "")
            results[name] = GenerationOutput(
                request_id=name,
                prompt_ids=row.text[: row.prompt_length],
                generated_tokens=row.answer,
                logprobs=row.logprobs,
                error=row.error,
                status=RequestStatus.FAILED if row.error else RequestStatus.FINISHED,
                created_time=self._created,
                lifespan=(times[0], times[-1]) if times else (-1, -1),
                timestamps=times if self._given.get("record_timestamps") else None,
            )
        if errors := [row.error for row in self._rows if row.error]:
            warnings.warn(f"{len(errors)} of the requests failed: {errors[0]}", stacklevel=3)
        return results


def _plain(given: Any) -> Any:
    """A tensor or an array as Python's numbers."""
    return given.tolist() if hasattr(given, "tolist") else given


def _prompt(model: Any, given: Any, number: int) -> list[int]:
    """A token outside the vocabulary would stop the card for good."""
    try:
        prompt = list(map(operator.index, _plain(given)))
    except TypeError:
        raise TypeError(f"inputs[{number}] is no list of integers; expected token ids") from None
    words = model.get_input_embeddings().num_embeddings
    if not prompt or min(prompt) < 0 or max(prompt) >= words:
        found = f"has tokens from {min(prompt)} to {max(prompt)}" if prompt else "is empty"
        raise ValueError(f"inputs[{number}] {found}; expected some tokens from 0 to {words - 1}")
    return prompt


def _limits(batching: Any) -> Limits:
    share, rows = batching.max_memory_percent, batching.max_requests_per_batch
    if share is not None and not 0 < share <= 1:
        raise ValueError(f"max_memory_percent is {share}; expected a share above 0 and up to 1")
    return Limits(
        share or 1.0, rows if rows is None else integer("max_requests_per_batch", rows, 1)
    )


def _most_new(model: Any, prompts: list[list[int]], given: Any, settings: Any) -> list[int]:
    """With no limit, a row may fill the model's positions."""
    given = settings.max_new_tokens if given is None else given
    if given is None:
        positions = model.config.get_text_config().max_position_embeddings
        return [max(positions - len(prompt), 1) for prompt in prompts]
    given = _plain(given)
    counts = given if isinstance(given, (list, tuple)) else [given] * len(prompts)
    if len(counts) != len(prompts):
        raise ValueError(
            f"max_new_tokens has {len(counts)} limits; expected one for each of the "
            f"{len(prompts)} prompts"
        )
    return [integer("max_new_tokens", count, 1) for count in counts]


def _processors(model: Any, settings: Any, batching: Any) -> Any:
    """transformers drops some from continuous batching, and so must we to give its results."""
    processors = compat.batch_processors(model, settings)
    for processor in list(processors):
        refused = getattr(processor, "supports_continuous_batching", None) is False
        if refused and batching.drop_unsupported_processors:
            warnings.warn(
                f"generate_batch drops {type(processor).__name__}, as transformers does; "
                "drop_unsupported_processors=False keeps it",
                stacklevel=4,
            )
            processors.remove(processor)
    if name := adapted.needing_all_rows(processors, padded=False):
        raise ValueError(f"generate_batch cannot apply {name}, which needs a padded batch")
    return processors
