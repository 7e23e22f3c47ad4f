"""A request of transformers, served by the engine."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from .._compat.masks import require_visible_keys, windows_kept
from .._compat.request import Request, require_room
from .._engine.cache import PagedCache
from .._engine.call import Call, Logits
from .._engine.prompts import Prompts
from .._engine.runner import Runner
from .._model.families import decoder_of
from .._model.rotary_tables import tables_branch
from .._model.training.inputs import text_positions
from .._model.training.texts import dropped_slots, find_texts, require_one_text
from . import cache_io

Tensor = torch.Tensor


class PagedRunner:
    """For one call."""

    name = "fused"

    def __init__(self, runner: Runner, length: int, ends: bool) -> None:
        """`length` is that of the static cache whose bits are wanted. If it `ends`, it can fill up."""
        self._runner, self.length, self._room = runner, length, length if ends else math.inf

    @property
    def graphed(self) -> bool:
        return self._call.graphed

    @property
    def eager_ops(self) -> list[str]:
        return list(self._call.eager_ops)

    @property
    def surprises(self) -> list[str]:
        """The eager ops that a kernel should have served."""
        return [note for note, surprising in self._call.eager_ops.items() if surprising]

    def prefill(self, request: Request) -> Logits:
        require_room(request.past + request.fed, self._room)
        steps = int(min(request.steps, self._room - request.past - request.fed))
        prompts = checked_prompts(self._runner, request, steps, self.length)
        cache, self._past = self._runner.cache, request.past
        self._call = Call(self._runner, prompts, kept_windows(cache, request.cache))
        return self._call.prefill(
            functools.partial(cache_io.load, self._call, cache, request.cache, request.past)
        )

    def can_launch_ahead(self, for_good: bool) -> bool:
        """A step that is never asked for leaves no trace, but in a rotary module that branches."""
        branches = tables_branch(decoder_of(self._runner.model).rotary_emb)
        return self._call.columns < self._room and not branches

    def launch_ahead(self, text: Tensor) -> None:
        self._call.launch(text[:, -1:].to(self._runner.device))

    def drop(self, rows: Iterable[int]) -> None:
        self._call.drop(rows)

    def step(self, text: Tensor) -> Logits:
        require_room(self._call.columns + 1, self._room)
        return self._call.step(text[:, -1:].to(self._runner.device))

    def finish(self, cache: Any | None) -> None:
        self._runner.join()
        if cache is not None:
            cache_io.store(self._call, self._runner.cache, cache, self._past)


def checked_prompts(runner: Runner, request: Request, steps: int, length: int) -> Prompts:
    inputs, fed, device = request.inputs, request.fed, runner.device
    embeddings, mask, positions = map(
        inputs.get, ("inputs_embeds", "attention_mask", "position_ids")
    )
    tokens = (request.input_ids if embeddings is None else embeddings)[:, -fed:].to(device)
    if (positions := text_positions(positions)) is not None:
        positions = positions[:, -fed:].to(device)
    is_token = torch.ones(len(tokens), request.past + fed, dtype=torch.bool, device="cpu")
    is_token = is_token if mask is None else mask.cpu() != 0
    if positions is None or not runner.mode.keeps_slots:
        positions = _text_positions(runner, request, tokens, is_token, positions)
    chunk, kept = request.settings.prefill_chunk_size, inputs.get("logits_to_keep", 0)
    return Prompts(tokens, positions, is_token.contiguous(), steps, length, chunk, kept)


def _text_positions(
    runner: Runner, request: Request, tokens: Tensor, is_token: Tensor, given: Tensor | None
) -> Tensor:
    """It raises for all that the invariant forward pass would not take as one text."""
    texts, cache = find_texts(tokens, request.past, is_token, given), runner.cache
    require_one_text(texts, is_token)
    if request.past:
        windows = [cache.windows[pool] for pool in cache.pool_of]
        require_visible_keys(request.cache, windows, texts.slots)
        for layer in cache.paged:
            dropped_slots(texts, request.cache.layers[layer].keys.shape[2] + request.fed)
    return texts.positions


def kept_windows(ours: PagedCache, theirs: Any) -> list[int | None]:
    """A pool keeps what its layers see, and what the request's cache would."""
    kept, shown_by_layer = list(ours.windows), dict(enumerate(windows_kept(theirs)))
    for layer in ours.paged:
        pool, shown = ours.pool_of[layer], shown_by_layer.get(layer)
        kept[pool] = (own := kept[pool]) and shown and max(own, shown)
    return kept
