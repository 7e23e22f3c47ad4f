"""Where drafts come from. A drafter chooses a step's width, and writes the drafts behind the texts."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._ops.seats import LONGEST_MATCH, NO_SEAT, SOURCES, LookUp, Seats, look_up_op
from . import payoff
from .cache import upload
from .residents import Residents, padded_rows
from .row_sampler import RowSampler
from .rows import Row
from .runner import Runner

Tensor = torch.Tensor
_USUAL_MATCH, _LITTLE_DOUBT = 8, 0.1
# Trials of an assistant may take this share of the steps that a call is expected to have, which are
# at most so many. Each step earns them a little more.
_TRIAL_SHARE, _EXPECTED_STEPS, _EARNED = 0.015, 512, 0.005
_FIRST_TOKENS = 4  # of an answer, which are the hardest to guess, and would mislead a trial


class Speculation(NamedTuple):
    most_drafts: int
    assistant: Runner | None = None  # else the drafts are looked up
    longest_match: int | None = None


class Drafts(NamedTuple):
    width: int = 1
    each: int = 0  # how many a row has
    latest: Tensor | None = None  # see `LayOut`


class Drafter:
    """It makes no drafts."""

    widest = 1

    def draft(self, rows: list[Row]) -> Drafts:
        return Drafts()

    def meanwhile(self, drafts: Drafts) -> None:
        """The step has been launched."""

    def seated(self, row: Row) -> None:
        """The row has taken its seat."""

    def drop(self, row: Row) -> None:
        """The row has left its seat."""


class _Paying(Drafter):
    def __init__(self, target: Runner, most_drafts: int, step_tokens: int) -> None:
        self._cost = payoff.Cost.of(target.footprint)
        self._widths, self._step_tokens = payoff.widths_up_to(most_drafts), step_tokens
        self.widest = self._widths[-1]

    def _time(self, count: int, keys: int, width: int) -> float:
        return self._cost(count, width, keys)

    def _times(self, rows: list[Row]) -> dict[int, float]:
        """In plain steps, of the widths that would pay if every draft were right."""
        count, keys = padded_rows(len(rows)), sum(len(row.text) for row in rows)
        plain = self._time(count, keys, 1)
        fitting = (width for width in self._widths if count * width <= self._step_tokens)
        times = {width: self._time(count, keys, width) / plain for width in fitting}
        return {width: time for width, time in times.items() if time < width}


class Lookup(_Paying):
    """A step without drafts still looks one up, and so learns for nothing whether they would pay."""

    def __init__(
        self,
        target: Runner,
        wanted: Speculation,
        step_tokens: int,
        seats: Seats,
        rows: Sequence[Row],
    ) -> None:
        super().__init__(target, wanted.most_drafts, step_tokens)
        self._seats, self._longest = seats, min(wanted.longest_match or _USUAL_MATCH, LONGEST_MATCH)
        by_prompt: dict[tuple[int, ...], list[Row]] = defaultdict(list)
        for row in rows:
            by_prompt[tuple(row.text[: row.prompt_length])].append(row)
        self._samples = {row: group for group in by_prompt.values() for row in group}
        self._source_count = min(max(map(len, by_prompt.values())), SOURCES)
        self._owners: dict[int, Row] = {}  # a text stays in its seat until another row comes
        self._served: list[Row] = []
        self._sources: Tensor  # of those rows

    def seated(self, row: Row) -> None:
        self._owners[row.seat], self._served = row, []

    def draft(self, rows: list[Row]) -> Drafts:
        if not (times := self._times(rows)):
            return Drafts()
        if self._served != rows:
            seats = array("i", [seat for row in rows for seat in self._sources_of(row)])
            self._sources = upload(seats, self._seats.texts.device).view(len(rows), -1)
            self._served = rows
        if (width := payoff.best_width(rows, times)) > 1:
            self._look_up(width)
        return Drafts(width, width)

    def meanwhile(self, drafts: Drafts) -> None:
        if drafts.width == drafts.each == 1:
            self._look_up(1)

    def _look_up(self, count: int) -> None:
        look_up_op.run(LookUp(*self._seats, self._sources, count, self._longest))

    def _sources_of(self, row: Row) -> list[int]:
        """The samples of its prompt that follow it, so that not all rows read the same few."""
        group, seats = self._samples[row], [row.seat]
        first = group.index(row)
        for step in range(1, len(group)):
            other = group[(first + step) % len(group)]
            if self._owners.get(other.seat) is other:
                seats.append(other.seat)
                if len(seats) == self._source_count:
                    break
        return seats + [NO_SEAT] * (self._source_count - len(seats))


class Assistant(_Paying):
    """A smaller model samples on with the rows' own noise. It reads a text only once it is to draft."""

    def __init__(
        self,
        target: Runner,
        most_drafts: int,
        step_tokens: int,
        own: Residents,
        sampler: RowSampler,
        steps: int,
    ) -> None:
        """`steps` is the most that a row takes."""
        super().__init__(target, most_drafts, step_tokens)
        self._own, self._sampler = own, sampler
        self._own_cost = payoff.Cost.of(own.runner.footprint)
        self._credit = self._first_credit = _TRIAL_SHARE * min(steps, _EXPECTED_STEPS)
        self._drafted: set[Row] = set()  # in the latest step

    def _time(self, count: int, keys: int, width: int) -> float:
        return super()._time(count, keys, width) + (width - 1) * self._own_cost(count, 1, keys)

    def drop(self, row: Row) -> None:
        self._own.drop(row)
        self._drafted.discard(row)

    def draft(self, rows: list[Row]) -> Drafts:
        width, own, current = self._width(rows), self._own, self._drafted
        self._drafted = set()
        if width == 1 or not self._prepare(
            [row for row in rows if row not in current], rows, width
        ):
            return Drafts()
        self._drafted = set(rows)
        # If all drafts were right, the assistant has not seen the last of them.
        own.schedule(rows, width - 1, first=-1)
        latest = None
        for number in range(width - 1):
            step = own.launch(1, number, latest) if number else own.launch(2, -1)
            latest = self._sampler.guess(own.logits(step), step.counters, True).tokens
            latest = latest.view(len(rows), -1)
        return Drafts(width, width - 1, latest)

    def _width(self, rows: list[Row]) -> int:
        """Only drafts tell whether drafts pay, so a small share of the time goes to trials."""
        self._credit += _EARNED
        if any(len(row.text) - row.prompt_length < _FIRST_TOKENS for row in rows):
            return 1
        if not (times := self._times(rows)):
            return 1
        if (width := payoff.best_width(rows, times)) > 1:
            self._credit = max(self._credit, self._first_credit)
            return width
        width = min(times)
        if payoff.speed_up(rows, width, _LITTLE_DOUBT) > times[width]:  # so far, so good
            return width
        loss = times[width] - 1
        if unread := sum(self._own.behind(row) for row in rows if row not in self._drafted):
            loss += self._own_cost(unread, 1, 0) / self._cost(len(rows), 1, 0)
        if self._credit < loss:
            return 1
        self._credit -= loss
        return width

    def _prepare(self, behind: list[Row], rows: list[Row], width: int) -> bool:
        """Whether the assistant has room for these rows."""
        own = self._own
        for row in behind:
            (own.catch_up if row in own else own.add)(row)
        own.hold(rows, width - 1)
        if overflows := own.overflows():
            for row in rows:
                own.drop(row)
        if behind or overflows:
            own.run_prompts()
        return not overflows
