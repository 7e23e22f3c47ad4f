"""`accelerate` and `restore`. transformers' own loop still runs; only its decode step is ours."""

import contextlib
import functools
import threading
import warnings
from typing import Any, NamedTuple, TypeVar

import torch

from .._orders.cublas import blas_settings
from .._runtime.hardware import hardware_for
from .._runtime.integers import ceil_div, power_of_two_below
from .._step.decoder import Decoder, eager_attention, tables_branch
from .._step.families import family_of
from .._transformers.loop import stepping_with
from .._transformers.support import call_obstacle, model_obstacle

Model = TypeVar("Model")
_ATTRIBUTE = "_fused_decode"
_KEPT_DECODERS = 2  # each holds a whole KV cache
# The model's methods that `_Accelerator` stands in for.
_OVERRIDES = {
    "generate": "generate",
    "_prepare_cache_for_generation": "prepare_cache",
}


class Run(NamedTuple):
    """How a call of `generate` ran."""

    cache_length: int | None  # of the static cache; None if the call ran as an untouched model's
    graphed: bool
    eager_ops: tuple[str, ...]  # what ran through PyTorch, and why


def accelerate(model: Model) -> Model:
    """Make `model.generate` run its decode steps as a CUDA graph of the fused kernels.

    Each step's logits equal those of the untouched model with eager attention, a static cache of
    `last_run(model).cache_length` and no compile. An unsupported model raises; an unsupported call
    runs as before, with a warning.
    """
    target: Any = model
    family_of(target)
    if hardware_for(target.device) is None:
        warnings.warn("the model is on the CPU, so there is nothing to speed up", stacklevel=2)
        return model
    if obstacle := model_obstacle(target):
        raise ValueError(f"cannot accelerate this model: {obstacle}")
    if _ATTRIBUTE not in vars(target):
        if "generate" in vars(target):
            raise ValueError("cannot accelerate this model: it has a replaced generate")
        accelerator = vars(target)[_ATTRIBUTE] = _Accelerator(target)
        vars(target).update({name: getattr(accelerator, ours) for name, ours in _OVERRIDES.items()})
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and free its graphs and caches."""
    if accelerator := vars(model).pop(_ATTRIBUTE, None):
        accelerator.decoders.clear()
        for name in _OVERRIDES:
            del vars(model)[name]
    return model


def last_run(model: Any) -> Run | None:
    """How the latest `generate` of an accelerated model ran."""
    accelerator = vars(model).get(_ATTRIBUTE)
    return accelerator.last_run if accelerator else None


def rounded_length(needed: int) -> int:
    """Few distinct lengths, so that graphs are reused, at an eighth more keys at most."""
    step = max(256, power_of_two_below(needed) // 8)
    return max(ceil_div(needed, step), 1) * step


class _Accelerator:
    def __init__(self, model: Any) -> None:
        self._model, self._family = model, family_of(model)
        self._lock = threading.RLock()
        self._call: contextlib.ExitStack | None = None  # undoes what the running call set up
        self._fingerprint: object = None
        self.decoders: dict[object, tuple[Decoder, bool]] = {}
        self.last_run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets an accelerator of its own, with no graphs."""
        return object.__new__, (_Accelerator,), {"model": self._model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Accelerator.__init__(self, state["model"])

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:  # calls from several threads would share the graph's buffers
            if self._call is not None:
                raise RuntimeError(
                    "generate was called from within generate; expected restore() first"
                )
            try:
                with contextlib.ExitStack() as self._call:
                    self._custom_loop = keywords.get("custom_generate") is not None
                    return type(self._model).generate(self._model, *arguments, **keywords)
            finally:
                self._call = None

    def prepare_cache(
        self,
        settings: Any,
        inputs: dict[str, Any],
        mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        """transformers calls this once it knows the whole call, just before the prefill."""
        from transformers import StaticCache

        model, call = self._model, self._call
        usual = functools.partial(
            type(model)._prepare_cache_for_generation,
            model,
            settings,
            inputs,
            mode,
            batch_size,
            max_cache_length,
        )
        if call is None:
            usual()
            return
        if obstacle := self._obstacle(settings, mode, inputs):
            warnings.warn(f"generate runs unaccelerated: {obstacle}", stacklevel=2)
            self.last_run = Run(None, False, (f"everything: {obstacle}",))
            usual()
            return

        kept_by_caller = (
            settings.return_dict_in_generate or inputs.get("past_key_values") is not None
        )
        if inputs.get("past_key_values") is not None or settings.cache_implementation:
            usual()
        else:
            inputs["past_key_values"] = StaticCache(model.config, rounded_length(max_cache_length))
        cache, rows = inputs["past_key_values"], batch_size * settings.num_return_sequences
        settings.disable_compile = True
        call.enter_context(eager_attention(model))
        if model.device.type == "cuda":
            call.enter_context(torch.cuda.device(model.device))
        decoder, exact = self._decoder(rows, cache)
        length = max(layer.max_cache_len for layer in cache.layers)
        if not exact:
            self.last_run = Run(
                length, False, ("everything: a whole step differs from the model's",)
            )
            return
        if not decoder.fits(cache):
            raise ValueError(
                f"past_key_values has another shape or dtype; expected {rows} rows for this model"
            )
        own = decoder.lend_to(cache)
        if kept_by_caller:
            call.callback(decoder.take_back, cache, own)
            call.callback(decoder.settle, cache)
        call.enter_context(stepping_with(model, decoder, cache, look_ahead=not kept_by_caller))
        self.last_run = Run(length, decoder.graphed, tuple(decoder.ops.eager_ops))

    def _obstacle(self, settings: Any, mode: Any, inputs: dict[str, Any]) -> str | None:
        if hardware_for(self._model.device) is None:
            return "the model is on the CPU"
        if self._custom_loop:
            return "custom_generate is not supported"
        return call_obstacle(self._model, self._family, settings, mode, inputs) or model_obstacle(
            self._model
        )

    def _decoder(self, rows: int, cache: Any) -> tuple[Decoder, bool]:
        """A graph holds addresses. It follows updates in place, but not replaced tensors."""
        model = self._model
        rotary = model.model.rotary_emb
        fixed_buffers = [] if tables_branch(model) else list(rotary.buffers())
        tensors = [*model.parameters(), *model.model.embed_tokens.buffers(), *fixed_buffers]
        settings = [blas_settings(dtype) for dtype in (model.dtype, torch.float32)]
        fingerprint = ([(t.data_ptr(), t.shape, t.dtype) for t in tensors], settings)
        if fingerprint != self._fingerprint:
            self.decoders.clear()
            self._fingerprint = fingerprint

        key = (rows, *[layer.max_cache_len for layer in cache.layers])
        if key not in self.decoders:
            while len(self.decoders) >= _KEPT_DECODERS:
                del self.decoders[next(iter(self.decoders))]
            # Tensors made in inference mode could not be updated by a later call outside it.
            with torch.inference_mode(False), torch.no_grad():
                decoder = Decoder(model, self._family, rows, cache)
                self.decoders[key] = decoder, (exact := decoder.set_up())
            if not exact:
                warnings.warn(
                    "a fused step differs from the model's, so its own steps run; see verify()",
                    stacklevel=2,
                )
            elif decoder.ops.eager_ops:
                warnings.warn(
                    "these ops run eagerly: " + "; ".join(decoder.ops.eager_ops), stacklevel=2
                )
        self.decoders[key] = self.decoders.pop(key)
        return self.decoders[key]
