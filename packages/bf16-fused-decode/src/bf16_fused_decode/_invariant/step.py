"""The fused step with the forward pass's orders, on buffers that hold each text from slot 0 on."""

from collections.abc import Sequence
from typing import Any

import torch

from .._joint_linear import MOST_ROWS
from .._step.attending import Causal, Pair, Recipe, Window
from .._step.decoder import Decoder
from .._step.ops import EagerOps, FusedOps, kernel_activation
from .linear import linear
from .orders import in_fixed_orders

Tensor = torch.Tensor


class InvariantOps(FusedOps):
    """For a model with our forward passes, which serve what has no fused kernel."""

    adapter_linear, fixed_order = staticmethod(linear), True

    def splits(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> int:
        return 1

    def project(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        return (FusedOps if _is_few(states) else EagerOps).project(self, modules, states)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        fused = _is_few(states) and kernel_activation(mlp)
        return (FusedOps if fused else EagerOps).gate(self, mlp, states)

    def activate(self, mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
        return (FusedOps if kernel_activation(mlp) else EagerOps).activate(self, mlp, gate, up)

    def mixture(self, module: Any, states: Tensor) -> Any:
        """The step's kernel reads an expert's weights for each of its tokens."""
        return module(states) if states.shape[1] > 1 else super().mixture(module, states)

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        return in_fixed_orders(router, states)

    def attend(self, recipe: Recipe, query: Tensor, cache: Pair, reach: Window | Causal) -> Tensor:
        recipe = recipe._replace(round_shifted=False, fixed_order=True)
        return super().attend(recipe, query, cache, reach)


def _is_few(states: Tensor) -> bool:
    return states.shape[:-1].numel() <= MOST_ROWS


class TextDecoder(Decoder):
    """Each row has a slot of its own. Sliding layers store all keys, and mask the older ones."""

    def __init__(
        self, model: Any, ops: InvariantOps, cache: Any, length: int, windows: Sequence[int | None]
    ) -> None:
        super().__init__(model, ops, cache, [length] * len(windows))
        self._windows = windows

    def _places(self) -> list[tuple[Tensor, Window]]:
        # A row's next position is also the number of its keys.
        slots, stored = self._positions.clone(), self._layers[0].max_cache_len
        ages, filled = slots - torch.arange(stored, device=slots.device), slots.amax(0) + 1
        reaches = {
            window: Window((ages >= 0) & (ages < (window or stored)), stored, filled)
            for window in dict.fromkeys(self._windows)
        }
        return [(slots[:, 0], reaches[window]) for window in self._windows]
