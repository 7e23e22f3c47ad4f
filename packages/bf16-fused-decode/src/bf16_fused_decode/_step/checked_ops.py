"""Each op runs fused only after it has matched the model's own code, here, on these shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._joint_linear import MOST_ROWS
from .._orders.cancelling import seeded_normal
from .._routing_op import sum_experts
from .._runtime.integers import ceil_div, power_of_two_below
from ..activation import gated_activation
from ..norm import Norm, norm_op
from . import attending, lora
from .attending import Causal, Pair, Recipe, Window
from .attention_trials import STATISTIC_TRIALS, same_attention, same_products
from .families import Family
from .modules import shallow_copy
from .ops import (
    EagerOps,
    FusedOps,
    Heads,
    Place,
    activation_of,
    fused_expert_activation,
    kernel_activation,
    norm_eps,
)

Tensor = torch.Tensor
_FEW_ROWS = 16  # for more, cuBLAS is quick, and has orders that our kernel lacks


def checks_orders(device: torch.device) -> bool:
    """The interpreter's sums are numpy's and match nothing, so there the kernels run unchecked."""
    return device.type == "cuda"


def _cause_of_failure(trial: Callable[[], bool]) -> str | None:
    """An op may differ, refuse its arguments, or not compile for this card. All else is raised."""
    from triton import TritonError

    try:
        return None if trial() else "its bits differ"
    except (ValueError, TypeError, TritonError, RuntimeError) as failure:
        # A pass of Triton's compiler fails with no error class of its own.
        if isinstance(failure, RuntimeError) and "PassManager" not in str(failure):
            raise
        return str(failure).strip().rpartition("\n")[2] or type(failure).__name__


class CheckedOps(EagerOps):
    def __init__(self, model: Any, family: Family) -> None:
        super().__init__(model, family)
        self._fused, self._eager = FusedOps(model, family), EagerOps(model, family)
        self._device = model.device
        self._normal = seeded_normal(torch.float32, model.device)
        self._chosen: dict[tuple[Any, ...], EagerOps] = {}
        self.eager_ops: list[str] = []  # each with its shapes and its cause
        self.surprises: list[str] = []  # those that a kernel should have served

    def _choose(
        self,
        name: str,
        tensors: Sequence[Tensor | None],
        trial: Callable[[], bool],
        traits: object = None,
        cause: str | None = None,
        optional: bool = False,
    ) -> EagerOps:
        """One trial serves all calls with these layouts and `traits`. A `cause` needs none.

        If an `optional` kernel fails, the model's own code is nearly as quick.
        """
        layouts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
        key = (name, traits, *layouts)
        if key not in self._chosen:
            foreseen = cause is not None
            if not foreseen and checks_orders(self._device):
                cause = _cause_of_failure(trial)
            self._chosen[key] = self._eager if cause else self._fused
            shapes = ", ".join(str(list(t.shape)) for t in tensors if t is not None)
            if cause and (note := f"{name} of {shapes}: {cause}") not in self.eager_ops:
                self.eager_ops.append(note)
                self.surprises += [] if foreseen or optional else [note]
        return self._chosen[key]

    def _agree(self, run: Callable[[EagerOps], Tensor | Sequence[Tensor]]) -> bool:
        fused, eager = (run(ops) for ops in (self._fused, self._eager))
        return all(map(_identical, fused, eager))

    def _like(self, tensor: Tensor) -> Tensor:
        same_layout = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        return same_layout.copy_(self._normal(tensor.shape))

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        return self.ops_for_norm(module, states, residual).norm(module, states, residual)

    def ops_for_norm(self, module: Any, states: Tensor, residual: Tensor | None) -> EagerOps:
        def trial() -> bool:
            # Fresh weights are all ones, which would hide where a style rounds.
            stand_in = _with_weight(module, self._like(module.weight))
            inputs = self._like(states), None if residual is None else self._like(residual)
            same = self._agree(lambda ops: ops.norm(stand_in, *inputs))
            return same and self._same_statistic(module, states)

        traits = (
            type(module),
            *[x for x in vars(module).values() if type(x) in (bool, int, float, str)],
        )
        return self._choose("norm", (states, residual, module.weight), trial, traits)

    def _same_statistic(self, module: Any, like: Tensor) -> bool:
        """The order shows in fp32 alone: it moves one 16-bit output in a million."""
        ones, unrounded = like.new_ones(like.shape[-1]), like.new_empty(like.shape).float()
        neutral = _with_weight(module, ones.float() - (self.family.norm_style == "gemma") * 1)
        for states in self._normal(STATISTIC_TRIALS, *like.shape).to(like.dtype):
            norm_op.run(Norm(states, ones, unrounded, norm_eps(module), style="olmo"))
            if not torch.equal(unrounded, neutral(states.float())):
                return False
        return True

    def project(self, modules: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
        def trial() -> bool:
            inputs = self._like(states)
            return self._agree(lambda ops: ops.project(modules, inputs))

        tensors = (states, *[p for module in modules for p in module.parameters()])
        traits = tuple([len(lora.adapters(module)) for module in modules])
        ops = self._choose("linear", tensors, trial, traits, *_for_rows(len(states)))
        return ops.project(modules, states)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        def trial() -> bool:
            inputs = self._like(states)
            same = self._agree(lambda ops: ops.gate(mlp, inputs))
            return same and _same_activation(mlp, states)

        tensors, traits = (states, *mlp.parameters()), type(activation_of(mlp))
        ops = self._choose("gated linear", tensors, trial, traits, *_for_rows(len(states)))
        return self.gate_in_parts(mlp, states) if ops is self._eager else ops.gate(mlp, states)

    def activate(self, mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
        return self.ops_for_activation(mlp, gate).activate(mlp, gate, up)

    def ops_for_activation(self, mlp: Any, gate: Tensor) -> EagerOps:
        traits = type(activation_of(mlp)), gate.dtype
        cause = None if kernel_activation(mlp) else "it has no kernel"
        return self._choose("activation", (), lambda: _same_activation(mlp, gate), traits, cause)

    def experts(self, module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        def trial() -> bool:
            def agree() -> bool:
                picked = self._normal(len(chosen), module.num_experts).topk(chosen.shape[1]).indices
                given = self._like(states), picked.to(chosen.dtype), self._like(weights)
                return self._agree(lambda ops: ops.experts(module, *given))

            # The weights are too large to be made anew, so the orders must show in many outputs.
            terms = self._normal(*chosen.shape, states.shape[1]).mul_(2).exp().to(weights.dtype)
            if not torch.equal(
                sum_experts(terms, torch.float32), terms.sum(1, dtype=torch.float32)
            ):
                return False
            same = all(agree() for _ in range(min(ceil_div(1 << 16, states.numel()), 32)))
            return same and (
                not fused_expert_activation(module) or _same_activation(module, states)
            )

        tensors = (states, chosen, weights, *module.parameters())
        traits = type(module), type(activation_of(module))
        # One expert at a time, cuBLAS's order would change with the routing.
        batched = getattr(module.config, "_experts_implementation", None) not in (None, "eager")
        cause = None if batched else "the model runs them one at a time"
        ops = self._choose("experts", tensors, trial, traits, cause)
        return ops.experts(module, states, chosen, weights)

    def adapted(self, module: Any, name: str, states: Tensor) -> Tensor:
        def trial() -> bool:
            inputs = self._normal(1, 8, module.in_features).to(states.dtype)
            return self._agree(lambda ops: ops.adapted(module, name, inputs))

        return self._choose("LoRA", (module.lora_B[name].weight,), trial).adapted(
            module, name, states
        )

    def route(self, router: Any, states: Tensor) -> tuple[Tensor, ...]:
        def agree(scale: float) -> bool:
            # Few distinct rows make many ties, whose order must be ATen's too.
            rows = self._like(router.weight)[: max(int(len(router.weight) * scale), 1)] / 32
            picked = self._normal(len(router.weight), len(rows)).argmax(1)
            stand_in, inputs = _with_weight(router, rows[picked]), self._like(states)
            return self._agree(lambda ops: ops.route(stand_in, inputs))

        def trial() -> bool:
            return all(map(agree, (1, 0.5, 0.25, 0.1) * (STATISTIC_TRIALS // 4)))

        traits = router.top_k, getattr(router, "norm_topk_prob", True)
        return self._choose("router", (states, router.weight), trial, traits).route(router, states)

    def cache(self, new: Heads, norms: Sequence[Any], place: Place) -> Tensor:
        return self.ops_for_cache(new, norms, place).cache(new, norms, place)

    def ops_for_cache(self, new: Heads, norms: Sequence[Any], place: Place) -> EagerOps:
        def trial() -> bool:
            inputs, tokens = [self._like(part) for part in new], new[0].shape[1]
            stand_ins = [_with_weight(norm, self._like(norm.weight)) for norm in norms]

            def write(ops: EagerOps) -> Sequence[Tensor]:
                keys, values = (
                    x.new_zeros(len(new[0]), x.shape[1], tokens, x.shape[3]) for x in place.cache
                )
                short = Place(place.tables, (keys, values), torch.zeros_like(place.slot))
                return ops.cache(inputs, stand_ins, short), keys, values

            return self._agree(write) and all(
                self._same_statistic(norm, part.unflatten(-1, (-1, len(norm.weight))))
                for norm, part in zip(norms, new, strict=False)
            )

        return self._choose("rotary", (*new, *place.tables), trial, tuple(map(type, norms)))

    def attend(self, recipe: Recipe, query: Tensor, cache: Pair, reach: Window | Causal) -> Tensor:
        ops = self.ops_for_attention(recipe, query, cache, reach)
        return ops.attend(recipe, query, cache, reach)

    def ops_for_attention(
        self, recipe: Recipe, query: Tensor, cache: Pair, reach: Window | Causal
    ) -> EagerOps:
        name, like = "attention", query
        if isinstance(reach, Causal):
            # With sinks or an odd length, cuBLAS mixes in an order that no dot has.
            odd = recipe.sinks is not None or recipe.round_shifted or reach.length % 8
            few = query.shape[2] < attending.LEAST_QUERIES
            if odd or (few and attending.is_small(query, reach.length)):
                return self._eager
            name, like = "prompt attention", _sample_of(query, reach.length)

        def agree(*given: Any) -> bool:
            return self._agree(lambda ops: ops.attend(recipe, *given))

        # The trial holds for the eager cache's length, however much of it is stored.
        whole = [
            x.new_empty(()).expand(len(like), x.shape[1], reach.length, x.shape[3]) for x in cache
        ]
        ops = self._choose(
            name,
            (like, *whole, recipe.sinks),
            lambda: same_attention(agree, recipe, like, cache, reach),
            (recipe.source, recipe.scale, recipe.softcap),
        )
        sampled = ops is self._fused and like.shape != query.shape
        if not (sampled and attending.square_may_fit(query, reach.length)):
            return ops
        return self._choose(
            name,
            (query, *whole),
            lambda: same_products(like, query, cache[1].shape[3], reach.length),
        )


def _for_rows(rows: int) -> tuple[str | None, bool]:
    cause = f"cuBLAS serves more than {MOST_ROWS} rows" if rows > MOST_ROWS else None
    return cause, rows > _FEW_ROWS


def _identical(ours: Tensor, theirs: Tensor) -> bool:
    return ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def _with_weight(module: Any, weight: Tensor) -> Any:
    stand_in = shallow_copy(module)
    stand_in.weight = torch.nn.Parameter(weight, requires_grad=False)
    return stand_in


def _same_activation(mlp: Any, like: Tensor) -> bool:
    every = torch.arange(-(2**15), 2**15, device=like.device).short().view(like.dtype)
    finite = every.nan_to_num(posinf=0, neginf=0)
    ours = gated_activation(finite, torch.ones_like(finite), activation=str(kernel_activation(mlp)))
    return torch.equal(ours, activation_of(mlp)(finite))


def _sample_of(query: Tensor, length: int) -> Tensor:
    """The shape of as much of a prompt as eager attention can afford, which many prompts share."""
    rows = query if attending.affordable_queries(query, length) >= 4 else query[:1]
    tokens = min(query.shape[2], max(attending.affordable_queries(rows, length), 4))
    return query.new_empty(()).expand(*rows.shape[:2], power_of_two_below(tokens), query.shape[3])
