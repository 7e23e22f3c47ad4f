"""Rewrite the manual's tables and its plot from the recorded benchmark results.

A table stands between `<!-- figures: FILE [TABLE] -->` and `<!-- end -->`, where FILE names a JSON
file under `packages/*/benchmarks/results/`.
"""

import argparse
import functools
import json
import re
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
PEERS = {"fa3": "FlashAttention-3", "xqa": "FlashInfer XQA", "fa2": "FlashInfer fa2"}
VERSIONS = ("torch", "triton", "transformers", "flashinfer", "vllm")


@functools.cache
def recorded(name: str) -> Any:
    (path,) = ROOT.glob(f"packages/*/benchmarks/results/{name}.json")
    return json.loads(path.read_text())


def rows_of(name: str, table: str) -> list[Any]:
    return [row for row in recorded(name)["rows"] if row["table"] == table]


def batch_1_rows() -> list[Any]:
    return [row for row in recorded("generate")["rows"] if row["case"] == "batch-1"]


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def conditions(name: str) -> str:
    results = recorded(name)
    return (
        ", ".join(
            [results["card"], *(f"{key} {results[key]}" for key in VERSIONS if key in results)]
        )
        + ".\n"
    )


def kernel_table(name: str, table: str) -> str:
    rows = rows_of(name, table)
    peers = list(dict.fromkeys(peer for row in rows for peer in row["device_us"] if peer != "ours"))
    # The exact ops record the share of outputs that differ from eager's.
    differing = [peer for peer in ["ours", *peers] if peer != "eager"] if name == "ops" else []
    header = [
        "case",
        "MB",
        "floor",
        "**ours**",
        *peers,
        "TB/s",
        "host",
        *(f"{peer} differs" for peer in differing),
    ]

    def cells(row: Any) -> list[str]:
        ours = row["device_us"]["ours"]
        return [
            *(row["label"], number(row["size"] / 1e6), number(row["floor_us"]), f"**{ours:.1f}**"),
            *(number(row["device_us"].get(peer)) for peer in peers),
            *(number(row["size"] / ours / 1e6, 2), number(row["host_us"]["ours"], 0)),
            *(
                f"{100 * row['errors'][peer]:.2g}%" if peer in row["errors"] else ""
                for peer in differing
            ),
        ]

    return markdown(header, map(cells, rows))


def options_table() -> str:
    tables = ("fp8", "four-tokens", "batch-invariant")
    times = {
        table: {row["label"]: row["device_us"]["ours"] for row in rows_of("paged", table)}
        for table in ("decode", *tables)
    }

    def cells(label: str) -> list[str]:
        plain, fp8, *others = (column[label] for column in times.values())
        return [
            label,
            number(plain),
            f"{fp8:.1f} ({plain / fp8:.2f}x faster)",
            *(f"{time:.1f} ({time / plain:.2f}x)" for time in others),
        ]

    return markdown(["case", "bf16", *tables], map(cells, times["fp8"]))


def generate_table() -> str:
    columns = ["ours", "eager", "sdpa", "compiled", "graph"]
    return markdown(
        ["shape", "case", *columns, "cache length", "set-up"],
        (
            [
                row["shape"],
                row["case"],
                *(number(row.get(name), 0) for name in columns),
                str(row["cache_length"]),
                number(row["ours_set_up_s"]),
            ]
            for row in recorded("generate")["rows"]
        ),
    )


def best_peer(row: Any) -> tuple[float, str]:
    return min((time, name) for name, time in row["device_us"].items() if name != "ours")


def gains(*tables: str) -> list[float]:
    """Over the quickest peer of each row."""
    rows = [row for table in tables for row in rows_of("paged", table)]
    return [best_peer(row)[0] / row["device_us"]["ours"] for row in rows]


def sweep_table() -> str:
    cells: dict[str, dict[str, str]] = {}
    for row in rows_of("mla", "pack-sweep"):
        heads, tokens = row["label"].split(" x ")
        times = row["device_us"]
        cells.setdefault(heads, {})[f"{tokens} tokens"] = (
            f"**{times['ours']:.1f}** / {times['copy']:.1f}"
        )
    header = ["heads", *next(iter(cells.values()))]
    return markdown(header, ([heads, *row.values()] for heads, row in cells.items()))


def headlines() -> dict[str, str]:
    decode, prompts, latent = gains("decode"), gains("prefill", "chunks"), gains("mla")
    largest = max(rows_of("mla", "pack"), key=lambda row: row["size"])
    return {
        "paged": f"decode runs at {statistics.geometric_mean(decode):.2f}x the best of FlashAttention-3 "
        f"and FlashInfer (geometric mean of {len(decode)} batches, from {min(decode):.2f}x to "
        f"{max(decode):.2f}x); prompts and chunks at {min(prompts):.2f}x to {max(prompts):.2f}x of the "
        f"best peer, and MLA at {min(latent):.2f}x to {max(latent):.2f}x",
        "generate": "; ".join(
            f"{row['ours']:.0f} tokens/s on Llama's {row['shape']} shape "
            f"(eager {row['eager']:.0f}, compiled {row['compiled']:.0f})"
            for row in batch_1_rows()
        ),
        "mla": f"the pack runs at {largest['size'] / largest['device_us']['ours'] / 1e6:.2f} TB/s, "
        f"where a copy of as many bytes reaches {largest['size'] / largest['device_us']['copy'] / 1e6:.2f}",
    }


def block(request: str) -> str:
    match request.split():
        case ["headlines"]:
            packages = {
                "paged": "paged-decode-attn",
                "generate": "bf16-fused-decode",
                "mla": "mla-fp8-pack",
            }
            lines = (
                [f"`{packages[name]}`", text, recorded(name)["card"]]
                for name, text in headlines().items()
            )
            return markdown(["package", "result", "card"], lines)
        case [name, "headline"]:
            return f"On an {recorded(name)['card']}: {headlines()[name]}.\n"
        case [name, "conditions"]:
            return conditions(name)
        case ["paged", "options"]:
            return options_table()
        case ["mla", "pack-sweep"]:
            return sweep_table()
        case ["host"]:
            lines = (
                [row["label"], number(row["repeated"], 0), number(row["new"], 0)]
                for row in recorded("host")["rows"]
            )
            return markdown(["call", "repeated", "new size"], lines)
        case ["generate"]:
            return generate_table()
        case ["batching"]:
            rates = recorded("batching")["rates"]
            return markdown(list(rates), [[number(rate, 0) for rate in rates.values()]])
        case [name, table]:
            return kernel_table(name, table)
    raise SystemExit(f"unknown figures: {request}")


def plot(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    paged = {
        f"{row['label']} ({PEERS[best_peer(row)[1]]})": {
            "ours": row["size"] / row["device_us"]["ours"] / 1e6,
            "peer": row["size"] / best_peer(row)[0] / 1e6,
        }
        for row in rows_of("paged", "decode")
    }
    models = {f"Llama {row['shape']} shape": row for row in batch_1_rows()}
    panels = [
        (
            left,
            paged,
            {"ours": "ours", "peer": "the row's best peer"},
            "Paged decode (rows x keys), TB/s",
        ),
        (
            right,
            models,
            {"ours": "ours", "compiled": "torch.compile", "eager": "eager"},
            "generate at batch 1, tokens/s",
        ),
    ]
    for axes, groups, names, title in panels:
        for place, ((name, label), colour) in enumerate(
            zip(names.items(), ("#0b62c4", "#777777", "#c0c0c0"), strict=False)
        ):
            heights = [
                index + (place - (len(names) - 1) / 2) * 0.28 for index in range(len(groups))
            ]
            axes.barh(
                heights, [group[name] for group in groups.values()], 0.28, label=label, color=colour
            )
        axes.set_yticks(range(len(groups)), list(groups))
        axes.invert_yaxis()
        axes.set_title(title)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only list the pages that are stale")
    options = parser.parse_args()
    stale = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("packages/*/**/*.md"))]:
        text = page.read_text()
        fresh = BLOCK.sub(lambda found: found[1] + block(found[2]) + found[3], text)
        if fresh != text:
            stale.append(page)
            print(page.relative_to(ROOT))
            if not options.check:
                page.write_text(fresh)
    if not options.check:
        plot(ROOT / "docs" / "speed.png")
    return int(options.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
