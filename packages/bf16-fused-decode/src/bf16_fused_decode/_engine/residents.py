"""The rows that have pages in one model's cache, within a budget, and that model's passes over them."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .._model.batch import Padded
from .._model.forward import logits_of_each
from .._ops.delta_net import NO_STATE
from .._ops.pages import PAGE
from .._ops.seats import NO_SEAT, LayOut, Seats, lay_out_op
from .._runtime.integers import ceil_div
from .cache import upload
from .call import GRAPHED_TOKENS, bucket, flat_layout, split_limit, with_room
from .layout import Layout
from .memory import Budget
from .rows import Row
from .runner import Runner
from .scheduler import Scheduler
from .sequence import Sequence

Tensor = torch.Tensor
_GRAPHED_LOGITS = 64  # tokens; a graph keeps its result


def padded_rows(rows: int) -> int:
    return bucket(rows, 64 if rows <= 512 else 128)


class Step(NamedTuple):
    """A pass that was launched."""

    result: Tensor  # its logits, or its hidden states
    counters: Tensor
    plan: Tensor
    rows: int
    width: int


class Residents:
    """In the invariant mode, where a slot is a place in the text. A sequence's row is a seat."""

    def __init__(self, runner: Runner, seats: Seats, budget: Budget, pages: list[int]) -> None:
        self.runner, self._seats, self._chunk, self._pages = runner, seats, budget.chunk, pages
        self._footprint = runner.footprint
        runner.open(budget.seats, ceil_div(seats.texts.shape[1], PAGE))
        self._scheduler = Scheduler(runner.cache.windows, runner.cache.has_states)
        self._rows: dict[int, Row] = {}
        self._steps, self._prompts = (runner.mode.ops(Padded(1, 1, x, 0)) for x in (None, 0))
        self._plan: tuple[list[int], Tensor] | None = None

    def __contains__(self, row: Row) -> bool:
        return self._rows.get(row.seat) is row

    def add(self, row: Row, cached: int = 0) -> None:
        """All but its `cached` tokens and its last one are then due as a prompt."""
        text = b"\1" * (len(row.text) - 1)
        self._scheduler.add(Sequence(row.seat, text, text, cached), None if cached else row.text)
        self._rows[row.seat] = row

    def behind(self, row: Row) -> int:
        """How many of the row's tokens are not in the cache."""
        return len(row.text) - (self._scheduler.running[row.seat].cached if row in self else 0)

    def catch_up(self, row: Row) -> None:
        """The tokens that the row got without this model are due as a prompt."""
        sequence = self._scheduler.running[row.seat]
        sequence.is_stored = b"\1" * (len(row.text) - 1)

    def drop(self, row: Row) -> None:
        if row in self:
            del self._rows[row.seat]
            self._scheduler.drop([row.seat])

    def hold(self, rows: Iterable[Row], width: int) -> None:
        """The blocks that their next step may write."""
        scheduler = self._scheduler
        for row in rows:
            sequence, end = scheduler.running[row.seat], len(row.text) + row.ahead + width - 1
            if end > len(sequence.blocks) * PAGE:
                scheduler.hold(sequence, end)

    def overflows(self, spare: int = 0) -> bool:
        """If each row is to have so many `spare` pages."""
        rows, pools = len(self._rows), self._scheduler.pools
        return any(
            self._footprint.pages(rows, pool.held + rows * spare, self._chunk)[number] > most
            for number, (pool, most) in enumerate(zip(pools, self._pages, strict=True))
        )

    def place_cached(self) -> None:
        self._scheduler.place_cached()
        self._make_room()

    def run_prompts(self) -> None:
        runner = self.runner
        while chunks := self._scheduler.next_prompts(self._chunk):
            tokens = array("q")
            for sequence, begin, end, *_ in chunks:
                tokens.extend(self._rows[sequence.row].text[begin:end])
            layout = flat_layout(len(tokens), len(chunks))
            tokens.extend(tokens[:1] * (layout.shape[1] - len(tokens)))
            self._make_room()
            packed = upload(layout.pack(chunks, runner.cache, 0), runner.device)
            inputs = upload(tokens, runner.device)[None], packed
            runner.launch(self._prompts, layout, inputs, False, len(tokens) <= GRAPHED_TOKENS)
            runner.join()
        self._scheduler.forget_prompts()

    def schedule(self, rows: list[Row], width: int, first: int = 0) -> None:
        """Give pages to the next passes, which write from `first` slots after each row's last token.

        The host is a step behind, so it knows only between which slots that token lies.
        """
        running, spans = self._scheduler.running, []
        for row in rows:
            last = len(row.text) - 1
            spans.append((running[row.seat], last + first, last + row.ahead + width))
        chunks = self._scheduler.next_spans(spans)
        self._make_room()
        self._most_slots, self._count = split_limit(max(end for _, _, end in spans)), len(rows)
        idle = padded_rows(len(rows)) - len(rows)
        plan = [row.seat for row in rows] + [NO_SEAT] * idle
        if self.runner.cache.has_states:
            plan += [x.source for x in chunks] + [NO_STATE] * idle + [x.target for x in chunks]
        plan += [NO_STATE] * (3 * (len(rows) + idle) - len(plan))
        if self._plan is None or self._plan[0] != plan:
            self._plan = plan, upload(array("i", plan), self.runner.device).view(3, -1)

    def launch(self, width: int, offset: int = 0, latest: Tensor | None = None) -> Step:
        """A pass of the scheduled rows; see `LayOut`."""
        runner, cache, plan = self.runner, self.runner.cache, self._plan[1]  # type: ignore[index]
        count, pools = plan.shape[1], len(cache.windows)
        layout = Layout((count, width), count, False, self._most_slots)
        with_head, counters = count * width <= _GRAPHED_LOGITS, plan.new_empty(count * width, 2)
        inputs = plan.new_empty(count, width, dtype=torch.long), plan.new_empty(layout.size(pools))
        tokens, packed = runner.buffers(self._steps, layout, inputs, with_head)
        positions, slots, spans, _, states = layout.parts(packed, pools)
        results = tokens, counters, positions, slots, spans, states
        lay_out_op.run(
            LayOut(*self._seats, plan, latest, cache.table, *results, cache.row_entries, offset)
        )
        result = runner.launch(self._steps, layout, (tokens, packed), with_head)
        return Step(result, counters[: self._count * width], plan, self._count, width)

    def logits(self, step: Step) -> Tensor:
        """`[rows * width, vocabulary]`, before the next launch."""
        self.runner.join()
        logits = step.result
        if logits.dim() == 3:
            logits = logits_of_each(self.runner.model, self._steps, logits)
        return logits[: step.rows * step.width]

    def _make_room(self) -> None:
        cache, scheduler = self.runner.cache, self._scheduler
        self.runner.join()
        for number, (pool, most) in enumerate(zip(scheduler.pools, self._pages, strict=True)):
            if pool.size > cache.sizes[number]:
                needed = self._footprint.pages(len(self._rows), pool.held, self._chunk)[number]
                size = with_room(max(needed, pool.size))
                cache.grow(number, size if 2 * size <= most else max(most + 1, pool.size))
        cache.take(scheduler.entries)
