"""A model's eager copy with its runners, which are checked once and kept for later calls."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from .._any_model.invariant_step import InvariantStepRunner
from .._any_model.runner import GraphedStep, OwnStepRunner
from .._any_model.substitutes import Substitutes
from .._any_model.trial_call import Trial, try_static_cache
from .._compat import caches
from .._compat.masks import windows_kept, windows_of
from .._compat.request import Request, Unsupported
from .._compat.sharding import reshard
from .._engine.call import Logits
from .._engine.runner import Runner
from .._model.exact import ExactMode
from .._model.families import decoder_of, family_of
from .._model.invariant import InvariantMode
from .._model.support import why_not_finite, why_not_shardable
from .._model.training import forwards
from .._model.training.proof import require_proof
from .._runtime.hardware import hardware_for
from .eager_copy import EagerCopy
from .paged import PagedRunner
from .snapshot import Snapshot
from .support import why_call_not_fused, why_not_fused, why_own_step_unsupported
from .toolchain import needing_triton

Tensor = torch.Tensor
_KEPT_OWN_STEPS = 2  # each holds a whole KV cache


class CallRunner(Protocol):
    """What the loop asks of a runner, for one call at a time."""

    @property
    def name(self) -> str | None: ...

    @property
    def length(self) -> int | None:
        """Of the static cache whose bits it gives."""

    @property
    def graphed(self) -> bool: ...

    @property
    def eager_ops(self) -> list[str]: ...

    def prefill(self, request: Request) -> Tensor | Logits:
        """It leaves the request's cache as it is, and may raise `Unsupported`."""

    def step(self, text: Tensor) -> Tensor | Logits:
        """The logits after the text's last token. The next launch overwrites them."""

    def can_launch_ahead(self, for_good: bool) -> bool:
        """`for_good` if the cache may be looked at after a step that was never asked for."""

    def launch_ahead(self, text: Tensor) -> None:
        """Begin that step."""

    def finish(self, cache: Any | None) -> None:
        """End the call, and bring `cache` up to date."""


class Runners:
    def __init__(self, model: Any, as_assistant: bool = False) -> None:
        """An assistant's copy is invariant, whatever the model is."""
        self.invariant = as_assistant or forwards.is_invariant(model)
        if forwards.is_invariant(model):
            forwards.install(model)  # the copy's roundings would hide a dtype that it refuses
        self.copy, self.snapshot = EagerCopy(model, self.invariant), Snapshot(model)
        self.self_check: tuple[str | None] | None = None  # its verdict, once it has run
        self.assistants: weakref.WeakKeyDictionary[Any, Runners] = weakref.WeakKeyDictionary()
        self._own_steps: dict[object, GraphedStep] = {}
        self._refusals: dict[object, str] = {}
        self._warned: set[str] = set()
        self._released: torch.cuda.Event | None = None

    @functools.cached_property
    def not_fused(self) -> str | None:
        if self.invariant and family_of(self.copy.model):
            return None
        return why_not_fused(self.copy.model, bool(self.copy.autocast))

    @functools.cached_property
    def engine(self) -> Runner:
        model = self.copy.model
        family, windows = family_of(model), windows_of(decoder_of(model), not self.invariant)
        if family is None or windows is None:
            raise Unsupported("the model's masks are not causal")
        return Runner(
            model, (InvariantMode if self.invariant else ExactMode)(model, family), windows
        )

    def bound_engine(self) -> Runner:
        """While the copy stands in."""
        self.engine.bind(self.copy.weights.addresses)
        return self.engine

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """This use is ordered after the one before it, which may have been on another stream."""
        with on_card(self.copy.model.device):
            if self._released:
                self._released.wait()
            try:
                yield
            finally:
                self._release()

    @contextlib.contextmanager
    def using(self, request: Request) -> Iterator[tuple[CallRunner, Tensor | Logits]]:
        """A runner, and the logits of its prefill."""
        with self.in_turn(), contextlib.ExitStack() as afterwards:
            with needing_triton():
                prefilled = self._prefilled(request, afterwards)
            yield prefilled

    def _release(self) -> None:
        if self.copy.model.device.type == "cuda":
            self._released = torch.cuda.current_stream().record_event()

    def warn_of_eager_ops(self, runner: object) -> None:
        surprises = runner.surprises if isinstance(runner, PagedRunner) else []
        if new := [note for note in surprises if note not in self._warned]:
            self._warned.update(new)
            warnings.warn("these ops run eagerly: " + "; ".join(new), stacklevel=3)

    def _prefilled(
        self, request: Request, afterwards: contextlib.ExitStack
    ) -> tuple[CallRunner, Tensor | Logits]:
        model, rows = self.copy.model, len(request.input_ids)
        of_call = why_call_not_fused(model, request, self.invariant)
        if self.invariant and of_call:
            raise Unsupported(of_call)
        not_fused = self.not_fused or of_call
        if not_fused and (refusal := self._refusals.get(frozenset(request.inputs))):
            raise Unsupported(refusal)
        if not_fused and not self.invariant and (refusal := self._why_no_own_step(request)):
            raise Unsupported(refusal)
        given = caches.static_length(request.cache)
        length = given or caches.rounded_length(request.past + request.fed + request.steps)
        usual = caches.empty_static(model, length)
        if cause := caches.why_cache_unsupported(model, request.cache, rows, usual):
            raise Unsupported(cause)
        if not_fused:
            return self._own_step(request, length, (rows, caches.static_length(usual)), not_fused)
        ends = not all(windows_kept(usual))
        length = length if self.invariant else caches.static_length(usual) or length
        afterwards.callback(self.engine.close)
        runner = PagedRunner(self.bound_engine(), length, ends)
        return runner, runner.prefill(request)

    def _own_step(
        self, request: Request, length: int, key: object, cause: str
    ) -> tuple[CallRunner, Tensor]:
        model, kept = self.copy.model, self._own_steps
        if (runner := kept.pop(key, None)) is None:
            while len(kept) >= _KEPT_OWN_STEPS:
                del kept[next(iter(kept))]
            if self.invariant:
                runner = InvariantStepRunner(model, length, cause)
            else:
                substitutes = Substitutes(model, self._trial.replaces_attention)
                runner = OwnStepRunner(model, substitutes, length, cause)
        try:
            logits = runner.prefill(request)
        except Unsupported as refusal:
            if runner.refused_for_good:
                self._refusals[frozenset(request.inputs)] = str(refusal)
            raise
        kept[key] = runner
        return runner, logits

    @property
    def carries_cache(self) -> bool:
        """Whether a call may take a cache, or return one."""
        return self.invariant or not (self.not_fused and self._trial.lost_state)

    def _why_no_own_step(self, request: Request) -> str | None:
        # If the caller's code changes the model, the untouched one goes on from the request's cache.
        if (lost := self._trial.lost_state) and (request.keeps_cache or request.may_change_model):
            return (
                f"the {lost} of the model's cache cannot be carried between calls, and this call "
                "takes or returns a cache, or has a processor, criterion or streamer of your own"
            )
        return self._trial.failure

    @functools.cached_property
    def _trial(self) -> Trial:
        cause = why_own_step_unsupported(self.copy.model)
        result = Trial(cause) if cause else try_static_cache(self.copy.model)
        if result.failure:
            require_finite_weights(self.copy.model)
        return result


def require_invariant(model: Any) -> None:
    """Before the model is changed. Off the card, its first `generate` makes the proof."""
    forwards.require_supported(model)
    if family_of(model) is None and hardware_for(model.device):
        reshard(model)
        copy = EagerCopy(model, invariant=True)
        try:
            with copy.standing_in(model), on_card(model.device):
                require_own_sums(model, copy)
        except Unsupported as cause:
            raise ValueError(f"the model cannot be invariant: {cause}") from None


def require_own_sums(model: Any, copy: EagerCopy) -> None:
    """Of a model outside the fused families, while its copy stands in."""
    if cause := why_not_shardable(model):
        raise ValueError(f"the model cannot be invariant: {cause}")
    require_proof(copy.model)


def require_finite_weights(model: Any) -> None:
    """Before a failed self-check is remembered, since the weights may be mended in place."""
    if cause := why_not_finite(model):
        raise Unsupported(cause)


def on_card(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
