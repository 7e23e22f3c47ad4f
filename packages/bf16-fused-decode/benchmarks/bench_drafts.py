"""Speculation in the invariant mode: random weights are timed while they replay SmolLM2's answers."""

import contextlib
import functools
import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from bench_generate import seconds
from bf16_fused_decode import accelerate, last_run
from bf16_fused_decode._engine import payoff
from bf16_fused_decode._engine.row_sampler import RowSampler
from bf16_fused_decode._engine.runner import Runner
from jobs import Draw
from kernel_testing.bench import argument_parser, report
from kernel_testing.inputs.models import REAL_SHAPES, random_model
from real_answers import RECORDED, TASKS

Row = dict[str, Any]
Texts = list[list[int]]
QWEN, ASSISTANT = "Qwen3-1.7B", "Qwen3-0.6B"
SHAPES = {
    QWEN: REAL_SHAPES[QWEN],
    ASSISTANT: (
        "qwen3",
        {**REAL_SHAPES[QWEN][1], "hidden_size": 1024, "intermediate_size": 3072},
    ),
}
LOOKUP = {"prompt_lookup_num_tokens": 10}
SAMPLED: dict[str, Any] = {"do_sample": True, "top_k": 0}
REPEATS, PROMPT, NEW = 2, 256, 128


@functools.cache
def model_of(shape: str) -> Any:
    kind, sizes = SHAPES[shape]
    return accelerate(random_model(kind, "cuda", **sizes), invariant=True)


@contextlib.contextmanager
def replaying(answers: Texts | None, assistants: Texts) -> Iterator[None]:
    """Every kernel still runs. A few more then put the recorded tokens in place of the chosen ones."""
    room, guess = max(map(len, assistants)) + 64, RowSampler.guess
    scripts = [
        torch.tensor([text + [0] * (room - len(text)) for text in texts], device="cuda")[..., None]
        for texts in (answers or assistants, assistants)
    ]

    def recorded(sampler: Any, logits: Any, counters: Any, is_draft: bool = False) -> Any:
        call = guess(sampler, logits, counters, is_draft)
        if is_draft or answers:
            call.tokens = scripts[is_draft][counters.unbind(1)]
        return call

    with mock.patch.object(RowSampler, "guess", recorded):
        yield


def call_of(prompts: Texts, counts: list[int], **options: Any) -> Callable[[], Any]:
    """Rows that end apart go through `generate_batch`."""
    from transformers import GenerationConfig

    model = model_of(QWEN)
    if len(set(counts)) == 1:
        text = torch.tensor(prompts, device="cuda")
        given = {"attention_mask": torch.ones_like(text), "max_new_tokens": counts[0]}
        return functools.partial(model.generate, text, **given, **options)
    given = {"max_new_tokens": counts, "assistant_model": options.pop("assistant_model", None)}
    return functools.partial(model.generate_batch, prompts, GenerationConfig(**options), **given)


def least_seconds(call: Callable[[], Any]) -> float:
    return min(seconds(call) for _ in range(REPEATS))


def step_seconds(call: Callable[[], Any]) -> float:
    """The median time from one pass to the next."""
    times, launch = [], Runner.launch

    def noting(*given: Any) -> Any:
        times.append(time.perf_counter())
        return launch(*given)

    with mock.patch.object(Runner, "launch", noting):
        call()
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def drafters() -> dict[str, dict[str, Any]]:
    return {"lookup": LOOKUP, "assistant": {"assistant_model": model_of(ASSISTANT)}}


def replays() -> Iterator[Row]:
    """Each greedy prompt is a call of its own, and the samples of a rollout are one."""
    for label, recorded in json.loads(RECORDED.read_text())["tasks"].items():
        rows = [{name: list(map(int, x.split())) for name, x in row.items()} for row in recorded]
        options = SAMPLED if TASKS[label].samples else {}
        totals: dict[str, float] = defaultdict(int)
        for together in [rows] if options else [[row] for row in rows]:
            prompts, answers, assistants = ([row[name] for row in together] for name in rows[0])
            counts = list(map(len, answers))
            totals["tokens"] += sum(counts)
            totals["plain"] += seconds(call_of(prompts, counts, **options))
            for name, drafting in drafters().items():
                with replaying(answers, assistants):
                    call = call_of(prompts, counts, **options, **drafting)
                    totals[name] += seconds(call)
                totals[f"{name}_accepted"] += last_run(model_of(QWEN)).accepted  # type: ignore[union-attr]
        yield {"label": label, **totals}


def costs() -> Iterator[Row]:
    """Flat logits are sampled, so tokens seldom come twice, and the assistant drafts token 0."""
    for rows in (1, 4, 8):
        prompts = [Draw(row).words(PROMPT) for row in range(rows)]
        whole, short = (
            functools.partial(call_of, prompts, [n] * rows, **SAMPLED) for n in (NEW, NEW // 4)
        )
        row: Row = {"label": str(rows), "plain": least_seconds(whole())}
        row["plain_step"] = step_seconds(short())
        with replaying(None, [[0] * NEW] * rows):
            for name, drafting in drafters().items():
                row[name] = least_seconds(whole(**drafting))
            with mock.patch.object(payoff, "best_width", lambda *_: 5):
                row["drafted_step"] = step_seconds(short(prompt_lookup_num_tokens=4))
        yield row


TABLES: dict[str, Callable[[], Iterator[Row]]] = {"replays": replays, "costs": costs}


def measured(tables: list[str]) -> Iterator[Row]:
    return ({"table": name, **row} for name in tables for row in TABLES[name]())


def main() -> None:
    options = argument_parser(__doc__, list(TABLES)).parse_args()
    list(measured(options.tables))  # for the kernels and the graphs
    report(measured(options.tables), options.output)


if __name__ == "__main__":
    main()
