"""Check and time contenders row by row, and record what they ran on."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .floor import floor_us
from .timing import Call, TimedGraph, graph_time_us, host_time_us, input_sets

# Given one set of inputs, does any untimed set-up and returns the call to time.
Contender = Callable[[Any], Call]
_TURNS, _REPLAYS_IN_TURN = 3, 3


@dataclasses.dataclass
class Row:
    table: str
    label: str
    size: int  # the fewest bytes that must move
    floor_us: float
    device_us: dict[str, float] = dataclasses.field(default_factory=dict)
    host_us: dict[str, float] = dataclasses.field(default_factory=dict)
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        cells = [f"{self.label:<26} {self.size / 1e6:7.1f} MB  floor {self.floor_us:6.1f}"]
        cells += [f"{name} {time:.1f}" for name, time in self.device_us.items()]
        if "ours" in self.device_us:
            share, host = self.floor_us / self.device_us["ours"], self.host_us["ours"]
            cells.append(f"{share:.0%} of floor, host {host:.0f}, error {self.errors['ours']:.1g}")
        cells += [f"{name} FAILED: {reason}" for name, reason in self.failures.items()]
        return " | ".join(cells)


def argument_parser(description: str | None, tables: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    return parser


def environment() -> dict[str, str]:
    """The card, and the versions of what a figure depends on."""
    if not torch.cuda.is_available():
        raise SystemExit("benchmarks need a CUDA device, and torch finds none")
    found = {"card": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    for module in ("triton", "transformers", "flashinfer"):
        if module in sys.modules:
            name = "flashinfer-python" if module == "flashinfer" else module
            found[module] = importlib.metadata.version(name)
    return found


def report(rows: Iterable[dict[str, Any]], output: Path | None, **versions: str) -> None:
    """For whole calls, which time themselves. An interrupted run keeps its rows."""
    results: dict[str, Any] = {**environment(), **versions, "rows": []}
    for row in rows:
        results["rows"].append(row)
        print(row, flush=True)
        if output:
            output.write_text(json.dumps(results, indent=1) + "\n")


def _quickest(settings: Sequence[Contender], inputs: list[Any]) -> list[Call]:
    """The calls of the quickest setting."""
    best: tuple[float, list[Call]] = (math.inf, [])
    for contender in settings:
        torch.cuda.empty_cache()  # a capture cannot take back the pools of earlier graphs
        calls = [contender(one_set) for one_set in inputs]
        time = graph_time_us(calls, least_calls=4, replays=3) if len(settings) > 1 else 0
        best = min(best, (time, calls), key=lambda trial: trial[0])
    return best[1]


@contextlib.contextmanager
def _noting_failure(row: Row, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if name == "ours":
            raise
        row.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]


class Benchmark:
    """Prints each row as it finishes and rewrites `output`, so an interrupted run keeps its rows."""

    def __init__(self, output: Path | None, **versions: str) -> None:
        """`versions` are those of peers that are no Python packages."""
        self._conditions = {**environment(), **versions}
        print(", ".join(f"{name} {value}" for name, value in self._conditions.items()), flush=True)
        self.rows: list[Row] = []
        self._output = output

    def measure(
        self,
        table: str,
        label: str,
        size: int,
        make_inputs: Callable[[], Any],
        contenders: Mapping[str, Contender | Sequence[Contender]],
        check: Callable[[str, Any, Any], float],
    ) -> Row:
        """`check(name, inputs, result)` returns the error to record, or raises if it is too large.

        A contender may come in several settings, of which the quickest counts. A peer that fails or
        gives a wrong result gets no time. If "ours" does, the run ends.
        """
        if not self.rows or self.rows[-1].table != table:
            print(f"\n{table} (microseconds a call)", flush=True)
        torch.manual_seed(0)
        row = Row(table, label, size, floor_us(size))
        inputs = [make_inputs() for _ in range(input_sets(size))]
        entrants: dict[str, tuple[Call, TimedGraph, list[float]]] = {}
        for name, given in contenders.items():
            with _noting_failure(row, name):
                calls = _quickest(given if isinstance(given, Sequence) else [given], inputs)
                check(name, inputs[0], calls[0]())
                entrants[name] = calls[0], TimedGraph(calls), []
        # A card's clock follows the power that it has just drawn, so the contenders take turns.
        for _ in range(_TURNS):
            for _, graph, times in entrants.values():
                times += graph.times_us(_REPLAYS_IN_TURN)
        for name, (call, _, times) in entrants.items():
            with _noting_failure(row, name):
                # A plan that its own use spoils shows in this second check.
                row.errors[name] = check(name, inputs[0], call())
                row.device_us[name], row.host_us[name] = (
                    statistics.median(times),
                    host_time_us(call),
                )
        self.rows.append(row)
        print(row, flush=True)
        if self._output:
            rows = [dataclasses.asdict(row) for row in self.rows]
            self._output.write_text(json.dumps({**self._conditions, "rows": rows}, indent=1) + "\n")
        return row
