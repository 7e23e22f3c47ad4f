"""An engine's step as arguments of attention, and a warm-up of every kernel that steps can need."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch

from .._paged.schedule import BLOCK_ROWS
from .._runtime.hardware import hardware_for

Tensor = torch.Tensor
_LONG_ROW = 128  # more new tokens than any family for decode rows takes


def gains_from_fp8_queries(device: torch.device, head_size: int, invariant: bool) -> bool:
    """With an e4m3 cache. Any other call would widen them again, and only lose their bits."""
    card = hardware_for(device)
    return card is not None and card.arch == 90 and head_size <= 256 and not invariant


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

    @property
    def has_long_rows(self) -> bool:
        return (self.max_query_len or 0) >= _LONG_ROW

    def sharing(self, keys: int) -> "Step":
        """With so many first keys in the same pages for all rows."""
        group = torch.tensor([0, len(self.seq_lens), keys], device="cpu")
        group = group.to(self.seq_lens.device, non_blocking=True)
        return self._replace(shared_prefix=(group[:2], group[2:]))


Attend = Callable[[Tensor, Step], Any]


class WarmUp:
    """Compiles all that a kind of layer can need, in its first step outside a graph's capture."""

    _warmed: ClassVar[set[object]] = set()

    def __init__(self, most_rows: int, decoded: int, shares_prefixes: bool = False) -> None:
        self._most_rows, self._decoded, self._shares_prefixes = most_rows, decoded, shares_prefixes

    def __call__(
        self, attend: Attend, query: Tensor, like: Step, cache: Tensor, *options: Hashable
    ) -> None:
        """`options` tell apart the layers whose `attend` has other kernels."""
        heads = query.shape[1:], query.dtype, query.device
        kind = heads, cache.shape[1:], cache.stride(), cache.dtype, like.table_rows is None, options
        if kind in self._warmed or (query.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        self._run(attend, query, like)
        self._warmed.add(kind)

    def _run(self, attend: Attend, query: Tensor, like: Step) -> None:
        """On empty rows of each kind of step, with `like`'s table and dtypes."""
        most_rows, decoded = self._most_rows, self._decoded
        queries = query.new_zeros(max(most_rows * decoded, most_rows + _LONG_ROW), *query.shape[1:])
        table = like.block_table.new_zeros(1, like.block_table.shape[1]).expand(most_rows, -1)
        zeros = like.seq_lens.new_zeros(most_rows + 1)
        bounds = zeros.int() if like.cu_seqlens_q is None else zeros.to(like.cu_seqlens_q.dtype)
        for rows, tokens, most in _kinds_of_step(most_rows, decoded):
            sources = None if like.table_rows is None else like.table_rows.new_zeros(rows)
            step = Step(table[:rows], zeros[:rows], table_rows=sources)
            step = step.with_tokens(bounds[: rows + 1], tokens, most, decoded)
            attend(queries[:tokens], step)
            if self._shares_prefixes:
                attend(queries[:tokens], step.sharing(0))


def _kinds_of_step(most_rows: int, decoded: int) -> Iterator[tuple[int, int, int | None]]:
    """Rows, tokens, and the most tokens of a row. Past two blocks, more rows change nothing."""
    for rows in itertools.chain(range(1, min(most_rows, 2 * BLOCK_ROWS)), [most_rows]):
        for most in {*range(1, decoded + 2), _LONG_ROW}:
            yield rows, rows - 1 + most, most
        yield rows, rows * decoded, decoded
        yield rows, rows + _LONG_ROW - 1, _LONG_ROW - 1
        yield rows, rows, None
