"""Speculation in the invariant mode: random weights are timed while they replay SmolLM2's answers."""

import contextlib
import functools
import json
import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from bench_generate import seconds
from bf16_fused_decode import accelerate, last_run
from bf16_fused_decode._engine import payoff
from bf16_fused_decode._engine.row_sampler import RowSampler
from jobs import Draw
from kernel_testing.bench import argument_parser, report
from kernel_testing.inputs.models import REAL_SHAPES, random_model
from real_answers import RECORDED, TASKS

Row, Texts = dict[str, Any], list[list[int]]
QWEN = "Qwen3-1.7B"
SHAPES = {
    **REAL_SHAPES,
    "Qwen3-0.6B": (
        "qwen3",
        {**REAL_SHAPES[QWEN][1], "hidden_size": 1024, "intermediate_size": 3072},
    ),
}
ASSISTANTS = {QWEN: "Qwen3-0.6B", "Llama 8B": "Llama 1B"}
LOOKUP = {"prompt_lookup_num_tokens": 10}
REPEATS, PROMPT, NEW = 3, 256, 128


@functools.cache
def model_of(shape: str) -> Any:
    kind, sizes = SHAPES[shape]
    return accelerate(random_model(kind, "cuda", **sizes), invariant=True)


@contextlib.contextmanager
def replaying(answers: Texts, assistants: Texts) -> Iterator[None]:
    """Every kernel still runs. One more then puts the recorded tokens in place of the chosen ones."""
    room, guess = max(map(len, answers)) + 64, RowSampler.guess
    scripts = [
        torch.tensor([text + [0] * (room - len(text)) for text in texts], device="cuda")[..., None]
        for texts in (answers, assistants)
    ]

    def recorded(sampler: Any, logits: Any, counters: Any, is_draft: bool = False) -> Any:
        call = guess(sampler, logits, counters, is_draft)
        call.tokens = scripts[is_draft][counters.unbind(1)]
        return call

    with mock.patch.object(RowSampler, "guess", recorded):
        yield


def median_seconds(call: Callable[[], Any]) -> float:
    call()
    return statistics.median(seconds(call) for _ in range(REPEATS))


def call_seconds(model: Any, prompts: Texts, counts: list[int], **options: Any) -> float:
    """Rows that end apart go through `generate_batch`."""
    if len(set(counts)) == 1:
        text = torch.tensor(prompts, device="cuda")
        given = {"attention_mask": torch.ones_like(text), "max_new_tokens": counts[0]}
        return median_seconds(functools.partial(model.generate, text, **given, **options))
    from transformers import GenerationConfig

    assistant = options.pop("assistant_model", None)
    given = {"max_new_tokens": counts, "assistant_model": assistant}
    settings = GenerationConfig(**options)
    return median_seconds(functools.partial(model.generate_batch, prompts, settings, **given))


def replays(shape: str, drafting: dict[str, Any], labels: list[str] | None = None) -> Iterator[Row]:
    """Each greedy prompt is a call of its own, and the samples of a rollout are one."""
    model, recorded = model_of(shape), json.loads(RECORDED.read_text())["tasks"]
    for label in labels or recorded:
        rows = [
            {name: list(map(int, x.split())) for name, x in row.items()} for row in recorded[label]
        ]
        options = {"do_sample": True, "top_k": 0} if TASKS[label].samples else {}
        totals = dict.fromkeys(("tokens", "accepted", "plain", "drafting"), 0.0)
        for call in [rows] if options else [[row] for row in rows]:
            prompts, answers, assistants = ([row[name] for row in call] for name in call[0])
            counts = list(map(len, answers))
            totals["plain"] += call_seconds(model, prompts, counts, **options)
            with replaying(answers, assistants):
                totals["drafting"] += call_seconds(model, prompts, counts, **options, **drafting)
            totals["tokens"] += sum(counts)
            totals["accepted"] += last_run(model).accepted  # type: ignore[union-attr]
        yield {"label": label, "shape": shape, **totals}


def assisted() -> Iterator[Row]:
    for shape, assistant in ASSISTANTS.items():
        yield from replays(shape, {"assistant_model": model_of(assistant)})


def costs(batches: tuple[int, ...] = (1, 2, 4, 8)) -> Iterator[Row]:
    """No token ever comes twice, so no draft is right. A step's time is that of the later half's."""
    model, assistant = model_of(QWEN), {"assistant_model": model_of(ASSISTANTS[QWEN])}
    for rows in batches:
        prompts = [Draw(row).words(PROMPT) for row in range(rows)]
        call = functools.partial(call_seconds, model, prompts)
        whole, half = [NEW] * rows, [NEW // 2] * rows
        row = {"label": str(rows), "plain": call(whole)}
        row["plain_step"] = (row["plain"] - call(half)) / half[0]
        with replaying([list(range(100_000, 100_000 + NEW))] * rows, [[]] * rows):
            row["lookup"], row["assistant"] = call(whole, **LOOKUP), call(whole, **assistant)
            with mock.patch.object(payoff, "best_width", lambda *_: 5):
                four = [call(counts, prompt_lookup_num_tokens=4) for counts in (whole, half)]
        yield {**row, "drafted_step": (four[0] - four[1]) / half[0]}


TABLES: dict[str, Callable[[], Iterator[Row]]] = {
    "lookup": functools.partial(replays, QWEN, LOOKUP),
    "costs": costs,
    "assistant": assisted,
}


def main() -> None:
    options = argument_parser(__doc__, list(TABLES)).parse_args()
    report(({"table": x, **row} for x in options.tables for row in TABLES[x]()), options.output)


if __name__ == "__main__":
    main()
