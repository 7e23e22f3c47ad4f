"""A call's padded prompts, and the sequences that they make in each mode."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from .sequence import Sequence

Tensor = torch.Tensor


class Prompts(NamedTuple):
    tokens: Tensor  # [B, T], or embeddings [B, T, hidden]
    positions: Tensor  # [B or 1, T]
    is_token: Tensor  # [B, cached + T], boolean and on the CPU
    steps: int  # the most that may follow
    cache_length: int  # of the static cache whose bits the exact mode gives
    chunk: int | None = None  # eager takes so many columns at a time
    logits_kept: int = 1  # of each row, by eager; 0 for all

    @property
    def past(self) -> int:
        return self.is_token.shape[1] - self.tokens.shape[1]

    def is_token_up_to(self, columns: int) -> Tensor:
        return torch.nn.functional.pad(
            self.is_token, (0, columns - self.is_token.shape[1]), value=True
        )


def sequences(
    prompts: Prompts, keeps_slots: bool, flat: bool
) -> Iterator[tuple[Sequence, list[Hashable] | None]]:
    """Each with what its slots hold, if it may share them. Unless `flat`, padding is computed too."""
    (rows, columns), past, tokens = prompts.is_token.shape, prompts.past, prompts.tokens
    positions, contents = prompts.positions.cpu().expand(rows, -1).long(), None
    if flat and rows > 1 and past == 0 and tokens.dim() == 2:
        contents = (tokens.cpu() + (positions << 32)).masked_fill_(~prompts.is_token, -1)
    all_flags, last_positions = prompts.is_token.numpy(), positions[:, -1].tolist()
    for row, flags in enumerate(all_flags):
        start, is_token = row * (columns - past) - past, flags.tobytes()
        own = None if contents is None else contents[row]
        if keeps_slots:
            sequence = Sequence(row, is_token, is_token if flat else b"\1" * columns, past)
            sequence.sources = range(start, start + columns)
            sequence.position_offset = last_positions[row] + 1 - columns
        else:
            text = b"\1" * is_token.count(1)
            sequence = Sequence(row, text, text, is_token.count(1, 0, past))
            sequence.sources = (flags.nonzero()[0] + start).tolist()
            own = None if own is None else own[prompts.is_token[row]]
        yield sequence, None if own is None else own.tolist()
