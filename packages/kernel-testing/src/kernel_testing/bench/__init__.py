"""The benchmark harness. Importing it imports Triton."""

from .harness import Benchmark, Contender, Row, argument_parser, environment, report
from .timing import graph_time_us, host_time_us, input_sets

__all__ = [
    "Benchmark",
    "Contender",
    "Row",
    "argument_parser",
    "environment",
    "graph_time_us",
    "host_time_us",
    "input_sets",
    "report",
]
