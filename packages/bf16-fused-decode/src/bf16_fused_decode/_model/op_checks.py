"""Whether a kernel has the bits of the model's own code, here, on these shapes."""

import copy
import functools
from collections.abc import Callable, Sequence
from traceback import walk_tb
from typing import Any

import torch

from .._compat.modules import shallow_copy
from .._ops.activation import gated_activation
from .._ops.norm import Norm, norm_op
from .._ops.orders.cancelling import seeded_normal
from .._ops.orders.cublas import cublas_has_one_chain
from .._ops.pages import Pages
from .._ops.prefill import LARGEST_PROMPT_HEAD
from .._ops.routing import sum_experts
from .._runtime.integers import ceil_div, power_of_two_below
from . import attending, lora
from .attending import AttentionOptions, Causal, Window
from .attention_trials import (
    STATISTIC_TRIALS,
    Attend,
    as_layer,
    empty_pages,
    same_attention,
    same_products,
)
from .base_ops import (
    EagerOps,
    FusedOps,
    Heads,
    activation_of,
    fused_expert_activation,
    kernel_activation,
    norm_eps,
    norm_weight,
)
from .batch import Pair
from .families import Family

Tensor = torch.Tensor
_FEW_ROWS = 16  # for more, cuBLAS is quick, and has orders that our kernel lacks
_NO_CHAIN = "cuBLAS does not sum it in one chain"


def checks_orders(device: torch.device) -> bool:
    """The interpreter's sums are numpy's and match nothing, so there the kernels run unchecked."""
    return device.type == "cuda"


def _cause_of_failure(trial: Callable[[], bool]) -> str | None:
    """An op may differ, refuse its arguments, or not compile for this card. All else is raised."""
    from triton import TritonError, compiler

    try:
        return None if trial() else "its bits differ"
    except (ValueError, TypeError, TritonError, RuntimeError) as failure:
        # A pass of Triton's compiler fails with no error class of its own.
        homes = (frame.f_globals.get("__name__") for frame, _ in walk_tb(failure.__traceback__))
        if isinstance(failure, RuntimeError) and compiler.CompiledKernel.__module__ not in homes:
            raise
        return str(failure).strip().rpartition("\n")[2] or type(failure).__name__


class OpChecks:
    def __init__(self, model: Any, family: Family) -> None:
        self.family = family
        self._fused, self._eager = FusedOps(model, family), EagerOps(model, family)
        self._device = model.device
        self._normal = seeded_normal(torch.float32, model.device)
        self._failures: dict[tuple[Any, ...], tuple[str, bool] | None] = {}
        # Each with its shapes and its cause, and whether a kernel should have served it.
        self.eager_ops: dict[str, bool] = {}

    def anew(self) -> "OpChecks":
        """With the same verdicts, and notes of its own."""
        checks = copy.copy(self)
        checks.eager_ops = {}
        return checks

    def _passes(
        self,
        name: str,
        tensors: Sequence[Tensor | None],
        trial: Callable[[], bool],
        traits: object = None,
        cause: str | None = None,
        optional: bool = False,
    ) -> bool:
        """One trial serves all calls with these layouts and `traits`. A `cause` needs none.

        If an `optional` kernel fails, the model's own code is nearly as quick.
        """
        layouts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
        key = (name, traits, *layouts)
        if key not in self._failures:
            surprising = cause is None and not optional
            if cause is None and checks_orders(self._device):
                cause = _cause_of_failure(trial)
            shapes = ", ".join(str(list(t.shape)) for t in tensors if t is not None)
            self._failures[key] = (f"{name} of {shapes}: {cause}", surprising) if cause else None
        if failure := self._failures[key]:
            self.eager_ops.update([failure])
        return not failure

    def _agree(self, run: Callable[[EagerOps], Tensor | Sequence[Tensor]]) -> bool:
        fused, eager = (run(ops) for ops in (self._fused, self._eager))
        return all(map(_identical, fused, eager))

    def _like(self, tensor: Tensor) -> Tensor:
        same_layout = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        return same_layout.copy_(self._normal(tensor.shape))

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> bool:
        weight = norm_weight(module, states)

        def trial() -> bool:
            # Fresh weights are all ones, which would hide where a style rounds.
            stand_in = _with_weight(module, self._like(weight))
            inputs = self._like(states), None if residual is None else self._like(residual)
            same = self._agree(lambda ops: ops.norm(stand_in, *inputs))
            return same and self._same_statistic(module, states)

        traits = (
            type(module),
            *[x for x in vars(module).values() if type(x) in (bool, int, float, str)],
        )
        return self._passes("norm", (states, residual, weight), trial, traits)

    def _same_statistic(self, module: Any, like: Tensor) -> bool:
        """The order shows in fp32 alone: it moves one 16-bit output in a million."""
        ones, unrounded = like.new_ones(like.shape[-1]), like.new_empty(like.shape).float()
        neutral = _with_weight(module, ones.float() - (self.family.norm_style == "gemma") * 1)
        trials = ceil_div(STATISTIC_TRIALS, like.shape[:-1].numel())  # each row has a statistic
        for states in self._normal(trials, *like.shape).to(like.dtype):
            norm_op.run(Norm(states, ones, unrounded, norm_eps(module), style="olmo"))
            if not torch.equal(unrounded, neutral(states.float())):
                return False
        return True

    def linear(self, modules: Sequence[Any], states: Tensor) -> bool:
        def trial() -> bool:
            inputs = self._like(states)
            return self._agree(lambda ops: ops.project(modules, inputs))

        tensors = (states, *[p for module in modules for p in module.parameters()])
        traits = tuple([len(lora.adapters(module)) for module in modules])
        return self._passes("linear", tensors, trial, traits, optional=len(states) > _FEW_ROWS)

    def one_chain(self, module: Any, rows: int) -> bool:
        """Whether cuBLAS sums a layer of so many rows as our kernels do for any number."""
        chained = not lora.adapters(module)
        if chained and checks_orders(self._device):
            try:
                chained = cublas_has_one_chain(rows, module.weight, module.bias)
            except torch.OutOfMemoryError:
                # Eager holds twice as much in its MLP. If that cannot fit, it has no bits to match.
                chained = not attending.may_fit(4 * rows * sum(module.weight.shape), self._device)
        if not chained:
            self.eager_ops[f"linear of {[rows, *module.weight.shape]}: {_NO_CHAIN}"] = False
        return chained

    def gated_linear(self, mlp: Any, states: Tensor) -> bool:
        def trial() -> bool:
            inputs = self._like(states)
            return self._agree(lambda ops: ops.gate(mlp, inputs))

        tensors, traits = (states, *mlp.parameters()), type(activation_of(mlp))
        return self._passes(
            "gated linear", tensors, trial, traits, optional=len(states) > _FEW_ROWS
        )

    def activation(self, mlp: Any, gate: Tensor) -> bool:
        traits = type(activation_of(mlp)), gate.dtype
        cause = None if kernel_activation(mlp) else "it has no kernel"
        return self._passes("activation", (), lambda: _same_activation(mlp, gate), traits, cause)

    def experts(self, module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> bool:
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
        return self._passes("experts", tensors, trial, traits, cause)

    def adapter(self, module: Any, name: str, states: Tensor) -> bool:
        def trial() -> bool:
            inputs = self._normal(1, 8, module.in_features).to(states.dtype)
            return self._agree(lambda ops: ops.adapted(module, name, inputs))

        return self._passes("LoRA", (module.lora_B[name].weight,), trial)

    def router(self, router: Any, states: Tensor) -> bool:
        def agree(scale: float) -> bool:
            # Few distinct rows make many ties, whose order must be ATen's too.
            rows = self._like(router.weight)[: max(int(len(router.weight) * scale), 1)] / 32
            picked = self._normal(len(router.weight), len(rows)).argmax(1)
            stand_in, inputs = _with_weight(router, rows[picked]), self._like(states)
            return self._agree(lambda ops: ops.route(stand_in, inputs))

        def trial() -> bool:
            return all(map(agree, (1, 0.5, 0.25, 0.1) * (STATISTIC_TRIALS // 4)))

        traits = router.top_k, getattr(router, "norm_topk_prob", True)
        return self._passes("router", (states, router.weight), trial, traits)

    def rotary(self, new: Heads, norms: Sequence[Any], tables: Pair, like: Pages) -> bool:
        def trial() -> bool:
            inputs = [self._like(part) for part in new]
            stand_ins = [_with_weight(norm, self._like(norm.weight)) for norm in norms]
            cos, sin = self._like(tables[0]), self._like(tables[1])
            if self.family.half_width_tables:
                cos, sin = (x.chunk(2, -1)[0].repeat(1, 1, 2) for x in (cos, sin))
            slots = torch.arange(new[0].shape[:2].numel(), dtype=torch.int32, device=self._device)

            def write(ops: EagerOps) -> Sequence[Tensor]:
                pages = empty_pages(like, len(slots))
                return (
                    ops.cache(inputs, stand_ins, (cos, sin), pages, slots),
                    pages.keys,
                    pages.values,
                )

            return self._agree(write) and all(
                self._same_statistic(norm, part.unflatten(-1, (-1, len(norm.weight))))
                for norm, part in zip(norms, new, strict=False)
            )

        return self._passes("rotary", (*new, *tables), trial, tuple(map(type, norms)))

    def attend(
        self, options: AttentionOptions, query: Tensor, cache: Pair, reach: Window | Causal
    ) -> Tensor:
        """On a dense cache: through our kernels if they pass, else through the model's own code."""
        if isinstance(reach, Causal):
            fused = self.prompt_attention(options, query, cache, reach.length)
            prompt = attending.fused_prompt if fused else attending.eager_prompt
            return prompt(options, query, cache, reach)

        def dense(query: Tensor, cache: Pair, allowed: Tensor) -> Tensor:
            return attending.fused_token(options, query, cache, Window(allowed))

        fused = self._attention("attention", dense, options, query, cache, cache[0].shape[2])
        token = attending.fused_token if fused else attending.eager_token
        return token(options, query, cache, reach)

    def paged_attention(
        self, options: AttentionOptions, query: Tensor, cache: Pair, length: int
    ) -> bool:
        def paged(query: Tensor, cache: Pair, allowed: Tensor) -> Tensor:
            return attending.paged_token(options, query, as_layer(cache, allowed), length)

        usual = options.sinks is None and length % 8 == 0
        return usual and self._attention("paged attention", paged, options, query, cache, length)

    def prompt_attention(
        self, options: AttentionOptions, query: Tensor, cache: Pair, length: int
    ) -> bool:
        # With sinks or an odd length, cuBLAS mixes in an order that no dot has.
        odd = options.sinks is not None or options.round_shifted or length % 8
        few = query.shape[2] < attending.LEAST_QUERIES and attending.is_small(query, length)
        if odd or few or query.shape[3] > LARGEST_PROMPT_HEAD:
            return False

        def prompt(query: Tensor, cache: Pair, allowed: Tensor) -> Tensor:
            causal = Causal(allowed.int(), length - query.shape[2], length, length)
            return attending.fused_prompt(options, query, cache, causal)

        name, like = "prompt attention", _sample_of(query, length)
        if not self._attention(name, prompt, options, like, cache, length):
            return False
        if like.shape == query.shape or not attending.square_may_fit(query, length):
            return True
        return self._passes(
            name,
            (query, *_whole(cache, query, length)),
            lambda: same_products(like, query, cache[1].shape[3], length),
        )

    def _attention(
        self, name: str, ours: Attend, options: AttentionOptions, like: Tensor, cache: Pair,
        length: int,
    ) -> bool:  # fmt: skip
        """`cache` gives only the heads and their sizes."""
        whole = _whole(cache, like, length)
        trial = functools.partial(same_attention, ours, options, like, whole)
        return self._passes(name, (like, *whole, options.sinks), trial, options.traits)


def _whole(cache: Pair, query: Tensor, length: int) -> Pair:
    keys, values = (
        x.new_empty(()).expand(len(query), x.shape[1], length, x.shape[3]) for x in cache
    )
    return keys, values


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
