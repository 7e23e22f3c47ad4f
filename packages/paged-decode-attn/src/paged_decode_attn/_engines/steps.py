"""An engine's step as arguments of attention, and a warm-up of every kernel that steps can need."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._attention.schedule import SEGMENT_ROWS

Tensor = torch.Tensor
_LONG_ROW = 128  # more new tokens than any family for decode rows takes


class Step(NamedTuple):
    """The fields are `paged_decode_attention`'s arguments."""

    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None = None
    max_query_len: int | None = None
    table_rows: Tensor | None = None
    shared_prefix: tuple[Tensor, Tensor] | None = None

    def with_tokens(self, bounds: Tensor, tokens: int, most: int | None, decoded: int) -> "Step":
        """For `tokens` in all, and at `most` so many in a row. A decode row has up to `decoded`.

        Each limit has kernels of its own, so it is rounded up to one of few.
        """
        if most == 1 and tokens == len(self.seq_lens):
            return self
        limit = None if most is None or decoded < most < _LONG_ROW else max(most, decoded)
        return self._replace(cu_seqlens_q=bounds, max_query_len=limit)


def warm_up(
    attend: Callable[[Tensor, Step], Any], query: Tensor, like: Step, most_rows: int, decoded: int
) -> None:
    """Call `attend` on empty rows of each kind of step. The others have `like`'s table and dtypes."""
    queries = query.new_zeros(max(most_rows * decoded, most_rows + _LONG_ROW), *query.shape[1:])
    table = like.block_table.new_zeros(1, like.block_table.shape[1]).expand(most_rows, -1)
    zeros = like.seq_lens.new_zeros(most_rows + 1)
    bounds = zeros.int() if like.cu_seqlens_q is None else zeros.to(like.cu_seqlens_q.dtype)
    for rows, tokens, most in _kinds_of_step(most_rows, decoded):
        sources = None if like.table_rows is None else like.table_rows.new_zeros(rows)
        step = Step(table[:rows], zeros[:rows], table_rows=sources)
        attend(queries[:tokens], step.with_tokens(bounds[: rows + 1], tokens, most, decoded))


def _kinds_of_step(most_rows: int, decoded: int) -> Iterator[tuple[int, int, int | None]]:
    """Rows, tokens, and the most tokens of a row. Past two segments, more rows change nothing."""
    for rows in itertools.chain(range(1, min(most_rows, 2 * SEGMENT_ROWS)), [most_rows]):
        for most in {*range(1, decoded + 2), _LONG_ROW}:
            yield rows, rows - 1 + most, most
        yield rows, rows * decoded, decoded
        yield rows, rows + _LONG_ROW - 1, _LONG_ROW - 1
        yield rows, rows, None
