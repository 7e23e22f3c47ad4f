"""Continuous batching: a call of the invariant mode whose rows each run at their own pace.

The texts lie on the card, which lays out each step from them. So the host reads a step's tokens while
the next one runs, however many drafts were right.
"""

import warnings
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from .._ops.pages import PAGE
from .._ops.seats import DOUBTFUL, FAILED, HEADER, Seats
from . import memory, payoff
from .cache import upload
from .drafts import Assistant, Drafter, Drafts, Lookup, Speculation
from .residents import Residents
from .row_sampler import Report, RowSampler
from .rows import Choice, Row
from .runner import Runner
from .sampler import NO_WINNER

_SPARE_PAGES = 3  # for each running row, or rows would be taken in only to give their pages up
_WAVE = 8  # rows are taken in when one in so many has left, as a pass over prompts costs a step
_TYPICAL_ANSWER = 256
_ATTEMPTS = 10


class Limits(NamedTuple):
    memory_share: float = 1.0  # of what is free
    rows: int | None = None  # at once


class Ends(NamedTuple):
    """What ends a row before its limit."""

    tokens: frozenset[int]
    # Of rows and their lengths before the step: how long each may be, if it has ended.
    find: Callable[[list[Row], list[int]], list[int | None]] | None = None


class _Flight(NamedTuple):
    rows: list[Row]
    drafts: Drafts
    report: Report


class ContinuousCall:
    """A token follows from its row alone. So rows may wait, give up their pages, and start again."""

    def __init__(
        self,
        runner: Runner,
        rows: Sequence[Row],
        choice: Choice,
        ends: Ends,
        speculation: Speculation | None,
        limits: Limits,
        load: Callable[[], None] | None = None,
    ) -> None:
        """`load` fills the cached slots of a call's only row, in seat 0, once they have pages."""
        self._runner, self._rows, self._choice, self._ends = runner, rows, choice, ends
        self._speculation, self._limits, self._load = speculation, limits, load
        self.drafted = self.accepted = 0
        self._starved = False  # so the call starts again without drafts

    def run(self) -> Generator[list[Row], None, None]:
        """After each step, the rows that took part in it. A row that has just ended still has its keys.

        Close it, to free the pages.
        """
        self._room = int(self._limits.memory_share * memory.free_bytes(self._runner.device))
        attempts = _ATTEMPTS
        while rows := [row for row in self._rows if not row.ended]:
            if self._starved:
                self._speculation, self._starved = None, False
            assistant = self._speculation and self._speculation.assistant
            runners = [self._runner, assistant] if assistant else [self._runner]
            try:
                self._open(rows, runners)
                yield from self._run_all(rows)
            except torch.OutOfMemoryError:
                # The passes' needs are estimates, cached memory lies in pieces, and others use the card.
                attempts, self._room = attempts - 1, self._room * 2 // 3
                if not attempts:
                    raise
            finally:
                for runner in runners:
                    runner.join()
                    runner.close()

    def _run_all(self, rows: list[Row]) -> Iterator[list[Row]]:
        """Until all have ended, or the drafts are given up."""
        for row in rows:
            row.ahead, row.doubtful = 0, False
            if len(row.text) > self._budget.longest:
                self._fail(row)
        yield [row for row in rows if row.ended]
        self._waiting = deque(row for row in rows if not row.ended)
        own = self._own
        flight: _Flight | None = None
        while (self._waiting or self._running) and not self._starved:
            self._take_in()
            rows, drafts, failed = self._schedule()
            step = own.launch(drafts.width, 0, drafts.latest) if rows else None
            if step:
                self._drafter.meanwhile(drafts)
            moved = self._read(flight) if flight else []
            flight = None
            if step and self._running:
                waits = self._runner.cache.has_states
                report = self._sampler.keep(step, own.logits(step), rows, drafts.each, waits)
                flight = _Flight(rows, drafts, report)
                for row in rows:
                    row.ahead = drafts.width
            yield failed + moved

    def _open(self, rows: list[Row], runners: list[Runner]) -> None:
        runner, wanted = self._runner, self._speculation
        # A step may start before the one that ends its row is read, and a draft may follow it.
        beyond = 3 * (payoff.widths_up_to(wanted.most_drafts)[-1] if wanted else 1)
        budget = self._budget = memory.share_out(
            self._room,
            [x.footprint for x in runners],
            min(len(rows), self._limits.rows or len(rows)),
            [min(row.limit, len(row.text) + _TYPICAL_ANSWER) + beyond for row in rows],
            max(row.limit for row in rows) + beyond + _SPARE_PAGES * PAGE,
        )
        self._seats = seats = Seats(
            *(
                torch.zeros(budget.seats, *shape, dtype=torch.int32, device=runner.device)
                for shape in ([budget.longest + beyond], [], [2])
            )
        )
        self._own = Residents(runner, seats, budget, budget.pages[0])
        self._sampler = RowSampler(self._choice, seats, budget.step_tokens)
        self._drafter = Drafter()
        if wanted and wanted.assistant:
            own = Residents(wanted.assistant, seats, budget, budget.pages[1])
            steps = max(row.limit - len(row.text) for row in rows)
            self._drafter = Assistant(
                runner, wanted.most_drafts, budget.step_tokens, own, self._sampler, steps
            )
        elif wanted:
            self._drafter = Lookup(runner, wanted, budget.step_tokens, seats, rows)
        self._running: dict[Row, None] = {}  # the oldest first
        self._free_seats, self._left = deque(range(budget.seats)), 0

    def _take_in(self) -> None:
        own, waiting, taken = self._own, self._waiting, list[Row]()
        if not waiting or self._left * _WAVE < len(self._running):
            return
        self._left = 0
        while waiting and self._free_seats:
            row = waiting[0]
            row.seat = self._free_seats[0]
            own.add(row, row.cached)
            if self._running and own.overflows(_SPARE_PAGES):
                own.drop(row)
                break
            self._free_seats.popleft()
            self._running[waiting.popleft()] = None
            self._drafter.seated(row)
            taken.append(row)
        if taken:
            self._seat(taken)
            if self._load:
                own.place_cached()
                self._load()
        own.run_prompts()

    def _seat(self, rows: list[Row]) -> None:
        (texts, lengths, origins), facts, tokens = self._seats, array("i"), array("i")
        for row in rows:
            facts.extend((row.seat, len(row.text), row.index, row.prompt_length))
            tokens.extend(row.text)
        parts = upload(tokens, texts.device).split([len(row.text) for row in rows])
        for row, part in zip(rows, parts, strict=True):
            texts[row.seat, : len(part)] = part
        given = upload(facts, texts.device).view(-1, 4)
        lengths[given[:, 0]], origins[given[:, 0]] = given[:, 1], given[:, 2:]

    def _schedule(self) -> tuple[list[Row], Drafts, list[Row]]:
        """The next step's rows and their drafts, and the row that has outgrown the memory."""
        own, widest, failed = self._own, self._drafter.widest, []
        rows = [row for row in self._running if len(row.text) + (row.ahead > 0) < row.limit]
        own.hold(rows, widest)
        if own.overflows():
            failed = self._make_room()
            rows = [row for row in rows if row in own]
        if not rows:
            return rows, Drafts(), failed
        drafts = self._drafter.draft(rows)
        own.schedule(rows, drafts.width)
        return rows, drafts, failed

    def _make_room(self) -> list[Row]:
        """The youngest rows give up their pages, as they lose the least."""
        while len(self._running) > 1 and self._own.overflows():
            self._leave(row := next(reversed(self._running)))
            self._waiting.appendleft(row)
        self._left, oldest = 0, next(iter(self._running))
        if not self._own.overflows():
            return []
        self._leave(oldest)
        self._fail(oldest)
        return [oldest]

    def _leave(self, row: Row) -> None:
        del self._running[row]
        self._own.drop(row)
        self._drafter.drop(row)
        self._free_seats.append(row.seat)
        self._left += 1

    def _fail(self, row: Row) -> None:
        if self._speculation:  # it may fit without
            cause = f"row {row.index} has no room for them"
            warnings.warn(f"generate makes no more drafts: {cause}", stacklevel=2)
            self._starved = True
        else:
            sizes = len(row.text), row.limit, self._room
            row.ended, row.error = True, self._runner.footprint.why_no_room(row.index, *sizes)

    def _read(self, flight: _Flight) -> list[Row]:
        (reports, logprobs), (width, count, _) = flight.report.read(), flight.drafts
        rows, lengths, failures, ending = [], [], [], self._ends.tokens
        for place, (row, report) in enumerate(zip(flight.rows, reports, strict=True)):
            row.ahead = 0
            if row.ended:
                continue
            (kept, right, cause), length = report[:HEADER], len(row.text)
            row.doubtful = cause == DOUBTFUL
            if self._speculation:
                payoff.note(row, right, count, kept)
            for token in report[HEADER : HEADER + min(kept, row.limit - length)]:
                row.text.append(token)
                if token in ending:
                    row.ended = True
                    break
            row.ended |= len(row.text) == row.limit
            if logprobs is not None:
                row.logprobs += logprobs[place * width : place * width + len(row.text) - length]
            if cause == FAILED:
                failures.append(row)
            rows.append(row)
            lengths.append(length)
        if self._ends.find:
            for row, end in zip(rows, self._ends.find(rows, lengths), strict=True):
                if end is not None:
                    del row.text[end:], row.logprobs[end - row.prompt_length :]
                    row.ended = True
        if not all(row.ended for row in failures):
            raise RuntimeError(NO_WINNER)
        if width > 1:
            self.drafted += len(rows) * (width - 1)
            self.accepted += sum(
                max(len(x.text) - n - 1, 0) for x, n in zip(rows, lengths, strict=True)
            )
        for row in rows:
            if not row.ended and len(row.text) > self._budget.longest:
                self._fail(row)
            if row.ended and row in self._running:
                self._leave(row)
            elif row.ended:
                self._waiting.remove(row)
        return rows
