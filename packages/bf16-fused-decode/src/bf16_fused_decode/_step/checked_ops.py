"""Each op runs fused only after it has matched the model's own code, here, on these shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import reference
from .._joint_linear import MOST_ROWS
from .._orders.cancelling import cancel_along, seeded_normal
from .._runtime.integers import ceil_div
from .._softmax_op import Softmax, softmax_op
from ..activation import gated_activation
from ..norm import Norm, norm_op
from .families import ACTIVATIONS, Family
from .ops import EagerOps, FusedOps, Pair, Window, activation_name

Tensor = torch.Tensor
_STATISTIC_TRIALS = 32  # a wrong order changes about every other fp32 statistic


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
        self._normal = seeded_normal(model.dtype, model.device)
        self._chosen: dict[tuple[Any, ...], EagerOps] = {}
        self.eager_ops: list[str] = []  # each with its shapes and its cause
        self.surprises: list[str] = []  # those that a kernel should have served

    def _choose(
        self,
        name: str,
        tensors: Sequence[Tensor | None],
        trial: Callable[[], bool],
        many_rows: bool = False,
    ) -> EagerOps:
        key = (name, *[None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors])
        if key not in self._chosen:
            cause = f"cuBLAS serves more than {MOST_ROWS} rows" if many_rows else None
            if not many_rows and checks_orders(self._device):
                cause = _cause_of_failure(trial)
            self._chosen[key] = self._eager if cause else self._fused
            if cause:
                shapes = ", ".join(str(list(t.shape)) for t in tensors if t is not None)
                self.eager_ops.append(f"{name} of {shapes}: {cause}")
                self.surprises += [] if many_rows else self.eager_ops[-1:]
        return self._chosen[key]

    def _agree(self, run: Callable[[EagerOps], Tensor | Sequence[Tensor]]) -> bool:
        fused, eager = (run(ops) for ops in (self._fused, self._eager))
        return all(map(torch.equal, fused, eager))

    def _like(self, tensor: Tensor) -> Tensor:
        same_layout = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        return same_layout.copy_(self._normal(tensor.shape))

    def norm(self, module: Any, states: Tensor, residual: Tensor | None) -> Pair:
        def trial() -> bool:
            inputs = self._like(states), None if residual is None else self._like(residual)
            return self._agree(lambda ops: ops.norm(module, *inputs)) and self._same_statistic(
                states
            )

        ops = self._choose("norm", (states, residual, module.weight), trial)
        return ops.norm(module, states, residual)

    def _same_statistic(self, like: Tensor) -> bool:
        """The order shows in fp32 alone: it moves one 16-bit output in a million."""
        ones, unrounded = (
            like.new_ones(like.shape[-1]),
            like.new_empty(like.shape, dtype=torch.float32),
        )
        for states in self._normal(_STATISTIC_TRIALS, *like.shape):
            norm_op.run(Norm(states=states, weight=ones, normed=unrounded, eps=1e-6, style="olmo"))
            if not torch.equal(
                unrounded, reference.rmsnorm(states.float(), ones, 1e-6, style="olmo")
            ):
                return False
        return True

    def project(self, modules: Sequence[Any], states: Tensor) -> Tensor:
        def trial() -> bool:
            inputs = self._like(states)
            return self._agree(lambda ops: ops.project(modules, inputs))

        parameters = [p for module in modules for p in (module.weight, module.bias)]
        ops = self._choose("linear", (states, *parameters), trial, len(states) > MOST_ROWS)
        return ops.project(modules, states)

    def gate(self, mlp: Any, states: Tensor) -> Tensor:
        def trial() -> bool:
            inputs = self._like(states)
            return self._agree(lambda ops: ops.gate(mlp, inputs)) and self._same_activation(
                mlp, states
            )

        tensors = (states, *mlp.parameters())
        return self._choose("gated linear", tensors, trial, len(states) > MOST_ROWS).gate(
            mlp, states
        )

    def _same_activation(self, mlp: Any, like: Tensor) -> bool:
        every = torch.arange(-(2**15), 2**15, device=like.device).short().view(like.dtype)
        finite = every.nan_to_num(posinf=0, neginf=0)
        ours = gated_activation(
            finite, torch.ones_like(finite), activation=ACTIVATIONS[activation_name(mlp)]
        )
        return torch.equal(
            ours, (mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn)(finite)
        )

    def cache(self, new: Sequence[Tensor], tables: Pair, cache: Pair, slot: Tensor) -> Tensor:
        def trial() -> bool:
            inputs = [self._like(part) for part in new]

            def write(ops: EagerOps) -> Sequence[Tensor]:
                short = torch.zeros_like(cache[0][:, :, :1]), torch.zeros_like(cache[1][:, :, :1])
                return ops.cache(inputs, tables, short, torch.zeros_like(slot)), *short

            return self._agree(write)

        return self._choose("rotary", (*new, *tables), trial).cache(new, tables, cache, slot)

    def attend(self, module: Any, query: Tensor, cache: Pair, window: Window) -> Tensor:
        trial = functools.partial(self._same_attention, module, query, cache, window)
        tensors = (query, *cache, getattr(module, "sinks", None))
        return self._choose("attention", tensors, trial).attend(module, query, cache, window)

    def _same_attention(self, module: Any, like: Tensor, cache: Pair, window: Window) -> bool:
        query, keys, values = map(self._like, (like, *cache))

        def agree(allowed: Tensor) -> bool:
            trial = window._replace(allowed=allowed)
            return self._agree(lambda ops: ops.attend(module, query, (keys, values), trial))

        everything = torch.ones_like(window.allowed)
        if not agree(self._normal(everything.shape) > -1):
            return False
        cancel_along(2, keys, values)  # shows the order of the sum over keys
        if not agree(everything):
            return False
        # Large channels that cancel leave rounding errors as big as ordinary scores.
        cancel_along(3, query.mul_(512), keys.mul_(512))
        return agree(everything) and self._same_softmax(
            query, keys.shape[2], getattr(module, "sinks", None)
        )

    def _same_softmax(self, query: Tensor, length: int, sinks: Tensor | None) -> bool:
        heads, padded = query.shape[1], ceil_div(length, 64) * 64
        # A softmax in 16 bits hides its sum, which then takes millions of weights to tell.
        in_16_bits = self.family.rounds_shifted_scores and (sinks is None or sinks.itemsize == 2)
        rows = ceil_div(2**21, heads * length) if in_16_bits else ceil_div(_STATISTIC_TRIALS, heads)
        weights = query.new_empty(rows, heads, padded, dtype=torch.float32)
        for _ in range(_STATISTIC_TRIALS if in_16_bits else 1):
            scores = self._normal(weights.shape)
            scores[..., length:] = -torch.inf
            softmax_op.run(
                Softmax(
                    scores=scores,
                    sink=sinks,
                    weights=weights,
                    length=length,
                    round_shifted=in_16_bits,
                )
            )
            last = [] if sinks is None else [sinks[:, None].expand(rows, -1, -1)]
            logits = torch.cat([scores[..., :length], *last], -1)
            if in_16_bits:
                expected = (logits - logits.amax(-1, keepdim=True)).softmax(-1)
            else:
                expected = logits.softmax(-1, dtype=torch.float32)
            if not torch.equal(weights[..., :length].to(expected.dtype), expected[..., :length]):
                return False
        return True
