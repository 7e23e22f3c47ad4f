"""`accelerate` and `restore`. Only the model's ways to generate are replaced; calls run on a copy."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from . import _trl
from ._compat.modules import OWN_ATTRIBUTES, in_mode, shallow_copy
from ._compat.request import Unsupported
from ._compat.sharding import reshard
from ._hf.batch import BatchCall
from ._hf.continuous import Finished
from ._hf.generate import generate_with
from ._hf.runners import CallRunner, Runners, require_invariant
from ._hf.self_check import require_self_check
from ._hf.speculation import Wanted, take_wanted
from ._hf.support import (
    require_generative,
    setting,
    why_keywords_unsupported,
    why_model_unsupported,
)
from ._model.training import forwards
from ._runtime.hardware import hardware_for
from ._runtime.wrappers import unwrapped

Model = TypeVar("Model")
*_METHODS, _ATTRIBUTE = OWN_ATTRIBUTES


@dataclasses.dataclass(frozen=True)
class Run:
    """How a call of `generate` ran."""

    cache_length: int | None  # of the static cache; None if the call ran as an untouched model's
    graphed: bool
    eager_ops: tuple[str, ...]  # what ran through PyTorch, and why
    tier: str | None = None  # "fused" or "own step"; None if the call ran as an untouched model's
    drafted: int = 0  # tokens that speculation has proposed
    accepted: int = 0  # and those of them that are in the result


def accelerate(model: Model, *, invariant: bool = False) -> Model:
    """Make `model.generate` run its decode steps as a CUDA graph.

    `model` may also be a pipeline, or TRL's `GRPOTrainer` or `RLOOTrainer`. It is returned.

    Each step's logits equal those of the untouched model with eager attention, a static cache of
    `last_run(model).cache_length` and no compile. An unsupported model raises; an unsupported call
    runs as before, with a warning.

    If `invariant`, a token's logits depend only on the weights and the tokens up to it: they have
    the same bits in `generate` and in any forward pass. Where that cannot hold, the call raises.
    """
    given: Any = model
    target, is_trainer = model_in(given), _trl.is_trainer(given)
    require_generative(target)
    # A trainer with FSDP moves its model later.
    device = torch.empty(0, device=given.accelerator.device).device if is_trainer else target.device
    if invariant:
        forwards.require_card(device)
    elif hardware_for(device) is None:
        warnings.warn("the model is on the CPU, so there is nothing to speed up", stacklevel=2)
        return model
    if not is_trainer:
        _require_supported(target, invariant)
        _set_mode(target, invariant)
        return model
    _trl.require_supported(given, invariant)
    models = _trl.models_of(given)
    with _trl.attaching(given, invariant, lambda: last_run(target) is not None):
        for each in models if invariant else [target]:
            with in_mode(each, training=False):  # as TRL turns checkpointing off to generate
                _require_supported(each, invariant)
        _set_mode(target, invariant)
        for reference in models[1:]:
            (forwards.install if invariant else forwards.uninstall)(reference)
    return model


def _require_supported(model: Any, invariant: bool) -> None:
    # An invariant model may be unfit for a graph now, and fit when it generates.
    if invariant:
        require_invariant(model)
    elif cause := why_model_unsupported(model):
        raise ValueError(f"cannot accelerate this model: {cause}")
    for name in _METHODS:
        if _ATTRIBUTE not in vars(model) and name in vars(model):
            raise ValueError(f"cannot accelerate this model: it has a replaced {name}")


def _set_mode(model: Any, invariant: bool) -> None:
    (forwards.install if invariant else forwards.uninstall)(model)
    if _ATTRIBUTE not in vars(model):
        accelerator = vars(model)[_ATTRIBUTE] = _Accelerator(model)
        vars(model).update({name: getattr(accelerator, name) for name in _METHODS})


def restore(model: Model) -> Model:
    """Undo `accelerate`, and free its graphs and caches."""
    is_trainer = _trl.is_trainer(model)
    for target in _trl.models_of(model) if is_trainer else [model_in(model)]:
        forwards.uninstall(target)
        if accelerator := vars(target).pop(_ATTRIBUTE, None):
            accelerator.release()
            for name in _METHODS:
                delattr(target, name)
    if is_trainer:
        _trl.detach(model)
    return model


def last_run(model: Any) -> Run | None:
    """How the latest `generate` of an accelerated model ran."""
    accelerator = vars(model_in(model)).get(_ATTRIBUTE)
    return accelerator.last_run if accelerator else None


def model_in(given: Any) -> Any:
    """The transformers model of a pipeline or a trainer, and inside any wrappers."""
    is_pipeline = any(kind.__name__ == "Pipeline" for kind in type(given).__mro__)
    holds_one = hasattr(given, "model") and (is_pipeline or _trl.is_trainer(given))
    return unwrapped(given.model if holds_one else given)


class _Accelerator:
    def __init__(self, model: Any) -> None:
        # No cycle, so that `del model` frees the weights at once. The copy serves a caller who
        # keeps `model.generate` alone.
        self._reference, self._copy = weakref.ref(model), shallow_copy(model)
        self._lock = threading.RLock()
        self._running = False
        self._runners: Runners | None = None
        self.last_run: Run | None = None

    @property
    def _model(self) -> Any:
        model = self._reference()
        return self._copy if model is None else model

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets an accelerator of its own, with no graphs."""
        return (
            object.__new__,
            (_Accelerator,),
            {"model": self._model, "copy": shallow_copy(self._model)},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Accelerator.__init__(self, state["model"])
        self._copy = state["copy"]  # the model itself is still being filled

    def release(self) -> None:
        self._runners = None

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        model, with_logprobs = self._model, keywords.pop("output_logprobs", False)
        usual = type(model).generate
        named = _by_name(usual, model, arguments, keywords)
        untouched, wanted = functools.partial(usual, model, *arguments, **keywords), None
        if forwards.is_invariant(model):
            if named.get("cache_implementation") == "paged" and not with_logprobs:
                return untouched()  # which calls `generate_batch`
            wanted, named = take_wanted(model, named)
            untouched = functools.partial(usual, model, **named)
        if with_logprobs:
            if not setting(model, named, "return_dict_in_generate"):
                raise ValueError("output_logprobs needs return_dict_in_generate=True")
            untouched = functools.partial(_untouched_with_logprobs, model, named)
        with self._turn(model) as is_outermost:
            try:
                if is_outermost:
                    return self._accelerated(model, named, with_logprobs, wanted)
            except Unsupported as cause:
                warnings.warn(f"generate runs unaccelerated: {cause}", stacklevel=2)
                self.last_run = Run(None, False, (f"everything: {cause}",))
            return untouched()

    @torch.no_grad()
    def generate_batch(self, *arguments: Any, **keywords: Any) -> Any:
        model = self._model
        usual = type(model).generate_batch
        if not forwards.is_invariant(model):
            cause = "only the invariant mode serves generate_batch"
            warnings.warn(f"generate_batch runs untouched: {cause}", stacklevel=3)
            self.last_run = Run(None, False, (f"everything: {cause}",))
            return usual(model, *arguments, **keywords)
        named = _by_name(usual, model, arguments, keywords)
        if len(named["inputs"]) == 0:
            return {}
        call = BatchCall(model, named)
        try:
            with self._turn(model) as is_outermost:
                if not is_outermost:
                    raise Unsupported("it is called within another call")
                with self._standing_in(model, {}) as runners:
                    if runners.not_fused:
                        raise Unsupported(runners.not_fused)
                    self._note(call.on_engine(runners))
        except Unsupported as cause:
            warnings.warn(f"generate_batch runs padded batches in turn: {cause}", stacklevel=3)
            call.in_padded_batches(self.generate)
        return call.results()

    @contextlib.contextmanager
    def _turn(self, model: Any) -> Iterator[bool]:
        """Calls from several threads would share the graph's buffers, and so would one within another."""
        with self._lock:
            if self._running:
                yield False
                return
            self._running, self._copy = True, shallow_copy(model)
            try:
                yield True
            finally:
                self._running = False

    @contextlib.contextmanager
    def _standing_in(self, model: Any, keywords: dict[str, Any]) -> Iterator[Runners]:
        if hardware_for(model.device) is None:
            raise Unsupported("the model is on the CPU")
        if cause := why_keywords_unsupported(model, keywords):
            raise Unsupported(cause)
        runners = self._runners_of(model)
        with runners.copy.standing_in(model):
            require_self_check(model, runners)
            yield runners

    def _accelerated(
        self, model: Any, keywords: dict[str, Any], with_logprobs: bool, wanted: Wanted | None
    ) -> Any:
        with self._standing_in(model, keywords) as runners:
            result, runner = generate_with(model, runners, keywords, with_logprobs, wanted)
        self._note(runner)
        runners.warn_of_eager_ops(runner)
        return result

    def _note(self, runner: CallRunner | Finished) -> None:
        drafts = (runner.drafted, runner.accepted) if isinstance(runner, Finished) else (0, 0)
        ran = runner.length, runner.graphed, tuple(runner.eager_ops), runner.name
        self.last_run = Run(*ran, *drafts)

    def _runners_of(self, model: Any) -> Runners:
        reshard(model)
        if not (self._runners and self._runners.snapshot.holds(model)):
            if cause := why_model_unsupported(model):
                raise Unsupported(cause)
            self.release()
            self._runners = Runners(model)
            self._release_with(next(model.parameters()))
        return self._runners

    def _release_with(self, weight: Any) -> None:
        """A model that leaves the card takes our memory with it."""
        accelerator = weakref.ref(self)

        def release(_: object) -> None:
            if alive := accelerator():
                alive.release()

        self._watched_storage = weakref.ref(weight.untyped_storage(), release)


def _untouched_with_logprobs(model: Any, keywords: dict[str, Any]) -> Any:
    try:
        if cause := why_keywords_unsupported(model, keywords):
            raise Unsupported(cause)
        return generate_with(model, None, keywords, True)[0]
    except Unsupported as cause:
        raise ValueError(f"output_logprobs cannot be served: {cause}") from None


def _by_name(
    function: Any, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    signature = inspect.signature(function)
    signature.bind(model, *arguments, **keywords)  # raises what the call itself would
    return dict(zip(list(signature.parameters)[1:], arguments, strict=False), **keywords)
