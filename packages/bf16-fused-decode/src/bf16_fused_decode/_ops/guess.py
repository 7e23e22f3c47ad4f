"""The operator that guesses the next tokens. Its tensors are contiguous."""

import dataclasses

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan, Scratch
from .._runtime.spec import Spec
from . import heuristics

BINS, EDGES, FIELDS = 8192, 3, 4  # of a row's histogram, of what it tells, and of a block's result
_COUNT, _FIND, _RACE, _CHOOSE = (
    Kernel(".kernels.guess", name, __package__)
    for name in ("count_logits", "find_edges", "race_blocks", "choose_winner")
)
_BLOCK = 2048


@dataclasses.dataclass(slots=True)
class Guess(Call[T]):
    logits: T  # [B, vocabulary], or fewer rows with `sources`
    tokens: Written[T]
    uncertain: Written[T]
    failed: Written[T] | None = None  # set for a sampled row that has no finite winner, and left so
    sources: T | None = None  # [B]: each row's place in `logits`
    # Exponential noise, or a seed and a count from which it follows. Else the largest logit wins.
    noise: T | None = None
    key: T | None = None
    counters: T | None = None  # [B, 2]: with the seed, in place of each row's index and the count
    counts: Written[T] | None = None  # [B, BINS] zeros, for `top_k` and `top_p` on values of bf16
    edges: Written[T] | None = None  # [B, EDGES], with the counts
    running: T | None = None  # the other rows get `padding`
    inverse_temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    padding: int = 0


def _plan(card: Hardware | None, call: Guess[Spec]) -> Plan:
    card, rows, vocabulary = heuristics.needed(card), call.tokens.shape[0], call.logits.shape[1]
    blocks = ceil_div(vocabulary, _BLOCK)
    shared = {"BLOCK": _BLOCK, **heuristics.launch_options(card, warps=8)}
    steps = []
    if call.counts:
        steps += [
            Launch(_COUNT, (blocks, rows), vocabulary=vocabulary, **shared),
            Launch(_FIND, (rows,), top_k=call.top_k, **heuristics.launch_options(card, warps=16)),
        ]
    steps += [
        Launch(_RACE, (blocks, rows), vocabulary=vocabulary, **shared),
        Launch(
            _CHOOSE, (rows,), blocks=blocks, padding=call.padding,
            SAMPLED=bool(call.noise or call.key), BLOCKS=power_of_two_above(blocks), **shared,
        ),
    ]  # fmt: skip
    return Plan(steps, Scratch(rows * blocks * FIELDS, torch.float32))


guess_op = Operator("guess_tokens", Guess, _plan)
