"""A version of transformers that we have not tested must first show that the promise holds."""

import weakref
from typing import Any

import torch

from . import caches, compat
from .graphs import Graphs
from .loop import generate_with
from .request import NOT_FINITE, Unserved
from .trial_call import trial_settings

_verdicts: "weakref.WeakKeyDictionary[Graphs, str | None]" = weakref.WeakKeyDictionary()


def version_obstacle(model: Any, graphs: Graphs) -> str | None:
    if compat.version() <= compat.NEWEST_TESTED or graphs.invariant:  # which has its own trial
        return None
    if graphs not in _verdicts:
        try:
            with trial_settings(graphs.twin.model, 3):
                cause = None if _agrees(model, graphs) else "its logits differ"
        except (AttributeError, ImportError, KeyError, TypeError) as change:  # of an interface
            cause = f"{type(change).__name__}: {change}"
        version = "{}.{}".format(*compat.version())
        _verdicts[graphs] = cause and f"transformers {version} failed a trial call ({cause})"
    return _verdicts[graphs]


def _agrees(model: Any, graphs: Graphs) -> bool:
    """Two turns of a padded batch, through our loop and through transformers' own."""
    twin = graphs.twin.model
    keyword = compat.cache_name(twin)
    text = torch.tensor([[0, 0, 1, 2], [4, 3, 2, 1]], device=twin.device)
    mask, our_cache, their_cache = (text != 0).long(), None, None
    for _ in range(2):
        given = {"inputs": text, "attention_mask": mask}
        ours, tier = generate_with(model, graphs, {**given, keyword: our_cache})
        if tier.length is None:
            raise Unserved(NOT_FINITE)
        if their_cache is None:
            their_cache = caches.empty_static(twin, tier.length)
        theirs = twin.generate(**given, **{keyword: their_cache})
        if not all(map(torch.equal, ours.logits, theirs.logits)):
            return False
        text, our_cache = ours.sequences, ours[compat.cache_keyword()]
        mask = torch.nn.functional.pad(mask, (0, text.shape[1] - mask.shape[1]), value=1)
    return True
