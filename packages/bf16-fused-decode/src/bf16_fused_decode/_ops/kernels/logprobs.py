"""A log-softmax at one token, whose order follows from the vocabulary alone."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .exact import fold_by_halves
from .softmax import MINUS_INFINITY

_LANES = tl.constexpr(4096)


@triton.jit
def _scores(row, tokens: tl.tensor, vocabulary: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.load(row + tokens, tokens < vocabulary, MINUS_INFINITY).to(tl.float32) * factor


@triton.jit
def chosen_logprobs(
    logits, tokens, out, entropies, inverse_temperature: float, vocabulary: int,
    row_stride: tl.tensor, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A token outside the vocabulary gives NaN."""
    row, lanes = logits + tl.program_id(0).to(tl.int64) * row_stride, tl.arange(0, _LANES)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    maxima, sums = tl.full([_LANES], MINUS_INFINITY, tl.float32), tl.zeros([_LANES], tl.float32)
    for first in range(0, vocabulary, _LANES):
        maxima = tl.maximum(maxima, _scores(row, first + lanes, vocabulary, inverse_temperature))
    maximum = tl.max(maxima)
    weighted = sums
    for first in range(0, vocabulary, _LANES):
        shifted = _scores(row, first + lanes, vocabulary, inverse_temperature) - maximum
        weights = libdevice.exp(shifted)
        sums += weights
        weighted += tl.where(weights == 0, 0.0, weights * shifted)
    total = tl.sum(fold_by_halves(sums[None, :]))
    token = tl.load(tokens + tl.program_id(0))
    chosen = tl.load(row + token, (token >= 0) & (token < vocabulary), float("nan"))
    score = chosen.to(tl.float32) * inverse_temperature
    tl.store(out + tl.program_id(0), score - maximum - tl.log(total))
    if entropies is not None:
        tl.store(entropies + tl.program_id(0), tl.log(total) - tl.sum(weighted) / total)
