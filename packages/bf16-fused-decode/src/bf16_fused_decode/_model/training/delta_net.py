"""A gated delta net in the model's own pass. Its gradients are those of the model's chunked rule."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.nn import functional

from ..._compat.recurrent import set_states, states_in
from ..._ops.chained_linear import DTYPE
from ..._ops.delta_net import NO_STATE, Moves, States
from ..._ops.gradients import with_gradient_of
from ..._runtime.wrappers import class_of
from ..base_ops import norm_eps
from ..batch import StateLayer, state_of
from ..delta_net import Inputs, inputs_of, mix, projections_of, weights_of
from .runs import Runs, picked
from .texts import Texts

Tensor = torch.Tensor
_WEIGHTS = 4


def delta_net(module: Any, states: Tensor, texts: Texts, cache: Any | None) -> Tensor:
    runs, (rows, tokens, _), index = texts.runs(), states.shape, module.layer_idx
    projected = [runs.new_tokens(layer(states)) for layer in projections_of(module)]
    # Copies, since the cache changes its own in place.
    old = [x.clone() for x in states_in(cache, index)] if texts.slots > tokens else []
    layer = _layer(module, runs, rows if cache is not None else 0, old)

    def parts(given: Sequence[Tensor]) -> tuple[Inputs, Sequence[Tensor], Sequence[Tensor]]:
        count = len(projected)
        return inputs_of(module, given[:count]), given[count:][:_WEIGHTS], given[count + _WEIGHTS :]

    mixed = with_gradient_of(
        lambda *given: _plain(module, runs, *parts(given)),
        lambda *given: mix(*parts(given)[:2], norm_eps(module.norm), layer),
        *projected, *weights_of(module), *old,
    )  # fmt: skip
    if cache is not None:
        new = [
            with_gradient_of(_refuse, functools.partial(_second_half, x), mixed)
            for x in layer.states[:2]
        ]
        set_states(cache, index, new[0], new[1], texts.slots)
    return module.out_proj(runs.padded(mixed))


def _layer(module: Any, runs: Runs, rows: int, old: Sequence[Tensor]) -> StateLayer:
    """The first half of its states are the `rows`' old ones, and the second half get their new ones."""
    nowhere = torch.full_like(runs.rows, NO_STATE)
    recent, memory = (
        torch.cat([old[n].detach()] * 2)
        if old
        else nowhere.new_zeros(2 * rows or 1, *size, dtype=dtype)
        for n, (size, dtype) in enumerate(
            zip(state_of(module), (DTYPE, torch.float32), strict=True)
        )
    )
    targets = torch.where(runs.last_rows < 0, nowhere, rows + runs.last_rows) if rows else nowhere
    return StateLayer(
        States(recent, memory), Moves(runs.rows if old else nowhere, targets, runs.bounds)
    )


def _second_half(states: Tensor, _: Tensor) -> Tensor:
    return states[len(states) // 2 :].clone()


def _refuse(_: Tensor) -> NoReturn:
    raise ValueError(
        "the invariant mode has no gradient through a delta net's cached state; "
        "expected a cache that was filled under torch.no_grad()"
    )


def _plain(
    module: Any, runs: Runs, inputs: Inputs, weights: Sequence[Tensor], old: Sequence[Tensor]
) -> Tensor:
    if runs.is_even:
        even = Inputs(*[x.unflatten(0, (len(runs.rows), runs.most_new)) for x in inputs])
        return _of_rows(module, even, weights, [x[runs.rows] for x in old])
    groups, sources = runs.groups
    results = [
        _of_rows(
            module, Inputs(*[picked(x, tokens) for x in inputs]), weights, [x[rows] for x in old]
        )
        for rows, tokens, _ in groups
    ]
    return torch.cat(results).index_select(0, sources)


def _of_rows(
    module: Any, inputs: Inputs, weights: Sequence[Tensor], old: Sequence[Tensor]
) -> Tensor:
    """Each row is a text. transformers takes flash-linear-attention's kernels here, if it has them."""
    code, (taps, log_decays, step_biases, gains) = sys.modules[class_of(module).__module__], weights
    (_, tokens, _, group, _), heads = inputs.value.shape, inputs[:3]
    channels = torch.cat([x.flatten(2) for x in heads], 2).mT
    channels = torch.cat([old[0], channels], 2) if old else channels
    convolved = code.causal_conv1d_fn(channels, taps, None, activation="silu").mT[:, -tokens:]
    parts = convolved.split([x.shape[2:].numel() for x in heads], 2)
    query, key, value = (
        x.unflatten(2, (-1, like.shape[-1])) for x, like in zip(parts, heads, strict=True)
    )
    steps = functional.softplus(inputs.steps.flatten(2).float() + step_biases)
    mixed, _ = code.torch_chunk_gated_delta_rule(
        query.repeat_interleave(group, 2), key.repeat_interleave(group, 2), value,
        g=-log_decays.float().exp() * steps, beta=inputs.rates.flatten(2).sigmoid(),
        initial_state=old[1] if old else None, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    normed = functional.rms_norm(mixed, gains.shape, gains, norm_eps(module.norm))
    return (normed * functional.silu(inputs.gate.flatten(2, 3))).flatten(2).flatten(0, 1)
