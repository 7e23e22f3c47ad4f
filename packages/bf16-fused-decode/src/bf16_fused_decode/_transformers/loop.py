"""Our decoding loop, which transformers calls as a `custom_generate` once it has read the call."""

from collections.abc import Callable
from typing import Any

import torch

from .._runtime.integers import ceil_div, power_of_two_below
from . import caches, compat
from .graphs import Graph, Graphs
from .support import Unserved, call_obstacle, setting

Tensor = torch.Tensor
_STEP_DIFFERS = "everything: a whole step differs from the model's"


def rounded_length(needed: int) -> int:
    """Few distinct lengths, so that graphs are reused, at an eighth more keys at most."""
    step = max(256, power_of_two_below(needed) // 8)
    return max(ceil_div(needed, step), 1) * step


def generate_with(graphs: Graphs, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The result of the twin's `generate` with our loop, and the fields of its `Run`.

    transformers gives such a loop no streamer, and the stop strings no tokenizer.
    """
    from transformers import StoppingCriteriaList, StopStringCriteria

    twin, keywords = graphs.twin, dict(keywords)
    loop = _Loop(graphs, keywords.pop("streamer", None), compat.given_cache(keywords) is not None)
    strings, tokenizer = setting(twin, keywords, "stop_strings"), keywords.get("tokenizer")
    if strings is not None and tokenizer is not None:
        criteria = list(keywords.get("stopping_criteria") or ())
        if not any(type(criterion) is StopStringCriteria for criterion in criteria):
            criteria.append(StopStringCriteria(tokenizer, strings))
        keywords.update(stop_strings=None, stopping_criteria=StoppingCriteriaList(criteria))
    result = twin.generate(**{**keywords, "custom_generate": loop})
    return result, loop.run


class _Loop:
    """One call. It raises `Unserved` only before anything that the caller could see has happened."""

    def __init__(self, graphs: Graphs, streamer: Any, cache_was_given: bool) -> None:
        self._graphs, self._streamer, self._cache_was_given = graphs, streamer, cache_was_given
        self.run: dict[str, Any] = {}

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        settings, keyword = generation_config, compat.cache_keyword()
        theirs = model_kwargs.pop(keyword, None)
        if obstacle := call_obstacle(model, settings, input_ids, theirs, model_kwargs):
            raise Unserved(obstacle)
        past = int(theirs.get_seq_length())
        fed = _tokens_to_feed(settings, input_ids, past, model_kwargs)
        needed = past + fed + settings.max_length - input_ids.shape[1] - 1
        kept = self._cache_was_given or settings.return_dict_in_generate

        length = caches.static_length(theirs) or rounded_length(needed)
        with self._graphs.using(len(input_ids), length) as graph:
            decoder, cache, exact = graph
            self.run = {
                "cache_length": caches.static_length(cache),
                "graphed": exact and decoder.graphed,
                "eager_ops": tuple(decoder.ops.eager_ops) if exact else (_STEP_DIFFERS,),
            }
            decoder.require_room(past + fed)
            caches.load(cache, theirs, past)
            inputs = {**model_kwargs, keyword: cache}
            logits = _prefill(model, settings, input_ids, fed, inputs)
            if model.dtype == torch.float16 and not logits.isfinite().all():
                raise Unserved("logits are not finite, as when eager attention overflows fp16")
            steps = _FusedSteps(graph, past + fed, inputs) if exact else _OwnSteps(model, inputs)
            try:
                with compat.decoding(model):
                    sequences, outputs = self._sample(
                        input_ids, logits, logits_processor, stopping_criteria, settings,
                        steps.next, None if kept else steps.launch_ahead,
                    )  # fmt: skip
            finally:
                tokens = steps.finish(kept)
                if kept:
                    caches.store(cache, theirs, tokens)
        if not settings.return_dict_in_generate:
            return sequences
        from transformers.generation import GenerateDecoderOnlyOutput

        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs, **{keyword: theirs})

    def _sample(
        self,
        text: Tensor,
        step_logits: Tensor,
        processors: Any,
        criteria: Any,
        settings: Any,
        step: Callable[[Tensor], Tensor],
        launch_ahead: Callable[[Tensor], None] | None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """With `launch_ahead`, each step starts before the sync that tells whether it is needed."""
        wanted = {"scores": settings.output_scores, "logits": settings.output_logits}
        outputs: dict[str, Any] = {
            n: () for n in wanted if wanted[n] and settings.return_dict_in_generate
        }
        ends_early = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        padding = compat.pad_token(settings) if ends_early else None
        running = torch.ones(len(text), dtype=torch.bool, device=text.device)
        if self._streamer is not None:
            self._streamer.put(text.cpu())
        while True:
            logits = step_logits[:, -1].to(text.device, torch.float32, copy=True)
            step_outputs = {"logits": logits, "scores": (scores := processors(text, logits))}
            for name in outputs:
                outputs[name] += (step_outputs[name],)
            if settings.do_sample:
                tokens = torch.multinomial(scores.softmax(-1), 1)
            else:
                tokens = scores.argmax(-1, keepdim=True)
            if padding is not None:
                tokens = torch.where(running[:, None], tokens, padding.to(text.device))
            text = torch.cat([text, tokens], -1)
            if launch_ahead and text.shape[1] < settings.max_length:
                launch_ahead(text)
            running = running & ~criteria(text, outputs.get("scores"))
            if self._streamer is not None:
                self._streamer.put(tokens[:, 0].cpu())
            if not running.any():
                break
            step_logits = step(text)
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


def _prefill(
    model: Any, settings: Any, input_ids: Tensor, fed: int, inputs: dict[str, Any]
) -> Tensor:
    chunk = settings.prefill_chunk_size
    if not chunk:
        return _forward(
            model, input_ids, next_sequence_length=fed, is_first_iteration=True, **inputs
        )
    for start in range(0, fed, chunk):
        so_far = {
            name: inputs[name][:, : start + chunk]
            for name in ("attention_mask", "position_ids")
            if inputs.get(name) is not None
        }
        logits = _forward(model, input_ids[:, start : start + chunk], **{**inputs, **so_far})
    return logits


def _forward(model: Any, input_ids: Tensor, **inputs: Any) -> Tensor:
    return model(
        **model.prepare_inputs_for_generation(input_ids, **inputs), return_dict=True
    ).logits


class _FusedSteps:
    def __init__(self, graph: Graph, tokens: int, inputs: dict[str, Any]) -> None:
        self._decoder = graph.decoder
        self._decoder.start(
            tokens, inputs.get("attention_mask"), inputs["position_ids"][:, -1:] + 1
        )

    def next(self, text: Tensor) -> Tensor:
        return self._decoder.step(text[:, -1:])

    def launch_ahead(self, text: Tensor) -> None:
        self._decoder.launch_ahead(text[:, -1:])

    def finish(self, cache_is_kept: bool) -> int:
        self._decoder.join()
        return self._decoder.settle() if cache_is_kept else 0


class _OwnSteps:
    """The model's forward pass, where the fused step does not equal it."""

    launch_ahead = None

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self._model, self._inputs = model, inputs

    def next(self, text: Tensor) -> Tensor:
        inputs = self._inputs
        inputs["position_ids"] = inputs["position_ids"][:, -1:] + 1
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = torch.nn.functional.pad(
                inputs["attention_mask"], (0, 1), value=1
            )
        return _forward(self._model, text, next_sequence_length=1, **inputs)

    def finish(self, cache_is_kept: bool) -> int:
        return int(self._inputs[compat.cache_keyword()].get_seq_length())
