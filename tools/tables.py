"""Markdown tables of figures."""

import statistics
from collections.abc import Iterable
from typing import Any


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def plain_table(rows: list[Any], first: str, columns: dict[str, str]) -> str:
    """`columns` are the rows' keys, each with its heading."""
    lines = ([row["label"], *(number(row[name], 0) for name in columns)] for row in rows)
    return markdown([first, *columns.values()], lines)


def summary(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
