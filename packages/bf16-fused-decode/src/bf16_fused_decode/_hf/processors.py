"""transformers' logits processors in the invariant mode: on any rows, with the same result for each."""

import copy
import functools
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from .._engine.cache import upload
from .._engine.rows import Contexts

Tensor = torch.Tensor
_TOP_P, _PENALTY = "TopPLogitsWarper", "RepetitionPenaltyLogitsProcessor"
# PyTorch orders their sums by the number of rows, or by a row's alignment.
_SUMMING = {
    *("TopHLogitsWarper", "MinPLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper"),
    *(_TOP_P, "EtaLogitsWarper", "LogitNormalization"),
}
_WITHOUT_TEXT = {
    *(*_SUMMING, "TemperatureLogitsWarper", "TopKLogitsWarper"),
    *("InfNanRemoveLogitsProcessor", "SuppressTokensLogitsProcessor"),
}
_AFTER_PROMPTS = {  # which know one length of all prompts
    *("MinNewTokensLengthLogitsProcessor", "ExponentialDecayLengthPenalty"),
    "SuppressTokensAtBeginLogitsProcessor",
}
# All that keep nothing of a row, or of an earlier step.
_BY_ROW = {
    *(*_WITHOUT_TEXT, *_AFTER_PROMPTS, _PENALTY, "MinLengthLogitsProcessor"),
    *("NoRepeatNGramLogitsProcessor", "SequenceBiasLogitsProcessor", "NoBadWordsLogitsProcessor"),
    *("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor"),
}


def known_name(callback: Any) -> str | None:
    """That of its class, if it is transformers'."""
    kind = type(callback)
    return kind.__name__ if kind.__module__.startswith("transformers.") else None


def needing_all_rows(processors: Iterable[Any], padded: bool = True) -> str | None:
    """The name of the first that must see each step of the whole batch."""
    served = _BY_ROW if padded else _BY_ROW - _AFTER_PROMPTS
    return next((type(x).__name__ for x in processors if known_name(x) not in served), None)


class _InAnyBatch:
    """A processor with its sums in float64, where their order no longer decides what is kept."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, text: Tensor | None, scores: Tensor) -> Tensor:
        if known_name(self._processor) == _TOP_P:
            return _top_p(self._processor, scores)
        return self._processor(text, scores.double()).to(scores.dtype)


def _in_any_batch(processor: Any) -> Any:
    return _InAnyBatch(processor) if known_name(processor) in _SUMMING else processor


def in_step(processors: Any, text: Tensor, scores: Tensor) -> Tensor:
    """For a column of the whole batch."""
    return type(processors)(map(_in_any_batch, processors))(text, scores)


def _top_p(warper: Any, scores: Tensor) -> Tensor:
    """A sort in float64 would take twice as long."""
    ascending, tokens = scores.sort(stable=True)
    aligned = scores.shape[1] % 4 == 0  # then all rows' softmaxes have one order
    shares = ascending.softmax(-1, dtype=torch.float32 if aligned else torch.float64)
    dropped = shares.cumsum(-1, dtype=torch.float64) <= 1 - warper.top_p
    dropped[:, -warper.min_tokens_to_keep :] = False
    return scores.masked_fill(dropped.scatter(1, tokens, dropped), warper.filter_value)


def apart(processors: Any, padded: Tensor | None, scores: Tensor, contexts: Contexts) -> Tensor:
    """For tokens at any places. The processors see the `padded` prompts, if there are any."""
    texts, lengths = contexts.texts, contexts.lengths
    if padded is not None:
        counts = [n - row.prompt_length for row, n in zip(contexts.rows, lengths, strict=True)]
        lengths = [padded.shape[1] + count for count in counts]
        texts = functools.cache(functools.partial(_with_padding, padded, contexts, max(counts)))
    for processor in processors:
        if (name := known_name(processor)) in _WITHOUT_TEXT:
            scores = _in_any_batch(processor)(None, scores)
        elif name == _PENALTY:  # which counts a token once, however often it is repeated
            scores = _penalty_of(processor, contexts, lengths, texts())(texts(), scores)
        else:
            scores = _by_length(processor, texts(), lengths, scores)
    return scores


def _penalty_of(processor: Any, contexts: Contexts, lengths: list[int], texts: Tensor) -> Any:
    """For these rows. It may ignore some first tokens: as many in all rows, or in each its own number."""
    ignored, own = processor.prompt_ignore_length, copy.copy(processor)
    if isinstance(ignored, Tensor):
        numbers = array("q", [row.index for row in contexts.rows] + lengths)
        indices, ends = upload(numbers, texts.device).view(2, -1)
        ignored = ignored.to(texts.device)[indices]
        own.prompt_ignore_length = ignored.masked_fill(ignored >= ends, texts.shape[1])
    elif ignored and ignored >= min(lengths):
        return lambda texts, scores: _by_length(processor, texts, lengths, scores)
    return own


def _with_padding(padded: Tensor, contexts: Contexts, longest: int) -> Tensor:
    rows, texts = contexts.rows, contexts.texts()
    numbers = array("q", [row.index for row in rows] + [row.prompt_length for row in rows])
    indices, starts = upload(numbers, texts.device).view(2, -1)
    places = starts[:, None] + torch.arange(longest, device=texts.device)
    return torch.cat([padded[indices], texts.gather(1, places.clamp(max=texts.shape[1] - 1))], 1)


def _by_length(processor: Any, texts: Tensor, lengths: list[int], scores: Tensor) -> Tensor:
    groups = defaultdict[int, list[int]](list)
    for place, length in enumerate(lengths):
        groups[length].append(place)
    for length, places in groups.items():
        picked = upload(array("q", places), scores.device)
        scores[picked] = processor(texts[picked, :length], scores[picked])
    return scores
