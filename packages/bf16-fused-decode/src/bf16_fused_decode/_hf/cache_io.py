"""Between a cache of transformers, with its padded columns, and the engine's pages."""

from typing import Any

import torch

from .._compat.recurrent import set_states, states_in
from .._compat.request import Unsupported
from .._engine.cache import PagedCache
from .._engine.call import Call
from .._engine.pages import SPARE_PAGE

Tensor = torch.Tensor


def load_keys(slots: Tensor, ours: PagedCache, theirs: Any) -> None:
    past = slots.shape[1]
    for index in ours.paged:
        layer = theirs.layers[index]
        held = min(layer.keys.shape[2], past)  # a window has only the latest columns
        pages, places = ours.locate(index, slots[:, past - held :])
        for target, source in zip(ours.layers[index], (layer.keys, layer.values), strict=False):
            _require_alike(target[:1, :, :0], source[:1, :, :0])
            target[pages, :, places] = source[:, :, :held].transpose(1, 2)


def load(call: Call, ours: PagedCache, theirs: Any, past: int) -> None:
    load_keys(call.slots(0, past), ours, theirs)
    numbers = call.states() if ours.has_states else None
    for index, states in ours.states.items():
        for target, source in zip(states[:2], states_in(theirs, index), strict=True):
            _require_alike(target, source)
            target[numbers] = source


def _require_alike(ours: Tensor, theirs: Tensor) -> None:
    if (ours.shape[1:], ours.dtype) != (theirs.shape[1:], theirs.dtype):
        raise Unsupported("the cache has another shape or dtype than this model's")


def store_keys(slots: Tensor, ours: PagedCache, theirs: Any) -> None:
    """Append these columns. Padding that was never computed gets zeros."""
    for index in ours.paged:
        # A window would keep a view of all that its last update brought.
        slides = index < len(theirs.layers) and theirs.layers[index].is_sliding
        for part in slots.tensor_split([-1], 1) if slides and slots.shape[1] > 1 else [slots]:
            pages, places = ours.locate(index, part)
            absent = (pages == SPARE_PAGE)[:, :, None, None]
            keys, values = (
                x[pages, :, places].masked_fill_(absent, 0).transpose(1, 2)
                for x in ours.layers[index][:2]
            )
            theirs.update(keys, values, index)


def store(call: Call, ours: PagedCache, theirs: Any, past: int) -> None:
    store_keys(call.slots(past, call.columns), ours, theirs)
    numbers = call.states() if ours.has_states else None
    for index, (recent, memory, _) in ours.states.items():
        set_states(theirs, index, recent[numbers], memory[numbers], call.columns)
