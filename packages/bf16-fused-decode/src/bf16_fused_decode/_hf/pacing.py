"""Whether the rows of an invariant call must run in step, or had better run apart."""

from typing import Any

import torch

from .._compat import caches
from .._compat.request import Request
from .._engine import memory
from .._engine.runner import Runner
from . import processors as adapted
from .paged import kept_windows
from .support import why_call_not_fused

_LENGTH, END_TOKENS, STRINGS = "MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria"


def why_in_step(engine: Runner, request: Request, processors: Any, criteria: Any) -> str | None:
    """Why each token of an invariant call must wait for its whole column."""
    model, settings = engine.model, request.settings
    kinds = [adapted.known_name(x) for x in criteria]
    if request.may_change_model:
        return "a processor, criterion or streamer of your own sees each step of all rows"
    if request.keeps_cache and (cause := _why_cache_in_step(engine, request)):
        return f"the call takes or returns a cache {cause}"
    if settings.return_dict_in_generate and (settings.output_scores or settings.output_logits):
        return "the call returns the logits or the scores of all rows"
    if request.inputs.get("inputs_embeds") is not None:
        return "the call has inputs_embeds"
    if request.input_ids.device != model.device:
        return f"input_ids is on {request.input_ids.device}"
    if name := adapted.needing_all_rows(processors):
        return f"{name} sees each step of all rows"
    for kind, criterion in zip(kinds, criteria, strict=True):
        usual = kind == _LENGTH and criterion.max_length == settings.max_length
        if not (usual or kind in (END_TOKENS, STRINGS)):
            return f"{type(criterion).__name__} sees each step of all rows"
    if STRINGS in kinds and END_TOKENS not in kinds and len(request.input_ids) > 1:
        return "with no end token, a row goes on after its stop string"
    return why_call_not_fused(model, request, True)


def _why_cache_in_step(engine: Runner, request: Request) -> str | None:
    if len(request.input_ids) > 1:  # which has keys for the padding after a row's end
        return "of several rows; with output_logprobs=True it returns none"
    if engine.cache.has_states or caches.static_length(request.cache):
        return "that is static or has states"
    if kept_windows(engine.cache, request.cache) != engine.cache.windows:
        return "that keeps more than the model's windows"
    return None


def _need_in_step(engine: Runner, request: Request) -> int:
    """The most bytes, if no row ends early or shares a page, and none has padding."""
    rows = len(request.input_ids)
    return engine.footprint.in_step(rows, rows * (request.past + request.fed), request.steps)


def may_not_fit(engine: Runner, request: Request) -> bool:
    """Pages grow by halves. A single row has none to wait for."""
    if (rows := len(request.input_ids)) == 1 or rows > memory.STEP_TOKENS:
        return rows > 1
    return 2 * _need_in_step(engine, request) > memory.free_bytes(engine.device)


def out_of_memory(engine: Runner, request: Request, cause: str | None) -> torch.OutOfMemoryError:
    """Of one row, or of several that ran in step for a `cause`."""
    if len(request.input_ids) == 1:
        tokens, free = request.past + request.fed, memory.free_bytes(engine.device)
        message = engine.footprint.why_no_room(0, tokens, tokens + request.steps + 1, free)
    else:
        need = memory.in_words(_need_in_step(engine, request))
        message = f"the rows need up to {need} together, and cannot wait their turn, as {cause}"
    return torch.OutOfMemoryError(message)
