"""The operator of a gated delta net, from its projections to its gated norm."""

import dataclasses
from typing import NamedTuple

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import SCRATCH, Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan, Scratch
from .._runtime.spec import HALF_DTYPES, Spec
from . import heuristics

Tensor = torch.Tensor
NO_STATE = -1  # as a source it is zeros, and as a target nothing is stored
HEAD_SIZES, TAPS = range(16, 257, 16), range(2, 9)
_CONVOLUTION, _RULE, _NORM = (
    Kernel(".kernels.delta_net", name, __package__)
    for name in ("short_convolution", "delta_rule", "gated_norm")
)


class States(NamedTuple):
    """One layer's, laid out as transformers' cache has them."""

    recent: Tensor  # [states, channels, taps]: the convolution's latest inputs
    memory: Tensor  # [states, Hv, D, Dv], in fp32
    address: Tensor | None = None  # int64: where the two lie now, so that a graph outlives them


class Moves(NamedTuple):
    """Each row goes from one state to another, in int32. No target is a source too.

    Kernels read these before they wait for the kernel before them, which must not write them.
    """

    sources: Tensor
    targets: Tensor
    bounds: Tensor | None  # of each row's new tokens, unless each has one


@dataclasses.dataclass(slots=True)
class DeltaNet(Call[T]):
    """A key head serves a group of G value heads. Tokens outside all rows get any values."""

    query: T  # [tokens, Hk, D]
    key: T
    value: T  # [tokens, Hk, G, Dv]
    gate: T
    steps: T  # [tokens, Hk, G]; the decay is exp(-exp(log_decays) * softplus(steps + step_biases))
    rates: T  # their sigmoid is the share of a value that is written
    taps: T  # [channels, taps], of the queries, the keys and the values
    log_decays: T  # [Hk * G]
    step_biases: T
    gains: T  # [Dv]
    recent: Written[T]
    memory: Written[T]
    address: T | None
    sources: T
    targets: T
    bounds: T | None
    out: Written[T]  # [tokens, Hk * G * Dv]
    eps: float


class _Variant(NamedTuple):
    key_heads: int
    group: int
    dim: int
    value_dim: int
    taps: int
    channels: int
    pitch: int


def _variant(call: DeltaNet[Spec]) -> _Variant:
    (tokens, key_heads, dim), (_, _, group, value_dim) = call.query.shape, call.value.shape
    if dim not in HEAD_SIZES or value_dim not in HEAD_SIZES:
        raise ValueError(
            f"the delta net has heads of {dim} and {value_dim}; expected multiples of 16 up to 256"
        )
    if call.taps.shape[1] not in TAPS:
        raise ValueError(f"the convolution has {call.taps.shape[1]} taps; expected 2 to 8")
    heads, dtypes, taps = key_heads * group, (call.query.dtype,), call.taps.shape[1]
    channels = 2 * key_heads * dim + heads * value_dim
    call.query.require_rows(HALF_DTYPES, call.key.shape)
    for part in (call.value, call.gate):
        part.require_rows(dtypes, (tokens, key_heads, group, value_dim))
    for part in (call.steps, call.rates):
        part.require_shape((tokens, key_heads, group))
    for part, size in (
        (call.log_decays, heads),
        (call.step_biases, heads),
        (call.gains, value_dim),
    ):
        part.require_rows(dtypes, (size,))
    call.taps.require_rows(dtypes, (channels, taps))
    call.recent.require_rows(dtypes, ("states", channels, taps))
    call.memory.require_rows((torch.float32,), ("states", heads, dim, value_dim))
    for part in (call.taps, call.recent, call.memory):
        if not part.contiguous:
            raise ValueError(f"{part.name} has gaps; expected a contiguous tensor")
    pitch = channels + ceil_div(2 * heads, 32) * 32
    return _Variant(key_heads, group, dim, value_dim, taps, channels, pitch)


def _plan(card: Hardware | None, call: DeltaNet[Spec]) -> Plan:
    card, variant = heuristics.needed(card), _variant(call)
    (tokens, *_), (rows,) = call.query.shape, call.sources.shape
    if call.out.empty:
        return Plan()
    value_heads = variant.key_heads * variant.group
    heads, shared = 2 * variant.key_heads + value_heads, {"work": SCRATCH, "V": variant}
    splits = min(
        ceil_div(tokens, 8), ceil_div(32 * card.multiprocessors, heads)
    )  # one row fills it
    options = heuristics.launch_options(card, warps=1)
    convolution = Launch(
        _CONVOLUTION, (rows, splits if call.bounds else 1, heads), **shared,
        query_strides=call.query.strides[:2], key_strides=call.key.strides[:2],
        value_strides=call.value.strides[:3], step_strides=call.steps.strides,
        rate_strides=call.rates.strides, **options,
    )  # fmt: skip
    columns = 16  # a lane loads 16 bytes of each link
    # Without room, the assembler moves a token's loads to just before their use.
    registers = 168 if call.bounds and variant.dim <= 128 else None
    rule = Launch(
        _RULE, (rows * value_heads * variant.value_dim // columns,), **shared, COLUMNS=columns,
        maxnreg=registers, **options,
    )  # fmt: skip
    warps = 4 if call.bounds else 1
    norm = Launch(
        _NORM, (ceil_div(tokens * value_heads, 2 * warps),), **shared, tokens=tokens,
        gate_strides=call.gate.strides[:3], ROWS=2 * warps, **heuristics.launch_options(card, warps),
    )  # fmt: skip
    return Plan([convolution, rule, norm], Scratch(tokens * variant.pitch, torch.float32))


delta_net_op = Operator("delta_net", DeltaNet, _plan)
