"""transformers' keywords for speculation, as the invariant mode reads them."""

import contextlib
import copy
import warnings
from typing import Any, NamedTuple

from .._compat.request import Unsupported
from .._compat.sharding import reshard
from .._engine.drafts import Speculation
from .._engine.memory import MOST_WIDTH
from .._model.families import family_of
from .._model.support import why_not_invariant
from .._runtime.arguments import integer
from .._runtime.wrappers import unwrapped
from .runners import Runners
from .support import require_generative, setting, why_model_unsupported

_LOOKUP = "prompt_lookup_num_tokens"


class Wanted(NamedTuple):
    most_drafts: int
    assistant: Any | None = None
    longest_match: int | None = None
    translated: bool = False  # the assistant has another tokenizer


def take_wanted(model: Any, keywords: dict[str, Any]) -> tuple[Wanted | None, dict[str, Any]]:
    """And the keywords of the same call without speculation. As in transformers, a lookup wins."""
    rest = dict(keywords)
    assistant, tokenizer = rest.pop("assistant_model", None), rest.pop("assistant_tokenizer", None)
    if (count := _count(model, keywords, _LOOKUP)) is not None:
        longest = _count(model, keywords, "max_matching_ngram_size")
        return Wanted(count, None, longest), _without_lookup(model, rest)
    if assistant is None:
        return None, keywords
    require_generative(assistant := unwrapped(assistant))
    sizes = [x.config.get_text_config().vocab_size for x in (assistant, model)]
    if sizes[0] != sizes[1] and tokenizer is None:
        raise ValueError(
            "assistant_model has a vocabulary of {} tokens; expected the model's {}".format(*sizes)
        )
    count = _count(model, keywords, "num_assistant_tokens") or _count(
        assistant, {}, "num_assistant_tokens"
    )
    return Wanted(count or MOST_WIDTH - 1, assistant, None, tokenizer is not None), rest


def _count(model: Any, keywords: dict[str, Any], name: str) -> int | None:
    count = setting(model, keywords, name)
    return None if count is None else integer(name, count, 1)


def _without_lookup(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """transformers deprecates keywords beside a generation config, so only the model's own needs one."""
    rest = {name: value for name, value in keywords.items() if name != _LOOKUP}
    if getattr(rest.get("generation_config"), _LOOKUP, None) is not None:
        rest["generation_config"] = copy.copy(rest["generation_config"])
        setattr(rest["generation_config"], _LOOKUP, None)
    return rest if setting(model, rest, _LOOKUP) is None else {**rest, _LOOKUP: None}


def give_up(cause: object) -> None:
    warnings.warn(f"generate makes no drafts: {cause}", stacklevel=3)


def speculation_for(
    wanted: Wanted | None, runners: Runners, call: contextlib.ExitStack
) -> Speculation | None:
    """For a model on the engine. It warns if there can be none. An assistant stands in for the `call`."""
    if wanted is None:
        return None
    try:
        if runners.engine.cache.has_states:
            raise Unsupported("the state of a gated delta net cannot be taken back by some tokens")
        if wanted.assistant is None:
            return Speculation(wanted.most_drafts, None, wanted.longest_match)
        if wanted.translated:
            raise Unsupported("the assistant has another tokenizer")
        own = _runners_of(wanted.assistant, runners)
        call.enter_context(own.copy.standing_in(wanted.assistant))
        return Speculation(wanted.most_drafts, own.bound_engine())
    except Unsupported as cause:
        give_up(cause)
        return None


def _runners_of(assistant: Any, target: Runners) -> Runners:
    """They run an invariant copy, so the assistant itself need not be accelerated."""
    own = target.assistants.get(assistant)
    if own and own.copy.weights.sharded:
        reshard(assistant)
    if own is None or not own.snapshot.holds(assistant):
        target.assistants.clear()
        reshard(assistant)
        if (family := family_of(assistant)) is None or family.has_delta_nets:
            raise Unsupported("the assistant is outside the fused families, or has delta nets")
        if assistant.device != target.engine.device:
            raise Unsupported(f"the assistant is on {assistant.device}")
        if cause := why_model_unsupported(assistant) or why_not_invariant(assistant):
            raise Unsupported(f"the assistant cannot run on the engine: {cause}")
        own = target.assistants[assistant] = Runners(assistant, as_assistant=True)
    return own
