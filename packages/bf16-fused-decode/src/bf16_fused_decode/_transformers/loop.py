"""Our decoding loop, which transformers calls as a `custom_generate` once it has read the call."""

import warnings
from typing import Any

import torch

from . import caches, compat
from .foreign_code import has_foreign_callback
from .fused_tier import GrowingTier
from .graphs import Graphs
from .guessing import guesser_for
from .request import NOT_FINITE, Request, Tier, Unserved
from .support import call_obstacle, restart_obstacle, setting, weights_obstacle
from .untouched_tier import UntouchedTier

Tensor = torch.Tensor
_CHANGED = "the model has changed during the call"


def generate_with(model: Any, graphs: Graphs, keywords: dict[str, Any]) -> tuple[Any, Tier]:
    """The result of the twin's `generate` with our loop, and the tier that ended it.

    transformers gives such a loop no streamer, and the stop strings no tokenizer.
    """
    from transformers import StoppingCriteriaList, StopStringCriteria

    twin, keywords = graphs.twin.model, dict(keywords)
    streamer, cache = keywords.pop("streamer", None), compat.given_cache(keywords)
    loop = _Loop(model, graphs, streamer, cache is not None)
    strings, tokenizer = setting(twin, keywords, "stop_strings"), keywords.get("tokenizer")
    if strings is not None and tokenizer is not None:
        criteria = list(keywords.get("stopping_criteria") or ())
        if not any(type(criterion) is StopStringCriteria for criterion in criteria):
            criteria.append(StopStringCriteria(tokenizer, strings))
        keywords.update(stop_strings=None, stopping_criteria=StoppingCriteriaList(criteria))
    result = twin.generate(**{**keywords, "custom_generate": loop})
    return result, loop.tier


class _Loop:
    """One call. It raises `Unserved` only before anything that the caller could see has happened."""

    def __init__(self, model: Any, graphs: Graphs, streamer: Any, cache_was_given: bool) -> None:
        self._model, self._graphs = model, graphs
        self._streamer, self._cache_was_given = streamer, cache_was_given
        self.tier: Tier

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
        settings, cache = request.settings, request.cache
        kept = self._cache_was_given or settings.return_dict_in_generate

        with self._graphs.using(request) as (self.tier, logits):
            try:
                with compat.decoding(model):
                    sequences, outputs = self._sample(
                        request, logits, logits_processor, stopping_criteria, kept
                    )
            finally:
                self.tier.finish(cache if kept else None)
        if not settings.return_dict_in_generate:
            return sequences
        from transformers.generation import GenerateDecoderOnlyOutput

        outputs[compat.cache_keyword()] = cache
        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs)

    def _sample(
        self,
        request: Request,
        step_logits: Tensor,
        processors: Any,
        criteria: Any,
        keeps_cache: bool,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Where it can, each step starts before the sync that tells whether it is needed.

        It never starts before code of the caller's own, which may change the model.
        """
        text, settings, foreign = request.input_ids, request.settings, request.may_change_model
        wanted = {"scores": settings.output_scores, "logits": settings.output_logits}
        outputs: dict[str, Any] = {
            n: () for n in wanted if wanted[n] and settings.return_dict_in_generate
        }
        ends_early = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        padding = compat.pad_token(settings) if ends_early else None
        running = torch.ones(len(text), dtype=torch.bool, device=text.device)
        guesser, may_overflow = None, self._model.dtype == torch.float16
        if isinstance(self.tier, GrowingTier) and text.device == step_logits.device and not foreign:
            like = step_logits[:, -1]
            guesser = guesser_for(self.tier.decoder, like, processors, settings.do_sample, padding)

        def chosen(scores: Tensor, generator: torch.Generator | None) -> Tensor:
            if settings.do_sample:
                tokens = torch.multinomial(scores.softmax(-1), 1, generator=generator)
            else:
                tokens = scores.argmax(-1, keepdim=True)
            if padding is None:
                return tokens
            return torch.where(running[:, None], tokens, padding.to(text.device))

        def latest(logits: Tensor) -> Tensor:
            return logits[:, -1].to(text.device, torch.float32, copy=True)

        if self._streamer is not None:
            self._streamer.put(text.cpu())
        if guesser:
            guesser.draw_noise()
        while True:
            logits, generator = latest(step_logits), guesser.generator if guesser else None
            goes_on = text.shape[1] + 1 < settings.max_length
            ahead = goes_on and self.tier.can_launch_ahead(keeps_cache)
            tokens = guesser.launch_step(logits, running) if ahead and guesser else None
            if may_overflow and self.tier.name and not logits.isfinite().all():
                logits = latest(self._start_over_untouched(request, text))
                tokens, guesser, ahead = None, None, False
            step_outputs = {"logits": logits}
            if tokens is None or "scores" in outputs:
                step_outputs["scores"] = processors(text, logits)
            for name in outputs:
                outputs[name] += (step_outputs[name],)
            if tokens is None:
                tokens = chosen(step_outputs["scores"], generator)
                if ahead and guesser:
                    guesser.correct(tokens)
            text = torch.cat([text, tokens], -1)
            if ahead and not (guesser or foreign):
                self.tier.launch_ahead(text)
            running = running & ~criteria(text, outputs.get("scores"))
            if self._streamer is not None:
                self._streamer.put(text[:, -1].cpu())
            changed = foreign and self._model_has_changed()
            if ahead and foreign and not changed:
                self.tier.launch_ahead(text)
            if not running.any():
                break
            if changed:
                passes = text.shape[1] - request.input_ids.shape[1]
                self._hand_over(request, request.cache, _CHANGED).skip(passes)
            if guesser:
                guesser.draw_noise()  # beside the step
            step_logits = self.tier.step(text)
        if self._streamer is not None:
            self._streamer.end()
        return text, outputs

    def _model_has_changed(self) -> bool:
        """Under our steps, and in more than its tensors' values, which they follow."""
        if self.tier.name is None:
            return False
        return self._graphs.twin.is_behind or not self._graphs.are_for(self._model)

    def _start_over_untouched(self, request: Request, text: Tensor) -> Tensor:
        """The logits after `text`. Our cache is spoilt, and the request's is still as it came."""
        cause = weights_obstacle(self._model) or NOT_FINITE
        logits = self._hand_over(request, None, cause).prefill(request)
        for end in range(request.input_ids.shape[1], text.shape[1]):
            logits = self.tier.step(text[:, : end + 1])
        return logits

    def _hand_over(self, request: Request, cache: Any | None, cause: str) -> UntouchedTier:
        warnings.warn(f"generate goes on unaccelerated: {cause}", stacklevel=2)
        ours, untouched = self.tier, UntouchedTier(self._model, request, cause)
        self.tier = untouched
        ours.finish(cache)
        self._graphs.twin.hand_back(self._model)
        return untouched


def read_request(
    model: Any, input_ids: Tensor, settings: Any, inputs: dict[str, Any], may_change_model: bool
) -> Request:
    """From what transformers hands to a loop. It raises `Unserved` for a call that no tier serves."""
    cache = inputs.pop(name := compat.cache_name(model), None)
    if obstacle := call_obstacle(settings, cache, inputs) or caches.kind_obstacle(cache):
        raise Unserved(obstacle)
    past = caches.tokens_in(cache)
    fed = _tokens_to_feed(settings, input_ids, past, inputs)
    request = Request(input_ids, settings, inputs, name, cache, past, fed, may_change_model)
    if obstacle := restart_obstacle(model, request):
        raise Unserved(obstacle)
    return request


def _tokens_to_feed(settings: Any, input_ids: Tensor, past: int, inputs: dict[str, Any]) -> int:
    """A prompt may repeat what the cache holds, which its mask then tells."""
    embeddings = inputs.get("inputs_embeds")
    masked = compat.mask_length(settings, inputs.get("attention_mask"))
    given = (input_ids if embeddings is None else embeddings).shape[1]
    fed = given - past if masked == given or embeddings is not None else given
    if fed < 1 or masked != past + fed:
        raise Unserved(
            f"the cache's {past} tokens and the prompt's {given} do not fit a mask of {masked}"
        )
    if settings.prefill_chunk_size and (past or embeddings is not None):
        raise Unserved("prefill_chunk_size is supported only for token ids and an empty cache")
    return fed
