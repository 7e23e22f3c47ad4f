"""The tables of `bf16-fused-decode`'s whole calls."""

import re
from typing import Any

from recorded import data_set_rows, generate_rows, grpo_rows, job_rows, recorded, rows_of
from tables import markdown, number

JOB_TABLES = {
    "sampling": ("sampling", {"ours": "tokens/s"}),
    "second-turn": ("model", {"ms": "ms"}),
    "training": ("model", {"ms": "ms", "mb": "peak MB"}),
}
_DRAFTERS = ("lookup", "assistant")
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


def jobs_table() -> str:
    def cells(row: Any) -> list[str]:
        modes = (
            f"{row[mode]:.3g} (**{row['vllm'] / row[mode]:.2f}x**), {row[f'{mode}_gb']:.1f} GB"
            for mode in ("ours", "invariant")
        )
        return [row["label"], f"{row['vllm']:.3g}", *modes, f"{row['vllm-invariant']:.3g}"]

    header = ["job", "vLLM", "default", "invariant", "vLLM, batch-invariant"]
    return markdown(header, map(cells, job_rows()))


def batch_1_table(name: str) -> str:
    def cells(row: Any) -> list[str]:
        modes = (row[mode] for mode in ("ours", "invariant"))
        return [row["label"], *(f"{x:.3g} (**{row['limit'] / x:.0%}**)" for x in modes)]

    return markdown(["model", "default", "invariant"], map(cells, rows_of(name, "batch-1")))


def replays_table() -> str:
    def cells(row: Any) -> list[str]:
        drafted = (
            f"**{row['plain'] / row[name]:.2f}x**, {row[f'{name}_accepted'] / row['tokens']:.0%}"
            for name in _DRAFTERS
        )
        return [row["label"], number(row["tokens"] / row["plain"], 0), *drafted]

    header = ["text", "tokens/s without drafts", *_DRAFTERS]
    return markdown(header, map(cells, rows_of("drafts", "replays")))


def draft_costs_table() -> str:
    def cells(row: Any) -> list[str]:
        ratios = [row[name] / row["plain"] for name in _DRAFTERS]
        ratios.append(row["drafted_step"] / row["plain_step"])
        return [row["label"], *(f"{ratio:.2f}x" for ratio in ratios)]

    header = ["rows", *(f"call with a useless {name}" for name in _DRAFTERS), "step with 4 drafts"]
    return markdown(header, map(cells, rows_of("drafts", "costs")))


def data_set_table() -> str:
    ours, vllm = data_set_rows()
    speed_up = vllm["seconds"] / ours["seconds"]
    cells = [str(ours["prompt_tokens"]), str(ours["new_tokens"]), f"{vllm['seconds']:.3g}"]
    cells.append(f"{ours['seconds']:.3g} (**{speed_up:.2f}x**), {ours['gb']:.1f} GB")
    return markdown(["prompt tokens", "new tokens", "vLLM", "invariant"], [cells])


def grpo_table() -> str:
    ours, stock, with_vllm = grpo_rows()
    named = {"**ours, invariant**": ours, "stock TRL": stock}
    named["vLLM's rollout plus stock TRL's update"] = with_vllm

    def cells(label: str, row: Any) -> list[str]:
        times = row["rollout"], row["seconds"] - row["rollout"], row["seconds"], row.get("gb")
        return [label, *map(number, times), f"{row['seconds'] / ours['seconds']:.2f}x"]

    header = ["trainer", "rollout", "the rest", "step", "peak GB", "time over ours"]
    return markdown(header, (cells(*item) for item in named.items()))


def delta_table() -> str:
    vllm = {row["label"]: row["seconds"] for row in rows_of("delta-vllm", "vllm")}

    def cells(row: Any) -> list[str]:
        ours, peer = row["seconds"], vllm[row["label"]]
        invariant = f"{ours:.3g} (**{peer / ours:.2f}x**), {row['gb']:.1f} GB"
        return [row["label"], f"{peer:.3g}", invariant, f"{row['limit'] / ours:.0%}"]

    header = ["job", "vLLM", "invariant", "of the memory limit"]
    return markdown(header, map(cells, rows_of("delta", "jobs")))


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


def uses_table() -> str:
    columns = {"ours": "**default**", "invariant": "**invariant**", "untouched": "untouched"}
    columns.update(ours_mb="default MB", untouched_mb="untouched MB")
    lines = (
        [row["label"], row["tier"], *(number(row.get(name), 0) for name in columns)]
        for row in recorded("uses")["rows"]
    )
    return markdown(["use", "tier", *columns.values()], lines)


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
