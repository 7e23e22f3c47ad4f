"""The operator that guesses the next tokens. Its tensors are contiguous."""

import dataclasses

import torch

from . import _heuristics
from ._runtime.call import Call, T, Written
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above
from ._runtime.launch import Kernel, Launch
from ._runtime.operator import Operator
from ._runtime.plan import Plan, Scratch
from ._runtime.spec import Spec

BINS, EDGES, FIELDS = 8192, 3, 4  # of a row's histogram, of what it tells, and of a block's result
_COUNT, _FIND, _RACE, _CHOOSE = (
    Kernel("._kernels.guess", name, __package__)
    for name in ("count_logits", "find_edges", "race_blocks", "choose_winner")
)
_BLOCK = 2048


@dataclasses.dataclass(slots=True)
class Guess(Call[T]):
    logits: T  # [B, vocabulary], in fp32
    tokens: Written[T]
    doubts: Written[T]
    noise: T | None = None  # exponential; without it, the largest logit wins
    counts: Written[T] | None = None  # [B, BINS] zeros, for `top_k` and `top_p` on values of bf16
    edges: Written[T] | None = None  # [B, EDGES], with the counts
    running: T | None = None  # the other rows get `padding`
    coldness: float = 1.0  # the temperature's inverse
    top_p: float = 1.0
    top_k: int = 0
    padding: int = 0


def _plan(card: Hardware | None, call: Guess[Spec]) -> Plan:
    card, (rows, vocabulary) = _heuristics.needed(card), call.logits.shape
    call.logits.require_dtype(torch.float32)
    blocks = ceil_div(vocabulary, _BLOCK)
    shared = {"BLOCK": _BLOCK, **_heuristics.launch_options(card, warps=8)}
    steps = []
    if call.counts:
        steps += [
            Launch(_COUNT, (blocks, rows), vocabulary=vocabulary, **shared),
            Launch(_FIND, (rows,), top_k=call.top_k, **_heuristics.launch_options(card, warps=16)),
        ]
    steps += [
        Launch(_RACE, (blocks, rows), vocabulary=vocabulary, **shared),
        Launch(
            _CHOOSE, (rows,), blocks=blocks, padding=call.padding,
            BLOCKS=power_of_two_above(blocks), **shared,
        ),
    ]  # fmt: skip
    return Plan(steps, Scratch(rows * blocks * FIELDS, torch.float32))


guess_op = Operator("guess_tokens", Guess, _plan)
