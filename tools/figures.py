"""Rewrite the manual's tables and its plots from the recorded benchmark results.

A table stands between `<!-- figures: FILE [TABLE ...] -->` and `<!-- end -->`, where FILE names a
JSON file under `packages/*/benchmarks/results/`.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Iterable
from typing import Any

from recorded import (
    ROOT,
    best_peer,
    engine_loads,
    generate_rows,
    job_rows,
    recorded,
    rows_of,
)

BLOCK = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
VERSIONS = ("torch", "triton", "transformers", "trl", "flashinfer", "vllm", "fa4")
JOB_TABLES = {
    "sampling": ("sampling", {"ours": "tokens/s"}),
    "second-turn": ("model", {"ms": "ms"}),
    "training": ("model", {"ms": "ms", "mb": "peak MB"}),
}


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


def comparison(name: str, *tables: str) -> str:
    """Our times in several tables of the same cases, each also as a multiple of the first's."""
    first, *others = (
        {row["label"]: row["device_us"]["ours"] for row in rows_of(name, table)} for table in tables
    )

    def cells(label: str) -> list[str]:
        times = [other[label] for other in others]
        ratios = [f"{time:.1f} ({time / first[label]:.2f}x)" for time in times]
        return [label, number(first[label]), *ratios]

    return markdown(["case", *tables], map(cells, others[0]))


def uses_table() -> str:
    columns = {"ours": "**default**", "invariant": "**invariant**", "untouched": "untouched"}
    columns.update(ours_mb="default MB", untouched_mb="untouched MB")
    lines = (
        [row["label"], row["tier"], *(number(row.get(name), 0) for name in columns)]
        for row in recorded("uses")["rows"]
    )
    return markdown(["use", "tier", *columns.values()], lines)


def plain_table(rows: list[Any], first: str, columns: dict[str, str]) -> str:
    """`columns` are the rows' keys, each with its heading."""
    lines = ([row["label"], *(number(row[name], 0) for name in columns)] for row in rows)
    return markdown([first, *columns.values()], lines)


def jobs_table() -> str:
    def cells(row: Any) -> list[str]:
        modes = (
            f"{row[mode]:.3g} (**{row['vllm'] / row[mode]:.2f}x**), {row[f'{mode}_gb']:.1f} GB"
            for mode in ("ours", "invariant")
        )
        return [row["label"], f"{row['vllm']:.3g}", *modes, f"{row['vllm-invariant']:.3g}"]

    header = ["job", "vLLM", "default", "invariant", "vLLM, batch-invariant"]
    return markdown(header, map(cells, job_rows()))


def grpo_table() -> str:
    (ours,), (stock,) = (recorded(name)["rows"] for name in ("grpo", "grpo-stock"))
    (rollout,) = (row["vllm"] for row in job_rows() if row["label"] == "rollout")
    with_vllm = {"rollout": rollout, "seconds": rollout + stock["seconds"] - stock["rollout"]}
    named = {"**ours, invariant**": ours, "stock TRL": stock}
    named["vLLM's rollout plus stock TRL's update"] = with_vllm

    def cells(label: str, row: Any) -> list[str]:
        times = row["rollout"], row["seconds"] - row["rollout"], row["seconds"], row.get("gb")
        return [label, *map(number, times), f"{row['seconds'] / ours['seconds']:.2f}x"]

    header = ["trainer", "rollout", "the rest", "step", "peak GB", "time over ours"]
    return markdown(header, (cells(*item) for item in named.items()))


_MODEL_RESULTS = [
    *("fused", "own step", "own step, with no cache", "no graph", "untouched", "refused"),
    *("no static cache", "not built", "FAILED"),
]
# By words of their messages, which also name a module.
_INVARIANT_REFUSALS = {
    "runs convolution": "a convolution",
    "no fixed order": "another sum that we do not own",
    "reads its mask itself": "attention outside transformers' interface",
    "counts the tokens itself|own positions": "positions that are not the text's",
    "causal or windows|mask shows more": "another kind of mask",
}


def delta_table() -> str:
    vllm = {row["label"]: row["seconds"] for row in rows_of("delta-vllm", "vllm")}

    def cells(row: Any) -> list[str]:
        ours, peer = row["seconds"], vllm[row["label"]]
        invariant = f"{ours:.3g} (**{peer / ours:.2f}x**), {row['gb']:.1f} GB"
        return [row["label"], f"{peer:.3g}", invariant, f"{row['limit'] / ours:.0%}"]

    header = ["job", "vLLM", "invariant", "of the memory limit"]
    return markdown(header, map(cells, rows_of("delta", "jobs")))


def models_table(mode: str) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for row in recorded("models")["rows"]:
        model, outcome = row["model"], row if mode == "default" else row[mode]
        result, reason = outcome["result"], ""
        if result in ("untouched", "no graph"):
            reason = re.split(r", at | \(", outcome["reason"])[0]
        elif result == "refused":
            causes = (
                x for key, x in _INVARIANT_REFUSALS.items() if re.search(key, outcome["reason"])
            )
            reason = next(causes, "other causes")
        groups.setdefault((result, reason), []).append(model)
    lines = (
        [": ".join(filter(None, key)), str(len(groups[key])), ", ".join(groups[key])]
        for key in sorted(groups, key=lambda key: _MODEL_RESULTS.index(key[0]))
    )
    return markdown([f"{mode} mode", "count", "model types"], lines)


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
            for row in generate_rows()
        ),
    )


def summary(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def gains(name: str, table: str) -> str:
    """Over the quickest peer of each row."""
    return summary([best_peer(row)[0] / row["device_us"]["ours"] for row in rows_of(name, table)])


def time_ratios(name: str, table: str, base_name: str, base_table: str) -> list[float]:
    """Our times as multiples of those in another table of the same cases."""
    pairs = zip(rows_of(name, table), rows_of(base_name, base_table), strict=True)
    return [row["device_us"]["ours"] / base["device_us"]["ours"] for row, base in pairs]


def newest_triton_table(names: list[str]) -> str:
    def cells(name: str) -> list[str]:
        tables = dict.fromkeys(row["table"] for row in recorded(name)["rows"])
        ratios = [
            x for table in tables for x in time_ratios(f"{name}-triton-3.9", table, name, table)
        ]
        return [name, summary(ratios), f"{sum(ratio > 1.05 for ratio in ratios)} of {len(ratios)}"]

    return markdown(["benchmark", "time with 3.9", "rows over 1.05x"], map(cells, names))


def invariant_table() -> str:
    """The mode's speed as a multiple of each other column's."""
    peers = ["default", "fa3", "fa3-1"]

    def cells(table: str) -> list[str]:
        times = [row["device_us"] for row in rows_of("invariant", table)]
        ratios = ([row[peer] / row["ours"] for row in times if peer in row] for peer in peers)
        return [table, *(summary(some) if some else "" for some in ratios)]

    return markdown(["table", *peers], map(cells, ["decode", "prefill", "mla", "sparse"]))


def engine_table(name: str) -> str:
    backends = {"ours": "**ours**", "fa3": "fa3", "triton": "triton"}

    def cells(label: str, rows: dict[str, Any]) -> list[str]:
        figures = (f"{rows[each]['rate']:.0f} ({rows[each]['wait']:.2f})" for each in backends)
        best = max(row["rate"] for each, row in rows.items() if each != "ours")
        return [label, *figures, f"{rows['ours']['rate'] / best:.2f}x"]

    lines = (cells(*load) for load in engine_loads(name).items())
    return markdown(["load", *backends.values(), "over the best"], lines)


def perplexity_table() -> str:
    results = recorded("perplexity")
    lines = (
        [row["label"], number(row["perplexity"], 2), number(row["kl"], 3), f"{row['same_top']:.1%}"]
        for row in results["rows"]
    )
    sample = "{model}, on {passages} passages of {length} tokens from {text}:".format(**results)
    header = ["cache", "perplexity", "KL divergence", "same likeliest token"]
    return f"{sample}\n\n{markdown(header, lines)}"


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


def headlines(name: str) -> list[list[str]]:
    """A work, our speed, and the strongest peer that was timed."""
    if name == "jobs":
        pairs = [
            ("`generate` with eager's bits", "ours", "vllm", "vLLM"),
            ("`generate` with a trainer's bits", "invariant", "vllm", "vLLM"),
            ("The same", "invariant", "vllm-invariant", "vLLM in its batch-invariant mode"),
        ]
        return [
            [work, summary([row[peer] / row[mode] for row in job_rows()]), over]
            for work, mode, peer, over in pairs
        ]
    if name == "mla":
        largest = max(rows_of("mla", "pack"), key=lambda row: row["size"])
        ours, copy = (largest["device_us"][contender] for contender in ("ours", "copy"))
        speed = f"{copy / ours:.2f}x ({largest['size'] / ours / 1e6:.2f} TB/s)"
        return [["MLA's FP8 pack", speed, "a copy of as many bytes"]]
    if name == "paged-h100":
        peers = "the best of FlashAttention-3 and FlashInfer"
        return [["Paged decode", gains(name, "decode"), peers]]
    four_bits = time_ratios("caches", "decode-fp8", "caches", "decode-nvfp4")
    return [
        ["Paged decode", gains("paged", "decode"), "FlashAttention-3"],
        ["Paged decode on a 4-bit cache", summary(four_bits), "our own FP8 cache"],
        ["Prompts and chunks", gains("prompts", "prefill"), "FlashAttention-3"],
        ["The same in FP8", gains("prompts", "prefill-fp8-dots"), "FlashAttention-3 in FP8"],
        ["MLA", gains("latent", "dense"), "the best of FlashAttention-3 and FlashMLA"],
        ["Sparse MLA", gains("latent", "sparse"), "FlashMLA"],
    ]


def headline_table(names: list[str]) -> str:
    (card,) = {recorded(name)["card"] for name in names}
    lines = (line for name in names for line in headlines(name))
    return markdown([f"On an {card}", "Speed-up", "Over"], lines)


def block(request: str) -> str:
    match request.split():
        case ["headlines", *names]:
            return headline_table(names)
        case ["triton-3.9", *names]:
            return newest_triton_table(names)
        case [name, "conditions"]:
            return conditions(name)
        case ["invariant"]:
            return invariant_table()
        case [name, "loads"]:
            return engine_table(name)
        case ["perplexity"]:
            return perplexity_table()
        case ["uses"]:
            return uses_table()
        case ["grpo"]:
            return grpo_table()
        case ["delta"]:
            return delta_table()
        case ["models", mode]:
            return models_table(mode)
        case ["mla", "pack-sweep"]:
            return sweep_table()
        case ["host"]:
            columns = {"repeated": "repeated", "new": "new size"}
            return plain_table(recorded("host")["rows"], "call", columns)
        case ["jobs", "jobs"]:
            return jobs_table()
        case ["jobs" | "jobs-training" | "delta-training" as name, table]:
            return plain_table(rows_of(name, table), *JOB_TABLES[table])
        case ["generate"]:
            return generate_table()
        case ["batching"]:
            rates = recorded("batching")["rates"]
            return markdown(list(rates), [[number(rate, 0) for rate in rates.values()]])
        case [name, table]:
            return kernel_table(name, table)
        case [name, *tables] if tables:
            return comparison(name, *tables)
    raise SystemExit(f"unknown figures: {request}")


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
        import plots

        plots.plot_headlines(ROOT / "docs/speed.png")
        plots.plot_new_tokens(ROOT / "packages/paged-decode-attn/docs/new-tokens.png")
    return int(options.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
