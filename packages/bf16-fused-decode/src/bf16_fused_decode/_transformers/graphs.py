"""A model's twin with its tiers, each checked once and kept for later calls."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._invariant import forwards
from .._step.families import family_of
from . import caches
from .fused_tier import FusedTier
from .invariant_tier import InvariantTier
from .own_tier import OwnTier
from .request import Request, Tier, Unserved
from .substitutes import Substitutes
from .support import (
    fused_call_obstacle,
    fused_obstacle,
    model_obstacle,
    own_step_obstacle,
    weights_obstacle,
)
from .toolchain import needing_triton
from .trial_call import try_static_cache
from .twin import Twin, fingerprint
from .watchlist import Watchlist

_KEPT_TIERS = 2  # each holds a whole KV cache


class Graphs:
    def __init__(self, model: Any) -> None:
        self.twin = Twin(model)
        self.invariant = forwards.is_invariant(model)
        if self.invariant:
            forwards.install(self.twin.model, watched=False)
        self._not_fused = None if self.invariant else fused_obstacle(model)
        self._kept: dict[object, Tier] = {}
        self._refusals: dict[object, str] = {}
        self._released: torch.cuda.Event | None = None
        self._fingerprint, self._watchlist = fingerprint(model), Watchlist(model)

    def are_for(self, model: Any) -> bool:
        """Whether the model can be served, and is as it was but for its tensors' values."""
        if self._watchlist.unchanged(model):
            return True
        if model_obstacle(model) or forwards.is_invariant(model) != self.invariant:
            return False
        if fingerprint(model) != self._fingerprint:
            return False
        self._watchlist = Watchlist(model)
        return True

    @contextlib.contextmanager
    def using(self, request: Request) -> Iterator[tuple[Tier, torch.Tensor]]:
        """A tier, and the logits of its prefill.

        This use is ordered after the one before it, which may have been on another stream.
        """
        device = self.twin.model.device
        with on_card(device):
            if self._released:
                self._released.wait()
            try:
                with needing_triton():
                    prefilled = self._prefilled(request)
                yield prefilled
            finally:
                if device.type == "cuda":
                    self._released = torch.cuda.current_stream().record_event()

    def _prefilled(self, request: Request) -> tuple[Tier, torch.Tensor]:
        model, rows, tokens = self.twin.model, len(request.input_ids), request.past + request.fed
        family, fused = family_of(model), not (self._not_fused or fused_call_obstacle(request))
        if self.invariant and not fused:
            raise Unserved(fused_call_obstacle(request))
        names = frozenset(request.inputs)
        if not fused and (refusal := self._refusals.get(names) or self._trial[0]):
            raise Unserved(refusal)
        length = caches.static_length(request.cache) or caches.rounded_length(
            tokens + request.steps
        )
        usual = caches.empty_static(model, length)
        if obstacle := caches.cache_obstacle(model, request.cache, rows, usual):
            raise Unserved(obstacle)
        key = (fused, rows, caches.static_length(usual))  # many lengths may give one cache

        if family and self.invariant:
            longest = tokens + request.steps  # its sliding layers store every key
            make = functools.partial(InvariantTier, model, family, rows, longest, tokens)
            tier = self._tier((rows, caches.rounded_length(longest)), make)
            return tier, tier.prefill(request)
        if family and fused:
            tier = self._tier(key, lambda: FusedTier(model, family, rows, length, tokens))
            if not tier.exact:
                del self._kept[key], tier
                require_finite_weights(model)
                self._not_fused = "a whole fused step differs from the model's"
                warnings.warn(
                    f"{self._not_fused}, so its own step runs; see verify()", stacklevel=2
                )
                return self._prefilled(request)
            logits = tier.prefill(request)
            if tier.surprises:
                warnings.warn("these ops run eagerly: " + "; ".join(tier.surprises), stacklevel=2)
                tier.surprises.clear()
            return tier, logits

        cause = self._not_fused or fused_call_obstacle(request)
        tier = self._tier(
            key, lambda: OwnTier(model, Substitutes(model, self._trial[1]), length, cause)
        )
        try:
            return tier, tier.prefill(request)
        except Unserved as obstacle:
            del self._kept[key]
            if tier.refused_for_good:
                self._refusals[names] = str(obstacle)
            raise

    @functools.cached_property
    def _trial(self) -> tuple[str | None, bool]:
        obstacle = own_step_obstacle(self.twin.model)
        result = (obstacle, False) if obstacle else try_static_cache(self.twin.model)
        if result[0]:
            require_finite_weights(self.twin.model)
        return result

    def _tier(self, key: object, make: Callable[[], Tier]) -> Any:
        if key not in self._kept:
            while len(self._kept) >= _KEPT_TIERS:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = make()
        self._kept[key] = self._kept.pop(key)
        return self._kept[key]


def require_finite_weights(model: Any) -> None:
    """Before a failed self-check is remembered, since the weights may be mended in place."""
    if obstacle := weights_obstacle(model):
        raise Unserved(obstacle)


def on_card(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
