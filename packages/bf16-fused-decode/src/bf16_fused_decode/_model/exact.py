"""The exact mode's ops: a kernel in the padded eager call's order where that is proven, else eager's."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .._compat import compat
from .._ops.attention import variant_for
from .._ops.joint_linear import MOST_ROWS
from .._ops.orders.aten import mean_order
from .._ops.pages import Pages, read_pages
from .._runtime.integers import power_of_two_below
from . import attending, lora
from .attending import AttentionOptions, Causal, Window
from .base_ops import EagerOps, FusedOps, Heads, gate_layers, norm_weight
from .batch import Layer, Padded, PaddingNeeded, Pair
from .families import Family, decoder_of
from .mode import ModeOps
from .op_checks import OpChecks
from .rotary_tables import tables_branch

Tensor = torch.Tensor
_SAMPLED_ROWS = 64  # ATen sums any more rows in the same order


class ExactMode:
    keeps_slots = True

    def __init__(self, model: Any, family: Family) -> None:
        self.family, checks = family, OpChecks(model, family)
        # With TF32 on, cuBLAS rounds the angles' factors in some of its kernels alone.
        rounds = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.pads_tables = rounds or tables_branch(decoder_of(model).rotary_emb)
        self._prompt = functools.partial(PromptOps, model, checks)
        self._step = functools.lru_cache(256)(functools.partial(StepOps, model, checks))

    def ops(self, padded: Padded, flat: bool = False) -> ModeOps:
        return self._step(padded) if padded.past is None else self._prompt(padded, flat)


class _ExactOps(FusedOps, ModeOps):
    """Each op is checked at its first use, for the padded pass's shape."""

    eager_rows: int

    def __init__(self, model: Any, checks: OpChecks, padded: Padded) -> None:
        super().__init__(model, checks.family)
        self._checks, self._padded = checks.anew(), padded
        self.eager_rows, self.eager_ops = padded.rows * padded.tokens, self._checks.eager_ops
        self._proven: dict[object, bool] = {}
        self._orders: dict[object, object] = {}  # all that a graph takes from the padded shape

    def _fused(self, key: object, check: Callable[[], bool]) -> bool:
        if key not in self._proven:
            if not (proven := check()):
                self._needs_padded_shape()
            self._proven[key] = proven
        return self._proven[key]

    def _needs_padded_shape(self) -> None:
        raise NotImplementedError

    def _sample(self, states: Tensor) -> Tensor:
        """What an op is checked on, in place of `states`."""
        return states

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        def check() -> bool:
            *heads, size = states.shape[2:]
            self._orders["norm", states.shape[2:]] = mean_order(
                self.eager_rows * math.prod(heads), size
            )
            sample = self._sample(states)
            return self._checks.norm(module, sample, None if residual is None else sample)

        weight = norm_weight(module, states)
        key = type(module), states.shape[2:], states.dtype, weight.dtype, residual is None
        ops = FusedOps if self._fused(key, check) else EagerOps
        return ops.norm(self, module, states, residual)

    def activate(self, mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
        fused = self._checks.activation(mlp, gate)  # it has no sum, so any shape will do
        return (FusedOps if fused else EagerOps).activate(self, mlp, gate, up)

    def cache(
        self, new: Heads, norms: Sequence[Any], tables: Pair, pages: Pages, slots: Tensor
    ) -> Tensor:
        def check() -> bool:
            dim, samples = pages.keys.shape[3], list(map(self._sample, new))
            for part in new[: len(norms)]:
                heads = part.shape[2] // dim
                self._orders["heads", heads, dim] = mean_order(self.eager_rows * heads, dim)
            cos, sin = (x.new_empty(*samples[0].shape[:2], x.shape[2]) for x in tables)
            return self._checks.rotary(samples, norms, (cos, sin), pages)

        key = *[(part.shape[2], part.dtype) for part in new], tables[0].shape[2]
        ops = FusedOps if self._fused(key, check) else EagerOps
        return ops.cache(self, new, norms, tables, pages, slots)


class StepOps(_ExactOps):
    """Their first pass has all of the padded call's rows."""

    def __init__(self, model: Any, checks: OpChecks, padded: Padded) -> None:
        super().__init__(model, checks, padded)
        self._splits: dict[int, int] = {}
        self._experts_wait = functools.partial(compat.experts_wait_for_host, model)
        self._waits = self.checked = False

    @property
    def graph_key(self) -> Hashable | None:  # type: ignore[override]
        return None if self._waits else frozenset(self._orders.items())

    def _needs_padded_shape(self) -> None:
        self.rows_may_move = False
        self._orders["rows"] = self._padded.rows

    def splits(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> int:
        if (key := id(weight)) not in self._splits:
            few = len(states) <= MOST_ROWS
            self._splits[key] = super().splits(states, weight, bias) if few else 1
            self._orders["linear", key] = self._splits[key]
        return self._splits[key]

    def _linears(self, modules: Sequence[Any], states: Tensor, check: Callable[[], bool]) -> bool:
        if any(map(lora.adapters, modules)):  # whose products stay cuBLAS's
            self._needs_padded_shape()
        if self._padded.rows <= MOST_ROWS:
            return check()
        for module in modules:
            self.splits(states, module.weight, module.bias)
        return all(self._checks.one_chain(module, len(states)) for module in modules)

    def project(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        check = functools.partial(self._checks.linear, modules, states)
        fused = self._fused(modules[0], lambda: self._linears(modules, states, check))
        return (FusedOps if fused else EagerOps).project(self, modules, states)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        if mlp not in self._proven:
            together = functools.partial(self._checks.gated_linear, mlp, states)
            # If they fail together, each layer may still pass alone.
            proven = self._linears(gate_layers(mlp), states, together)
            self._proven[mlp] = proven and self._checks.activation(mlp, states)
        return (FusedOps if self._proven[mlp] else EagerOps).gate(self, mlp, states)

    def mixture(self, module: Any, states: Tensor) -> Any:
        self._needs_padded_shape()  # for the router's product
        return super().mixture(module, states)

    def experts(self, module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if self._checks.experts(module, states, chosen, weights):
            return super().experts(module, states, chosen, weights)
        # cuBLAS's order may follow each expert's tokens.
        self.rows_interact, self._waits = True, self._experts_wait()
        return EagerOps.experts(self, module, states, chosen, weights)

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        fused = self._checks.router(router, states)
        return (FusedOps if fused else EagerOps).route(self, router, states)

    def attend(self, options: AttentionOptions, query: Tensor, layer: Layer) -> Tensor:
        length = min(self._padded.cache_length, layer.window or self._padded.cache_length)

        key = layer.window, layer.pages.values.shape[1::2], *options.traits

        def check() -> bool:
            paged = self._checks.paged_attention(options, query, layer.pages[:2], length)
            variant = variant_for(length, query.dtype, options.round_shifted)
            self._orders[key] = variant if paged else length
            return paged

        if self._fused(key, check):
            return attending.paged_token(options, query, layer, length)
        keys, values, is_token = read_pages(layer.pages, layer.rows, length)
        return self._checks.attend(options, query, (keys, values), Window(is_token != 0))


class PromptOps(_ExactOps):
    """For one pass. A short one is bound by this code's host time, so most checks take a sample."""

    graph_key = None

    def __init__(self, model: Any, checks: OpChecks, padded: Padded, flat: bool) -> None:
        super().__init__(model, checks, padded)
        self._flat, self._skipped = flat, 0  # the first tokens of each row, which have no queries
        self._masks: dict[int | None, Causal] = {}  # which the layers of a short prompt share

    def _needs_padded_shape(self) -> None:
        if self._flat:
            raise PaddingNeeded

    def narrow_to_kept_logits(self) -> int:
        rows, tokens, _, _, kept = self._padded
        if not 0 < kept < tokens:
            return 0
        self._needs_padded_shape()
        self.eager_rows, self._skipped = rows * kept, tokens - kept
        self._proven, self._masks = {}, {}
        return kept

    def _sample(self, states: Tensor) -> Tensor:
        rows = power_of_two_below(min(self.eager_rows, _SAMPLED_ROWS))
        return states.new_empty(size=(1, rows, *states.shape[2:]))

    def project(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        if not self._flat:
            return [self._own_linear(module, states) for module in modules]
        if not all(self._checks.one_chain(m, self.eager_rows) for m in modules):
            raise PaddingNeeded
        return self.many_rows(modules, states)

    def _own_linear(self, module: Any, states: Tensor) -> Tensor:
        if (names := lora.adapters(module)) and self._checks.adapter(module, names[0], states):
            return self.adapted(module, names[0], states)
        return module.forward(states)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        return EagerOps.gate(self, mlp, states)

    def head(self, module: Any, hidden: Tensor) -> Tensor:
        if self._flat:  # ATen's path follows the view's strides
            strides = self._padded.tokens * hidden.shape[2], *hidden.stride()[1:]
            hidden = hidden.new_empty_strided(hidden.shape, strides).copy_(hidden)
        return self._own_linear(module, hidden)

    def mixture(self, module: Any, states: Tensor) -> Any:
        self._needs_padded_shape()  # an expert's order may follow its tokens, the padding included
        return module(states)

    def attend(self, options: AttentionOptions, query: Tensor, layer: Layer) -> Tensor:
        """A window that overflows attends to its latest keys and the new ones."""
        rows, tokens, past, length, _ = self._padded
        past, length = past or 0, min(length, layer.window or length)
        old, window = min(past, length - 1), layer.window or length
        length = old + tokens if past + tokens > length else length
        like = query if not self._flat else query[:, :, :1].expand(rows, -1, tokens, -1)
        fused = not self._skipped and self._fused(
            (length, layer.pages.values.shape[1::2], *options.traits),
            lambda: self._checks.prompt_attention(options, like, layer.pages[:2], length),
        )
        stored = layer.rows.most_slots - past + old
        keys, values, is_token = read_pages(
            layer.pages, layer.rows, stored, past - old, not self._flat
        )
        causal = Causal(is_token, old + self._skipped, window, length)
        causal = self._masks.setdefault(layer.window, causal)
        if not fused:
            return attending.eager_prompt(options, query, (keys, values), causal)
        ragged = (layer.rows, past - old, tokens) if self._flat else None
        return attending.fused_prompt(options, query, (keys, values), causal, ragged)
