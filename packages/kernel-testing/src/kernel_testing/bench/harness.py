"""Check and time contenders row by row, and record what they ran on."""

import argparse
import dataclasses
import importlib.metadata
import json
import sys
from collections.abc import Callable, Mapping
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


class Benchmark:
    """Prints each row as it finishes and rewrites `output`, so an interrupted run keeps its rows."""

    def __init__(self, output: Path | None) -> None:
        print(", ".join(f"{name} {value}" for name, value in environment().items()), flush=True)
        self.rows: list[Row] = []
        self._output = output

    def measure(
        self,
        table: str,
        label: str,
        size: int,
        make_inputs: Callable[[], Any],
        contenders: Mapping[str, Contender],
        check: Callable[[str, Any, Any], float],
    ) -> Row:
        """`check(name, inputs, result)` returns the error to record, or raises if it is too large.

        A peer that fails or gives a wrong result gets no time. If "ours" does, the run ends.
        """
        if not self.rows or self.rows[-1].table != table:
            print(f"\n{table} (microseconds a call)", flush=True)
        torch.manual_seed(0)
        row = Row(table, label, size, floor_us(size))
        inputs = [make_inputs() for _ in range(input_sets(size))]
        for name, contender in contenders.items():
            try:
                calls = [contender(one_set) for one_set in inputs]
                row.errors[name] = check(name, inputs[0], calls[0]())
                row.device_us[name] = graph_time_us(calls)
                row.host_us[name] = host_time_us(calls[0])
            except Exception as error:
                if name == "ours":
                    raise
                row.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        self.rows.append(row)
        print(row, flush=True)
        if self._output:
            rows = [dataclasses.asdict(row) for row in self.rows]
            self._output.write_text(json.dumps({**environment(), "rows": rows}, indent=1) + "\n")
        return row
