"""The invariant mode's ops: each sum has one order, which follows from a token's place in its text."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ops.activation import gated_activation
from .._ops.chained_linear import DTYPE
from .._ops.joint_linear import MOST_LAYERS
from .._ops.lora import add_low_rank
from .._ops.pages import PAGE
from . import lora
from .attending import AttentionOptions, invariant_attention
from .base_ops import FusedOps, joint, kernel_activation
from .batch import Layer, Padded
from .families import Family
from .fp32_head import Fp32Head
from .mode import ModeOps
from .training.orders import in_fixed_orders

Tensor = torch.Tensor


class InvariantMode:
    keeps_slots = pads_tables = False

    def __init__(self, model: Any, family: Family) -> None:
        self.family = family
        self._steps, self._prompts = InvariantOps(model, family), InvariantOps(model, family)
        self._prompts.is_step = False
        if any(hasattr(module, "experts") for module in model.modules()):
            self._prompts.graph_key = None  # the host counts each expert's tokens

    def ops(self, padded: Padded, flat: bool = False) -> ModeOps:
        return self._steps if padded.past is None else self._prompts


class InvariantOps(FusedOps, ModeOps):
    """For a model with our forward passes, which serve what has no fused kernel."""

    dtype, eager_rows = DTYPE, 0
    is_step = True

    def splits(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> int:
        return 1

    def many_rows(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        if any(map(lora.adapters, modules)):
            return ModeOps.project(self, modules, states)
        return super().many_rows(modules, states)

    def joined(self, modules: Sequence[Any], states: Tensor, activation: str | None) -> Tensor:
        adapted = any(map(lora.adapters, modules))
        if len(modules) > MOST_LAYERS:  # a delta net's last two, of one width and without a bias
            if adapted:
                return torch.cat(
                    [self.joined(x, states, None) for x in (modules[:2], modules[2:])], -1
                )
            weights = [module.weight for module in modules]
            return joint(states, [(x, None) for x in weights[:2]], [1, 1], None, weights[2:])
        if not adapted:
            return super().joined(modules, states, activation)
        if (factors := lora.factors(modules)) is None:
            parts = ModeOps.project(self, modules, states)
            if activation:
                return gated_activation(*parts, activation=activation)
            return torch.cat(list(parts), -1)
        layers = [(module.weight, module.bias) for module in modules]
        products = joint(states, layers, [1] * len(layers), None, factors[0])
        return add_low_rank(products, [m.out_features for m in modules], factors[1], activation)

    def head(self, module: Any, hidden: Tensor) -> Tensor:
        return module(hidden) if isinstance(module, Fp32Head) else super().head(module, hidden)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        return (FusedOps if kernel_activation(mlp) else ModeOps).gate(self, mlp, states)

    def activate(self, mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
        return (FusedOps if kernel_activation(mlp) else ModeOps).activate(self, mlp, gate, up)

    def mixture(self, module: Any, states: Tensor) -> Any:
        """The step's kernel reads an expert's weights for each of its tokens."""
        return super().mixture(module, states) if self.is_step else module(states)

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        return in_fixed_orders(router, states)

    def attend(self, options: AttentionOptions, query: Tensor, layer: Layer) -> Tensor:
        (keys, values, address), rows = layer.pages, layer.rows
        queries = query.transpose(1, 2)
        whole_rows = rows.bounds is None and queries.shape[1] > 1  # as in a step with drafts
        # A row of this view starts at any entry.
        table = rows.table.unfold(0, rows.most_slots // PAGE or len(rows.table) // 2, 1)
        mixed = invariant_attention(
            options, layer.window, queries if whole_rows else queries.flatten(0, 1),
            keys.transpose(1, 2), values.transpose(1, 2), table, rows.spans[2], rows.spans[0],
            rows.bounds, address,
        )  # fmt: skip
        return mixed if whole_rows else mixed.unflatten(0, queries.shape[:2])
