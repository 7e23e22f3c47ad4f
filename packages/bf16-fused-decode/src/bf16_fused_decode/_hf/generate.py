"""Our decoding loop, which transformers calls as a `custom_generate` once it has read the call."""

import contextlib
import functools
import warnings
from typing import Any

import torch

from .._compat import compat
from .._compat.foreign_code import has_foreign_callback
from .._compat.request import NOT_FINITE
from .._engine.call import Logits
from .._engine.drafts import Speculation
from .._engine.sampler import Sampler
from .._model.support import why_not_finite
from .._model.training.forwards import is_invariant
from .._ops.logprobs import logprobs_of
from . import pacing, processors
from .continuous import Finished, generate_apart
from .outputs import output_of, temperature_of
from .paged import PagedRunner
from .request import read_request
from .runners import CallRunner, Runners
from .speculation import Wanted, give_up, speculation_for
from .support import setting
from .untouched import UntouchedRunner

Tensor = torch.Tensor
_CHANGED = "the model has changed during the call"


def generate_with(
    model: Any,
    runners: Runners | None,
    keywords: dict[str, Any],
    with_logprobs: bool = False,
    wanted: Wanted | None = None,
) -> tuple[Any, CallRunner | Finished]:
    """The result of the eager copy's `generate` with our loop, and the runner that ended it.

    Without `runners`, the model itself takes each step.
    """
    from transformers import StoppingCriteriaList, StopStringCriteria

    copy, keywords = runners.copy.model if runners else model, dict(keywords)
    # transformers gives such a loop no streamer, and the stop strings no tokenizer.
    streamer, cache = keywords.pop("streamer", None), compat.given_cache(keywords)
    loop = _Loop(model, runners, streamer, cache is not None, with_logprobs, wanted)
    strings, tokenizer = setting(copy, keywords, "stop_strings"), keywords.get("tokenizer")
    if strings is not None and tokenizer is not None:
        criteria = list(keywords.get("stopping_criteria") or ())
        if not any(type(criterion) is StopStringCriteria for criterion in criteria):
            criteria.append(StopStringCriteria(tokenizer, strings))
        keywords.update(stop_strings=None, stopping_criteria=StoppingCriteriaList(criteria))
    result = type(copy).generate(copy, **{**keywords, "custom_generate": loop})
    return result, loop.finished or loop.runner


def _last(logits: Tensor | Logits) -> Logits:
    return logits if isinstance(logits, Logits) else Logits(logits[:, -1])


class _Loop:
    """One call. It raises `Unsupported` only before anything that the caller could see has happened."""

    def __init__(
        self,
        model: Any,
        runners: Runners | None,
        streamer: Any,
        cache_was_given: bool,
        with_logprobs: bool,
        wanted: Wanted | None,
    ) -> None:
        self._model, self._runners, self._streamer = model, runners, streamer
        self._cache_was_given, self._with_logprobs = cache_was_given, with_logprobs
        self._wanted = wanted
        self._key: Tensor | None = None  # of the noise, once an invariant call has drawn it
        self.runner: CallRunner
        self.finished: Finished | None = None  # if the rows ran apart

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        foreign = has_foreign_callback([*logits_processor, *stopping_criteria, self._streamer])
        request = read_request(model, input_ids, generation_config, model_kwargs, foreign)
        settings, as_dict = request.settings, request.settings.return_dict_in_generate
        self._keeps_cache = self._cache_was_given or bool(as_dict and not self._with_logprobs)
        self._request = request._replace(keeps_cache=self._keeps_cache)
        self._processors, self._criteria = logits_processor, stopping_criteria
        self._process = logits_processor
        if is_invariant(self._model):
            self._process = functools.partial(processors.in_step, logits_processor)
        wanted = {"scores": settings.output_scores, "logits": settings.output_logits}
        self._outputs: dict[str, Any] = {name: () for name in wanted if wanted[name] and as_dict}
        self._logprobs: list[Tensor] = []
        self._in_fp16 = model.dtype == torch.float16
        self._storages = self._runners.snapshot.storages() if self._runners and foreign else []

        if self._runners and self._runners.invariant and not self._runners.not_fused:
            sequences, logprobs = self._on_invariant_engine(model, self._runners)
        else:
            if self._wanted:
                give_up("the model is outside the fused families")
            sequences, logprobs = self._in_step(model)
        if not as_dict:
            return sequences
        self._outputs[compat.cache_keyword()] = request.cache if self._keeps_cache else None
        return output_of(logprobs, sequences=sequences, **self._outputs)

    def _on_invariant_engine(self, model: Any, runners: Runners) -> tuple[Tensor, Tensor | None]:
        """The rows run apart if that gains something, and nothing needs them in step."""
        request, engine = self._request, runners.engine
        if (cause := pacing.why_in_step(engine, request, self._processors, self._criteria)) is None:
            with contextlib.ExitStack() as call:
                speculation = speculation_for(self._wanted, runners, call)
                if speculation or pacing.may_not_fit(engine, request):
                    return self._apart(runners, speculation)
        elif self._wanted:
            give_up(cause)
        try:
            return self._in_step(model)
        except torch.OutOfMemoryError as error:
            if cause is None and self._streamer is not None:
                cause = "the streamer may have seen some of their tokens"
            if cause or len(request.input_ids) == 1:
                raise pacing.out_of_memory(engine, request, cause) from error
        # The rows' need was an estimate, and others use the card. The error no longer holds memory.
        return self._apart(runners, None)

    def _apart(
        self, runners: Runners, speculation: Speculation | None
    ) -> tuple[Tensor, Tensor | None]:
        with runners.in_turn():
            sequences, logprobs, self.finished = generate_apart(
                runners.bound_engine(), self._request, self._processors, self._criteria,
                self._streamer, speculation, self._with_logprobs, self._key,
            )  # fmt: skip
        return sequences, logprobs

    def _in_step(self, model: Any) -> tuple[Tensor, Tensor | None]:
        with self._prefilled() as (self.runner, logits):
            try:
                with compat.decoding(model):
                    sequences = self._sample(_last(logits))
            finally:
                self.runner.finish(self._request.cache if self._keeps_cache else None)
        return sequences, torch.stack(self._logprobs, 1) if self._with_logprobs else None

    def _prefilled(self) -> contextlib.AbstractContextManager[tuple[CallRunner, Tensor | Logits]]:
        if self._runners:
            return self._runners.using(self._request)
        untouched = UntouchedRunner(self._model, self._request, "the call is not served")
        return contextlib.nullcontext((untouched, untouched.prefill(self._request)))

    def _sample(self, logits: Logits) -> Tensor:
        """Where it can, each step starts before the sync that tells whether it is needed.

        It never starts before code of the caller's own, which may change the model.
        """
        request, invariant = self._request, is_invariant(self._model)
        text, settings, foreign = request.input_ids, request.settings, request.may_change_model
        pads = any(hasattr(criterion, "eos_token_id") for criterion in self._criteria)
        padding = compat.pad_token(settings) if pads else None
        shown = self._keeps_cache or self._outputs or padding is None
        shown = shown or (not invariant and has_foreign_callback(self._processors))
        guesses = isinstance(self.runner, PagedRunner) and text.device == logits.values.device
        sampler = Sampler(
            logits.values, self._processors, settings.do_sample, padding, invariant, guesses
        )
        self._key = sampler.key
        running = torch.ones(len(text), dtype=torch.bool, device=text.device)
        if self._streamer is not None:
            with self._calling_back():
                self._streamer.put(text.cpu())
        sampler.begin_token()
        while True:
            goes_on = text.shape[1] + 1 < settings.max_length
            ahead = goes_on and self.runner.can_launch_ahead(self._keeps_cache or foreign)
            tokens = self._next_tokens(sampler, logits, text, running, ahead and not foreign)
            text = torch.cat([text, tokens], -1)
            if ahead and not (foreign or self._launched):
                self.runner.launch_ahead(text)
            with self._calling_back():
                ended = self._criteria(text, self._outputs.get("scores"))
                if self._streamer is not None:
                    self._streamer.put(text[:, -1].cpu())
            running = running & ~ended
            if ahead and foreign:
                self.runner.launch_ahead(text)
            changed = foreign and self._model_has_changed()
            if not any(flags := running.tolist()):
                break
            if changed:
                sampler.stop_guessing()
                passes = text.shape[1] - request.input_ids.shape[1]
                self._hand_over(request.cache, _CHANGED).skip(passes)
            if isinstance(self.runner, PagedRunner) and not (shown or all(flags)):
                self.runner.drop(row for row, flag in enumerate(flags) if not flag)
            sampler.begin_token()
            logits = _last(self.runner.step(text))
        sampler.finish()
        if self._streamer is not None:
            self._streamer.end()
        return text

    def _next_tokens(
        self, sampler: Sampler, logits: Logits, text: Tensor, running: Tensor, may_launch: bool
    ) -> Tensor:
        """`[B, 1]`. It notes whether the next step was launched on them."""
        guess, sure = None, False
        if sampler.guesses:
            guess, sure = sampler.guess(logits, running, self._request.may_change_model)
        may_overflow = self._in_fp16 and self.runner.name
        self._launched = may_launch and guess is not None
        if may_launch and guess is not None:
            if may_overflow or self._outputs or self._with_logprobs or not sure:
                logits = logits._replace(values=logits.values.clone())
            self.runner.launch_ahead(guess)
        tokens = guess if sure or (guess is not None and sampler.is_sure()) else None
        if may_overflow and not logits.by_row().isfinite().all():
            sampler.stop_guessing()
            logits, tokens, guess = _last(self._start_over_untouched(text)), None, None
        if tokens is None and guess is not None and sampler.key is not None:
            tokens = sampler.settle(logits, running, self._process)
            self._launched = self._launched and torch.equal(tokens, guess)
        if tokens is None or self._outputs:
            step = {"logits": logits.by_row().to(text.device, torch.float32, copy=True)}
            if tokens is None or "scores" in self._outputs:
                with self._calling_back():
                    step["scores"] = self._process(text, step["logits"])
            for name in self._outputs:
                self._outputs[name] += (step[name],)
        if tokens is None:
            tokens = sampler.choose(step["scores"], running)
            self._launched = self._launched and guess is not None and torch.equal(tokens, guess)
        if self._with_logprobs:
            chosen, temperature = tokens[:, 0], temperature_of(self._request.settings)
            found = logprobs_of(logits.by_row(), chosen.to(logits.values.device), temperature)
            self._logprobs.append(torch.where(running, found.to(text.device), 0))
        return tokens

    def _calling_back(self) -> contextlib.AbstractContextManager[None]:
        if self._runners and self._request.may_change_model:
            return self._runners.copy.weights.following(self._model)
        return contextlib.nullcontext()

    def _model_has_changed(self) -> bool:
        """Under our steps, and in more than its tensors' values, which they follow."""
        if not (self._runners and self.runner.name):
            return False
        return self._runners.copy.is_behind or not self._runners.snapshot.holds(self._model)

    def _start_over_untouched(self, text: Tensor) -> Tensor:
        """The logits after `text`. Our cache is spoilt, and the request's is still as it came."""
        untouched = self._hand_over(None, why_not_finite(self._model) or NOT_FINITE)
        logits = untouched.prefill(self._request)
        for end in range(self._request.input_ids.shape[1], text.shape[1]):
            logits = untouched.step(text[:, : end + 1])
        return logits

    def _hand_over(self, cache: Any | None, cause: str) -> UntouchedRunner:
        if self._runners and self._runners.copy.weights.sharded:
            raise RuntimeError(f"{cause}, and one rank of a sharded model cannot go on alone")
        warnings.warn(f"generate goes on unaccelerated: {cause}", stacklevel=2)
        ours, untouched = self.runner, UntouchedRunner(self._model, self._request, cause)
        self.runner = untouched
        ours.finish(cache)
        if self._runners:
            self._runners.copy.hand_back(self._model)
        return untouched
