"""The command line that the attention benchmarks share."""

import ast
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vllm_peers
from kernel_testing.bench import Benchmark, Contender, argument_parser
from paged_decode_attn._paged.choice import FAMILIES, forced

Contenders = dict[str, Contender | list[Contender]]
# Cases, contenders, and keywords for `measure`, of which "family" forces one.
Tables = dict[str, tuple[list[Any], Contenders, dict[str, Any]]]


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, ast.literal_eval(value)


def run(
    description: str,
    tables: Callable[[bool], Tables],
    measure: Callable[..., None],
    **versions: str,
) -> None:
    """`tables` is told whether vLLM's libraries are there. `versions` are those of other peers."""
    parser = argument_parser(description, list(tables(False)))
    parser.add_argument("--vllm", type=Path, help=f"vLLM {vllm_peers.WHEEL}'s wheel, unpacked")
    parser.add_argument("--family", choices=FAMILIES, help="give it every row")
    parser.add_argument("--tiling", nargs="+", type=setting, default=[], metavar="FIELD=VALUE")
    options = parser.parse_args()
    if options.vllm:
        vllm_peers.load(options.vllm)
        versions["vllm"] = vllm_peers.WHEEL
    else:
        print("Without --vllm, FlashAttention-3 and FlashMLA are left out.")
    benchmark = Benchmark(options.output, **versions)
    for table in options.tables:
        cases, contenders, shape = tables(bool(options.vllm))[table]
        family = shape.pop("family", None)
        with forced(options.family or family, **dict(options.tiling)):
            for case in cases:
                measure(benchmark, table, case, contenders, **shape)
        rows = [row.device_us for row in benchmark.rows if row.table == table]
        if all(len(times) > 1 for times in rows):
            gains = [
                min(time for name, time in times.items() if name != "ours") / times["ours"]
                for times in rows
            ]
            print(f"{statistics.geometric_mean(gains):.2f}x each row's best peer (geometric mean)")
