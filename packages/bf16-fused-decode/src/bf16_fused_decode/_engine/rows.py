"""A row that runs at its own pace, and what its call asks for."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._ops.seats import NO_SEAT

Tensor = torch.Tensor


@dataclasses.dataclass(eq=False)
class Row:
    index: int  # which its noise follows from
    text: list[int]  # its prompt, then its answer so far
    most_new: int
    cached: int = 0  # its first tokens, whose keys the caller has
    logprobs: list[float] = dataclasses.field(default_factory=list)
    ended: bool = False
    error: str | None = None  # if it has ended for want of memory
    seat: int = NO_SEAT  # the latest that it had
    ahead: int = 0  # the most tokens that it gets from the step under way
    doubtful: bool = False  # the kernels could not tell its next token
    # Of its recent drafts, with the older ones counting less.
    hits: float = 0.0
    trials: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.text)
        self.limit = self.prompt_length + self.most_new

    @property
    def answer(self) -> list[int]:
        return self.text[self.prompt_length :]


class Contexts(NamedTuple):
    """What comes before each of some tokens."""

    rows: list[Row]
    lengths: list[int]
    # `[tokens, longest]`, where a shorter text repeats its last token.
    texts: Callable[[], Tensor]


class Choice(NamedTuple):
    """How the tokens are chosen."""

    processors: Any  # as transformers would apply them
    process: Callable[[Tensor, Contexts], Tensor]  # the same, on fp32 scores of any rows
    key: Tensor | None  # from `draw_key`, unless the call is greedy
    logprobs_at: float | None = None  # the temperature, if log-probabilities are wanted
    processed_logprobs: bool = False  # they are those of the processed scores

    @property
    def samples(self) -> bool:
        return self.key is not None
