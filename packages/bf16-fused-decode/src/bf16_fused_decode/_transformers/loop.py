"""Our decoding loop, which transformers calls as a `custom_generate` once it has read the call."""

from typing import Any

import torch

from . import caches, compat
from .fused_tier import GrowingTier
from .graphs import Graphs
from .guessing import guesser_for
from .request import Request, Tier, Unserved
from .support import call_obstacle, restart_obstacle, setting

Tensor = torch.Tensor


def generate_with(graphs: Graphs, keywords: dict[str, Any]) -> tuple[Any, Tier]:
    """The result of the twin's `generate` with our loop, and the tier that served it.

    transformers gives such a loop no streamer, and the stop strings no tokenizer.
    """
    from transformers import StoppingCriteriaList, StopStringCriteria

    twin, keywords = graphs.twin.model, dict(keywords)
    loop = _Loop(graphs, keywords.pop("streamer", None), compat.given_cache(keywords) is not None)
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

    def __init__(self, graphs: Graphs, streamer: Any, cache_was_given: bool) -> None:
        self._graphs, self._streamer, self._cache_was_given = graphs, streamer, cache_was_given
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
        settings, name = generation_config, compat.cache_name(model)
        cache = model_kwargs.pop(name, None)
        if obstacle := call_obstacle(settings, cache, model_kwargs):
            raise Unserved(obstacle)
        past = caches.tokens_in(cache)
        fed = _tokens_to_feed(settings, input_ids, past, model_kwargs)
        request = Request(input_ids, settings, model_kwargs, name, cache, past, fed)
        if obstacle := restart_obstacle(model, request):
            raise Unserved(obstacle)
        kept = self._cache_was_given or settings.return_dict_in_generate

        with self._graphs.using(request) as (tier, logits):
            self.tier = tier
            if model.dtype == torch.float16 and not logits.isfinite().all():
                raise Unserved("logits are not finite, as when eager attention overflows fp16")
            try:
                with compat.decoding(model):
                    sequences, outputs = self._sample(
                        input_ids, logits, logits_processor, stopping_criteria, settings, kept
                    )
            finally:
                tier.finish(cache if kept else None)
        if not settings.return_dict_in_generate:
            return sequences
        from transformers.generation import GenerateDecoderOnlyOutput

        outputs[compat.cache_keyword()] = cache
        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs)

    def _sample(
        self,
        text: Tensor,
        step_logits: Tensor,
        processors: Any,
        criteria: Any,
        settings: Any,
        keeps_cache: bool,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Where it can, each step starts before the sync that tells whether it is needed."""
        wanted = {"scores": settings.output_scores, "logits": settings.output_logits}
        outputs: dict[str, Any] = {
            n: () for n in wanted if wanted[n] and settings.return_dict_in_generate
        }
        ends_early = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        padding = compat.pad_token(settings) if ends_early else None
        running = torch.ones(len(text), dtype=torch.bool, device=text.device)
        tier, guesser = self.tier, None
        if isinstance(tier, GrowingTier) and text.device == step_logits.device:
            like = step_logits[:, -1]
            guesser = guesser_for(tier.decoder, like, processors, settings.do_sample, padding)

        def chosen(scores: Tensor) -> Tensor:
            if settings.do_sample:
                generator = guesser.generator if guesser else None
                tokens = torch.multinomial(scores.softmax(-1), 1, generator=generator)
            else:
                tokens = scores.argmax(-1, keepdim=True)
            if padding is None:
                return tokens
            return torch.where(running[:, None], tokens, padding.to(text.device))

        if self._streamer is not None:
            self._streamer.put(text.cpu())
        if guesser:
            guesser.draw_noise()
        while True:
            logits = step_logits[:, -1].to(text.device, torch.float32, copy=True)
            ahead = text.shape[1] + 1 < settings.max_length and tier.can_launch_ahead(keeps_cache)
            tokens = guesser.launch_step(logits, running) if ahead and guesser else None
            step_outputs = {"logits": logits}
            if tokens is None or "scores" in outputs:
                step_outputs["scores"] = processors(text, logits)
            for name in outputs:
                outputs[name] += (step_outputs[name],)
            if tokens is None:
                tokens = chosen(step_outputs["scores"])
                if ahead and guesser:
                    guesser.correct(tokens)
            text = torch.cat([text, tokens], -1)
            if ahead and not guesser:
                tier.launch_ahead(text)
            running = running & ~criteria(text, outputs.get("scores"))
            if self._streamer is not None:
                self._streamer.put(text[:, -1].cpu())
            if not running.any():
                break
            if guesser:
                guesser.draw_noise()  # beside the step
            step_logits = tier.step(text)
        if self._streamer is not None:
            self._streamer.end()
        return text, outputs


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
