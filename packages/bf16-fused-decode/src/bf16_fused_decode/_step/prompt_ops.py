"""The ops of a prefill. Each trial takes a sample of the prompt, which many lengths share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._runtime.integers import power_of_two_below
from . import lora
from .attending import Causal, Pair, Recipe, Window
from .checked_ops import CheckedOps
from .ops import EagerOps, Heads, Place, activation_of

Tensor = torch.Tensor
_SAMPLED_ROWS = 64  # ATen sums any more rows in the same order


class PromptOps(EagerOps):
    """For one pass, whose layers are much alike. A short one is bound by this code's host time.

    The linear layers and the experts stay the model's, whose orders follow the tokens.
    """

    def __init__(self, model: Any, checked: CheckedOps) -> None:
        super().__init__(model, checked.family)
        self._checked, self._chosen = checked, dict[object, EagerOps]()

    def _ops(self, key: object, choose: Callable[[], EagerOps]) -> EagerOps:
        if key not in self._chosen:
            self._chosen[key] = choose()
        return self._chosen[key]

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        def choose() -> EagerOps:
            sample = _sample_like(states)
            return self._checked.ops_for_norm(module, sample, None if residual is None else sample)

        key = type(module), states.shape, states.dtype, module.weight.dtype, residual is None
        return self._ops(key, choose).norm(module, states, residual)

    def project(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        return [
            self._checked.adapted(module, names[0], states)
            if (names := lora.adapters(module))
            else module.forward(states)
            for module in modules
        ]

    def activate(self, mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
        key = type(activation_of(mlp)), gate.dtype
        ops = self._ops(key, lambda: self._checked.ops_for_activation(mlp, gate))
        return ops.activate(mlp, gate, up)

    def mixture(self, module: Any, states: Tensor) -> Any:
        return module(states)

    def cache(self, new: Heads, norms: Sequence[Any], place: Place) -> Tensor:
        def choose() -> EagerOps:
            samples = list(map(_sample_like, new))
            cos, sin = (table[:1, -1:].expand(1, samples[0].shape[1], -1) for table in place.tables)
            return self._checked.ops_for_cache(samples, norms, place._replace(tables=(cos, sin)))

        key = *[(part.shape, part.dtype) for part in new], place.tables[0].shape
        return self._ops(key, choose).cache(new, norms, place)

    def attend(self, recipe: Recipe, query: Tensor, cache: Pair, reach: Window | Causal) -> Tensor:
        key = reach.length, query.shape, cache[1].shape, recipe.sinks is None, *recipe[1:3]
        ops = self._ops(key, lambda: self._checked.ops_for_attention(recipe, query, cache, reach))
        return ops.attend(recipe, query, cache, reach)


def _sample_like(states: Tensor) -> Tensor:
    rows = power_of_two_below(min(states.shape[0] * states.shape[1], _SAMPLED_ROWS))
    return states.new_empty(size=(1, rows, states.shape[2]))
