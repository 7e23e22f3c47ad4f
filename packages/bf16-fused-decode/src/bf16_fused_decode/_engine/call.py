"""One call on the engine: its prompts in chunks, then steps of the rows that still run."""

import contextlib
import math
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from .._model.batch import Padded, PaddingNeeded
from .._model.forward import logits_of
from .._model.rotary_tables import rotary_tables
from .._ops.pages import PAGE
from .._runtime.integers import ceil_div, power_of_two_above
from .cache import upload
from .layout import Layout
from .pages import SPARE_PAGE
from .prompts import Prompts, sequences
from .runner import Runner
from .scheduler import CHUNK_TOKENS, Chunk, Scheduler

Tensor = torch.Tensor
GRAPHED_TOKENS = 1024  # of a prompt; a graph keeps their activations' memory
LEAST_FLAT_TOKENS = 512  # below, cuBLAS seldom sums in one chain, and padding costs no time
_LEAST_SLOTS = 4096  # that a graph of the exact mode has room for
_UNSPLIT_SLOTS = 256  # invariant attention cuts no such row, and then saves a launch


class Logits(NamedTuple):
    values: Tensor  # [rows of the pass, vocabulary]
    # Each of the call's rows' place there, where a dropped one has another's; and the way back.
    sources: Tensor | None = None
    places: Tensor | None = None

    def by_row(self) -> Tensor:
        return self.values if self.sources is None else self.values.index_select(0, self.sources)


class _Step(NamedTuple):
    layout: Layout
    packed: Tensor
    chunks: list[Chunk]
    places: Tensor | None  # the call's row in each of the pass's
    sources: Tensor | None


def bucket(count: int, last_power: int) -> int:
    """Powers of two, then multiples of the last."""
    return min(power_of_two_above(count), ceil_div(count, last_power) * last_power)


def with_room(pages: int) -> int:
    return pages + pages // 2 + 64


def flat_layout(tokens: int, rows: int) -> Layout:
    """For prompts in the invariant mode, whose graphs serve any lengths."""
    return Layout((1, max(bucket(tokens, 256), 16)), max(power_of_two_above(rows), 16), True, 0)


def split_limit(longest: int) -> int:
    """An invariant step's most slots. 0 is any number."""
    return _UNSPLIT_SLOTS if longest <= _UNSPLIT_SLOTS else 0


class Call:
    def __init__(self, runner: Runner, prompts: Prompts, kept_windows: list[int | None]) -> None:
        """Each pool keeps so many of a row's latest slots, or all."""
        self._runner, self._prompts, self._kept_windows = runner, prompts, kept_windows
        self._rows, self.columns = prompts.is_token.shape  # which grow with each step
        self._ops = runner.mode.ops(Padded(self._rows, 1, None, prompts.cache_length))
        self._longest = self.columns + prompts.steps
        self._prompt_notes: dict[str, bool] = {}
        self._finished: set[int] = set()
        self._moves: tuple[object, tuple[Tensor, Tensor]] | None = None
        self._next: _Step | None = None
        self._launched: Logits | None = None

    @property
    def graphed(self) -> bool:
        return self._runner.graph_key(self._ops) is not None

    @property
    def eager_ops(self) -> dict[str, bool]:
        return {**self._prompt_notes, **self._ops.eager_ops}

    def prefill(self, load: Callable[[], None]) -> Logits:
        """`load` fills the cached slots, once they have pages."""
        prompts, mode = self._prompts, self._runner.mode
        padded_tokens = prompts.tokens.shape[:2].numel()
        if not mode.keeps_slots:
            self._start(True)
            return self._flat_prompts(load)
        plain = not (prompts.chunk or self._runner.observe) and prompts.logits_kept == 1
        if plain and padded_tokens >= LEAST_FLAT_TOKENS:
            self._start(True)
            new = sum(x.is_stored.count(1, x.cached) for x in self._scheduler.running.values())
            if new < padded_tokens or new > CHUNK_TOKENS:
                with contextlib.suppress(PaddingNeeded):
                    return self._flat_prompts(load)
        self._start(False)
        return self._padded_prompts(load)

    def _start(self, flat: bool) -> None:
        self._runner.open(self._rows, ceil_div(self._longest, PAGE))
        self._scheduler = Scheduler(self._kept_windows, self._runner.cache.has_states)
        self._flat = flat
        for sequence, contents in sequences(self._prompts, self._runner.mode.keeps_slots, flat):
            self._scheduler.add(sequence, contents)
        later = 1 + self._rows * ceil_div(self._prompts.steps, PAGE)
        self._most_pages = [pool.held + later for pool in self._scheduler.pools]

    def _load(self, load: Callable[[], None]) -> None:
        if self._prompts.past:
            self._scheduler.place_cached()
            self._make_room()
            load()

    def _flat_prompts(self, load: Callable[[], None]) -> Logits:
        runner, prompts, mode = self._runner, self._prompts, self._runner.mode
        padded = Padded(self._rows, prompts.tokens.shape[1], prompts.past, prompts.cache_length, 1)
        tables = []
        if mode.keeps_slots:
            whole = rotary_tables(runner.model, mode.family, prompts.positions)
            tables = [x.expand(self._rows, -1, -1).flatten(0, 1) for x in whole]
        last = runner.model.lm_head.weight.new_empty(
            self._rows, 1, runner.model.lm_head.in_features
        )
        self._load(load)
        while chunks := self._scheduler.next_prompts(CHUNK_TOKENS):
            places, ends = array("i"), array("i")
            for sequence, begin, end, *_ in chunks:
                places.extend(sequence.sources[begin:end])
                if end == len(sequence.is_token):
                    ends.extend((sequence.row, len(places) - 1))
            layout = flat_layout(len(places), len(chunks))
            if mode.keeps_slots:
                layout = layout._replace(rows=len(chunks), most_slots=max(x.end for x in chunks))
            count = layout.shape[1]
            places.extend([places[0]] * (count - len(places)))
            places_and_ends = upload(places + ends, runner.device)
            picked = [
                x[places_and_ends[:count]][None] for x in (prompts.tokens.flatten(0, 1), *tables)
            ]
            inputs = picked[0], self._pack(layout, chunks), *picked[1:]
            ops = mode.ops(padded, flat=True)
            hidden = runner.launch(ops, layout, inputs, False, count <= GRAPHED_TOKENS)
            self._prompt_notes.update(ops.eager_ops)
            runner.join()
            last[places_and_ends[count::2], 0] = hidden[0, places_and_ends[count + 1 :: 2]]
        return Logits(logits_of(runner.model, ops, last))

    def _padded_prompts(self, load: Callable[[], None]) -> Logits:
        runner, prompts = self._runner, self._prompts
        self._load(load)
        while chunks := self._scheduler.next_prompts(longest=prompts.chunk or math.inf):
            _, begin, end, *_ = chunks[0]
            part = slice(begin - prompts.past, end - prompts.past)
            layout = Layout((self._rows, end - begin), self._rows, False, end)
            ops = runner.mode.ops(
                Padded(*layout.shape, begin, prompts.cache_length, prompts.logits_kept)
            )
            tables = rotary_tables(runner.model, ops.family, prompts.positions[:, part])
            inputs = prompts.tokens[:, part].contiguous(), self._pack(layout, chunks), *tables
            hidden = runner.launch(ops, layout, inputs, False)
            self._prompt_notes.update(ops.eager_ops)
        return Logits(logits_of(runner.model, ops, hidden[:, -prompts.logits_kept :]).contiguous())

    def _pack(self, layout: Layout, chunks: Iterable[Chunk | None]) -> Tensor:
        self._make_room()
        packed = layout.pack(list(chunks), self._runner.cache, self._prompts.cache_length)
        return upload(packed, self._runner.device)

    def _make_room(self) -> None:
        cache, scheduler = self._runner.cache, self._scheduler
        for number, pool in enumerate(scheduler.pools):
            if pool.size > cache.sizes[number] or not cache.sizes[number]:
                self._runner.join()
                needed = pool.size if self._kept_windows[number] else max(pool.size, pool.held + 1)
                cache.grow(number, min(with_room(needed), self._most_pages[number]))
        cache.take(scheduler.entries)

    def drop(self, rows: Iterable[int]) -> None:
        """No step after the one that is already scheduled needs these."""
        self._finished.update(rows)

    def _schedule(self) -> _Step:
        ops, rows, scheduler = self._ops, self._rows, self._scheduler
        if ops.checked and not ops.rows_interact:
            scheduler.drop(self._finished & scheduler.running.keys())
        chunks = scheduler.next_step()
        count = bucket(len(chunks), 64) if ops.checked and ops.rows_may_move else rows
        layout = Layout((count, 1), count, False, self._most_slots(chunks))
        if count == rows == len(chunks):
            return _Step(layout, self._pack(layout, chunks), chunks, None, None)
        live = [chunk.sequence.row for chunk in chunks]
        by_place = dict(zip(live if count == rows else range(count), chunks, strict=False))
        if self._moves is None or self._moves[0] != (count, live):
            self._moves = (count, live), self._places_and_sources(by_place, count)
        packed = self._pack(layout, map(by_place.get, range(count)))
        return _Step(layout, packed, chunks, *self._moves[1])

    def _most_slots(self, chunks: list[Chunk]) -> int:
        """Rounded so that few graphs serve all lengths."""
        longest = max(chunk.end for chunk in chunks)
        if self._runner.mode.keeps_slots:
            return max(power_of_two_above(longest), _LEAST_SLOTS)
        return split_limit(longest)

    def _places_and_sources(self, by_place: dict[int, Chunk], count: int) -> tuple[Tensor, Tensor]:
        first, aligned = min(by_place), ceil_div(count, 4) * 4
        places = array("i", [by_place[first].sequence.row]) * aligned
        sources = array("i", [first]) * self._rows
        for place, chunk in by_place.items():
            places[place], sources[chunk.sequence.row] = chunk.sequence.row, place
        both = upload(places + sources, self._runner.device)
        return both[:count], both[aligned:]

    def launch(self, tokens: Tensor) -> None:
        """Start the next step on `tokens [B, 1]`, or start it again on others."""
        runner, step = self._runner, self._next or self._schedule()
        self._next, inputs = step, [tokens]
        if runner.mode.pads_tables:
            generated = self.columns + 1 - self._prompts.is_token.shape[1]
            positions = self._prompts.positions[:, -1:] + generated
            tables = rotary_tables(runner.model, runner.mode.family, positions)
            inputs += [x.expand(self._rows, -1, -1) for x in tables]
        if step.places is not None:
            inputs = [x.index_select(0, step.places) for x in inputs]
        inputs.insert(1, step.packed)
        values = runner.launch(self._ops, step.layout, inputs, True)
        self._launched = Logits(values, step.sources, step.places)

    def step(self, tokens: Tensor) -> Logits:
        """Those of the launched step, if there is one. They are valid until the next launch."""
        if not self._launched:
            self.launch(tokens)
        logits, self._launched, self._next = self._launched, None, None
        self.columns += 1
        if self.columns < self._longest:
            self._next = self._schedule()  # while the card works
        self._runner.join()
        return logits  # type: ignore[return-value]

    def states(self) -> Tensor:
        """`[B]`: each row's state after the columns so far, or the spare one."""
        found = {row: self._scheduler.state_of(x) for row, x in self._scheduler.running.items()}
        for chunk in self._next.chunks if self._next else ():  # which nobody has asked for yet
            found[chunk.sequence.row] = chunk.source
        numbers = array("q", [max(found.get(row, 0), SPARE_PAGE) for row in range(self._rows)])
        return upload(numbers, self._runner.device)

    def slots(self, first: int, end: int) -> Tensor:
        """`[B, columns]`: the slots that hold these columns of the padded call, or -1."""
        is_token = self._prompts.is_token_up_to(self.columns)
        if self._runner.mode.keeps_slots:
            slots = torch.arange(self.columns, device="cpu").repeat(self._rows, 1)
        else:
            slots = is_token.cumsum(1) - 1
        if self._flat:
            slots[~is_token] = -1
        slots[[row not in self._scheduler.running for row in range(self._rows)]] = -1
        return slots[:, first:end].to(self._runner.device)
