"""Rewrite the manual's tables and its plots from the recorded benchmark results.

A table stands between `<!-- figures: FILE [TABLE ...] -->` and `<!-- end -->`, where FILE names a
JSON file under `packages/*/benchmarks/results/`.
"""

import argparse
import re
import sys
from typing import Any

import generate_tables
from recorded import (
    ROOT,
    best_peer,
    data_set_rows,
    engine_loads,
    grpo_rows,
    job_rows,
    recorded,
    rows_of,
)
from tables import markdown, number, plain_table, summary

BLOCK = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
VERSIONS = ("torch", "triton", "transformers", "trl", "flashinfer", "vllm", "fa4")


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
        newest = f"{name}-triton-3.9"
        ratios = [x for table in tables for x in time_ratios(newest, table, name, table)]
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
    if name == "data-set":
        ours, vllm = (row["seconds"] for row in data_set_rows())
        return [["2000 uneven prompts in one `generate_batch`", f"{vllm / ours:.2f}x", "vLLM"]]
    if name == "grpo":
        ours, stock, with_vllm = (row["seconds"] for row in grpo_rows())
        return [
            [
                "A GRPO step with equal bits in the sampler and the trainer",
                f"{stock / ours:.0f}x",
                "stock TRL",
            ],
            ["The same", f"{with_vllm / ours:.2f}x", "vLLM's rollout plus stock TRL's update"],
        ]
    if name == "drafts":
        copied = [row for row in rows_of(name, "replays") if row["label"] in ("editing", "quoting")]
        speed_up = summary([row["plain"] / row["lookup"] for row in copied])
        return [
            ["Editing and quoting with drafts, on replayed text", speed_up, "our own plain steps"]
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
            return generate_tables.uses_table()
        case ["grpo"]:
            return generate_tables.grpo_table()
        case ["delta"]:
            return generate_tables.delta_table()
        case ["batch-1" | "batch-1-h100" as name]:
            return generate_tables.batch_1_table(name)
        case ["drafts", "replays"]:
            return generate_tables.replays_table()
        case ["drafts", "costs"]:
            return generate_tables.draft_costs_table()
        case ["data-set"]:
            return generate_tables.data_set_table()
        case ["models", mode]:
            return generate_tables.models_table(mode)
        case ["mla", "pack-sweep"]:
            return sweep_table()
        case ["host"]:
            columns = {"repeated": "repeated", "new": "new size"}
            return plain_table(recorded("host")["rows"], "call", columns)
        case ["jobs", "jobs"]:
            return generate_tables.jobs_table()
        case ["jobs" | "jobs-training" | "delta-training" as name, table]:
            return plain_table(rows_of(name, table), *generate_tables.JOB_TABLES[table])
        case ["generate"]:
            return generate_tables.generate_table()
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
