"""Check and time contenders row by row, and record what they ran on."""

import argparse
import dataclasses
import importlib.metadata
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .floor import floor_us
from .timing import Call, graph_time_us, host_time_us, input_sets

# Given one set of inputs, does any untimed set-up and returns the call to time.
Contender = Callable[[Any], Call]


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


def _time(
    name: str, contender: Contender, inputs: list[Any], check: Callable[[str, Any, Any], float]
) -> tuple[float, float, float]:
    """Device time, host time and error. A plan that its own use spoils shows in the second check."""
    torch.cuda.empty_cache()  # a capture cannot take back the pools of earlier graphs
    calls = [contender(one_set) for one_set in inputs]
    check(name, inputs[0], calls[0]())
    return graph_time_us(calls), host_time_us(calls[0]), check(name, inputs[0], calls[0]())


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
        for name, given in contenders.items():
            try:
                settings = given if isinstance(given, Sequence) else [given]
                trials = [_time(name, contender, inputs, check) for contender in settings]
                row.device_us[name], row.host_us[name], row.errors[name] = min(trials)
            except Exception as error:
                if name == "ours":
                    raise
                row.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        self.rows.append(row)
        print(row, flush=True)
        if self._output:
            rows = [dataclasses.asdict(row) for row in self.rows]
            self._output.write_text(json.dumps({**self._conditions, "rows": rows}, indent=1) + "\n")
        return row
