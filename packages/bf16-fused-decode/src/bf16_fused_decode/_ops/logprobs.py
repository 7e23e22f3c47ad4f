"""The log-probabilities of chosen tokens, with the same bits for a row in any batch."""

import dataclasses

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import HALF_DTYPES, Spec
from . import heuristics

Tensor = torch.Tensor
_LOGPROBS = Kernel(".kernels.logprobs", "chosen_logprobs", __package__)


def logprobs_of(
    logits: Tensor, tokens: Tensor, temperature: float, entropies: Tensor | None = None
) -> Tensor:
    """fp32 `[B]`, from `logits [B, vocabulary]` and `tokens [B]`. It fills `entropies [B]` too."""
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _logprobs.run(_Logprobs(logits, tokens.contiguous(), out, entropies, 1 / temperature))
    return out


def plain_logprobs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def plain_entropies(logits: Tensor, temperature: float) -> Tensor:
    logprobs = (
        (logits.float() / temperature).log_softmax(-1).clamp(min=torch.finfo(torch.float32).min)
    )
    return -(logprobs.exp() * logprobs).sum(-1)


@dataclasses.dataclass(slots=True)
class _Logprobs(Call[T]):
    logits: T
    tokens: T
    out: Written[T]
    entropies: Written[T] | None
    inverse_temperature: float


def _plan(card: Hardware | None, call: _Logprobs[Spec]) -> Plan:
    rows, vocabulary = call.logits.shape
    call.logits.require_rows((*HALF_DTYPES, torch.float32), (rows, vocabulary))
    call.tokens.require_rows((torch.int64,), (rows,))
    if call.out.empty:
        return Plan()
    if card is None:
        return Plan([_run_reference])
    launch = Launch(
        _LOGPROBS, (rows,), vocabulary=vocabulary, row_stride=call.logits.strides[0],
        **heuristics.launch_options(card, warps=16),
    )  # fmt: skip
    return Plan([launch])


def _run_reference(call: _Logprobs[Tensor]) -> None:
    call.out.copy_(plain_logprobs(call.logits, call.tokens, 1 / call.inverse_temperature))
    if call.entropies is not None:
        call.entropies.copy_(plain_entropies(call.logits, 1 / call.inverse_temperature))


_logprobs = Operator("chosen_logprobs", _Logprobs, _plan)
