"""The manual's plots."""

from pathlib import Path

from matplotlib.figure import Figure

from recorded import job_rows, rows_of

ATTENTION = {"ours": "ours", "fa3": "FlashAttention-3"}
COLOURS = ("#0b62c4", "#777777", "#c0c0c0")


def plot_headlines(path: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    paged = {
        row["label"]: {name: row["size"] / time / 1e6 for name, time in row["device_us"].items()}
        for row in rows_of("paged", "decode")
    }
    jobs = {
        row["label"]: {mode: row["vllm"] / row[mode] for mode in ("ours", "invariant", "vllm")}
        for row in job_rows()
    }
    panels = [
        (
            left,
            paged,
            ATTENTION,
            "Paged decode (rows x keys), TB/s",
        ),
        (
            right,
            jobs,
            {"ours": "ours", "invariant": "invariant", "vllm": "vLLM"},
            "generate, relative to vLLM",
        ),
    ]
    for axes, groups, names, title in panels:
        for place, ((name, label), colour) in enumerate(zip(names.items(), COLOURS, strict=False)):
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


def plot_new_tokens(path: Path) -> None:
    figure, rows = Figure(figsize=(7, 4), layout="constrained"), rows_of("prompts", "chunks")
    axes, tokens = figure.subplots(), [int(row["label"]) for row in rows]
    for name, colour in zip(ATTENTION, COLOURS, strict=False):
        times = [row["device_us"][name] for row in rows]
        axes.plot(tokens, times, ".-", label=ATTENTION[name], color=colour)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="new tokens over 32768 keys", ylabel="microseconds", ylim=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
