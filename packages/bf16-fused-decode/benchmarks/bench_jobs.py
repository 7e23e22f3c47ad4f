"""Whole `generate` calls in both modes, what sampling costs, a second turn, and a training pass."""

import functools
import importlib.util
import itertools
import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench_generate import seconds
from bf16_fused_decode import accelerate, last_run, restore, token_logprobs
from jobs import JOBS, Call, Draw, Job, timed_calls, uneven, warm_up_calls
from kernel_testing.bench import argument_parser, report
from kernel_testing.bench.floor import floor_us
from kernel_testing.engines import Load, Trial, time_vllms
from kernel_testing.inputs.models import REAL_SHAPES, cache_of, random_config, random_model

Row = dict[str, Any]


PLAIN_SAMPLING = {"do_sample": True, "top_k": 0}
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature 0.7": {**PLAIN_SAMPLING, "temperature": 0.7},
    "top-k 50": {**PLAIN_SAMPLING, "top_k": 50},
    "top-p 0.9": {**PLAIN_SAMPLING, "top_p": 0.9},
    "all three": {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9},
}
# The largest job needs 10.5 GiB. With a cache of a given size, the share is only what must be free.
SHARED_CARD = {"kv_cache_memory_bytes": 12 << 30, "gpu_memory_utilization": 0.1}
LONGEST, GIGABYTE = 16384 + 128, 10**9
MODES = {"ours": False, "invariant": True}
TRAINED_TOKENS = 8, 2048


@functools.lru_cache(1)
def model_of(shape: str) -> Any:
    kind, sizes = REAL_SHAPES[shape]
    return random_model(kind, "cuda", **sizes)


def prepared(model: Any, call: Call, options: dict[str, Any]) -> Callable[[], Any]:
    """A stopping criterion stands in for each row's end token, unless all rows end together."""
    width = max(map(len, call.prompts))
    prompts = torch.tensor([[0] * (width - len(x)) + x for x in call.prompts], device="cuda")
    given = {"attention_mask": (prompts != 0).long(), "max_new_tokens": call.max_new_tokens}
    if call.ends_early:
        ends = prompts.new_tensor(call.answers) + width
        given.update(eos_token_id=model.config.vocab_size)  # which no row ever draws
        given.update(stopping_criteria=[lambda text, _: text.shape[1] >= ends])
    return functools.partial(model.generate, prompts, **given, **options)


def job_seconds(model: Any, job: Job, options: dict[str, Any]) -> float:
    def run(calls: list[Call]) -> float:
        total = sum(seconds(prepared(model, call, options)) for call in calls)
        if (last := last_run(model)) is None or not last.graphed or last.tier != "fused":
            raise AssertionError(f"generate was not accelerated: {last}")
        return total

    run(warm_up_calls(job))
    torch.cuda.reset_peak_memory_stats()
    return statistics.median(map(run, timed_calls(job)))


def jobs(labels: list[str]) -> Iterator[Row]:
    for label in labels:
        job, row = JOBS[label], dict[str, Any](label=label)
        for name, invariant in MODES.items():
            model = accelerate(model_of(job.shape), invariant=invariant)
            row[name] = job_seconds(model, job, PLAIN_SAMPLING if job.samples else {})
            row[f"{name}_gb"] = torch.cuda.max_memory_allocated() / 1e9
            restore(model)
        yield row


def least_step_seconds(model: Any) -> float:
    """To read each weight once. Of embeddings that the head does not share, a step reads one row."""
    size = sum(x.nbytes for x in (*model.model.layers.parameters(), model.lm_head.weight))
    return size / GIGABYTE * floor_us(GIGABYTE) / 1e6


def batch_1() -> Iterator[Row]:
    for shape in ("Llama 1B", "Qwen3-1.7B", "Llama 8B"):
        job, model = JOBS["short, 1B"]._replace(shape=shape), model_of(shape)
        row: Row = {"label": shape, "limit": 128 * least_step_seconds(model)}
        for name, invariant in MODES.items():
            row[name] = job_seconds(accelerate(model, invariant=invariant), job, {})
            restore(model)
        yield row


def in_vllm(labels: list[str], batch_invariant: bool) -> Iterator[Row]:
    """The same jobs in the installed vLLM, with an engine for each shape."""
    model_of.cache_clear()
    torch.cuda.empty_cache()
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(batch_invariant))
    by_shape = itertools.groupby(map(JOBS.__getitem__, labels), lambda job: job.shape)
    groups = [list(group) for _, group in by_shape]
    timings = itertools.chain(*time_vllms([trial_of(group) for group in groups]))
    for label in labels:
        times = [sum(next(timings).seconds for _ in calls) for calls in timed_calls(JOBS[label])]
        yield {"label": label, "seconds": statistics.median(times)}


def trial_of(jobs: list[Job]) -> Trial:
    kind, sizes = REAL_SHAPES[jobs[0].shape]
    config = random_config(kind, **{**sizes, "max_position_embeddings": LONGEST})
    loads = [load for job in jobs for calls in timed_calls(job) for load in loads_of(job, calls)]
    warm_up = [load for job in jobs for load in loads_of(job, warm_up_calls(job))]
    return Trial(config, loads, SHARED_CARD, warm_up, own_process=True)


def loads_of(job: Job, calls: list[Call]) -> list[Load]:
    """The prefix cache lasts for a job."""
    return [
        Load(call.prompts, call.answers, float(job.samples), number > 0)
        for number, call in enumerate(calls)
    ]


def sampling() -> Iterator[Row]:
    job = JOBS["short, 1B"]
    model = accelerate(model_of(job.shape))
    for label, options in SAMPLING.items():
        yield {"label": label, "ours": 128 / job_seconds(model, job, options)}
    restore(model)


def second_turn() -> Iterator[Row]:
    """256 uneven rows go on from the cache of their first turn, with 8 tokens each."""
    model, call = model_of("Llama 1B"), uneven(Draw(0), 256, (40, 0.6, 128), (1, 0, 1))
    for label in ("untouched", "default", "invariant"):
        if label != "untouched":
            accelerate(model, invariant=label == "invariant")
        times = []
        for _ in range(4):
            first = prepared(
                model, call, {"return_dict_in_generate": True, "suppress_tokens": [0]}
            )()
            text = torch.nn.functional.pad(first.sequences, (0, 7), value=5)
            given = {"attention_mask": (text != 0).long(), "past_key_values": cache_of(first)}
            times.append(
                seconds(functools.partial(model.generate, text, **given, max_new_tokens=1))
            )
        yield {"label": label, "ms": 1e3 * statistics.median(times[1:])}
    restore(model)


def training(shape: str) -> Iterator[Row]:
    model = model_of(shape).train()
    tokens = torch.randint(1, model.config.vocab_size, TRAINED_TOKENS, device="cuda")
    model.gradient_checkpointing_enable()

    def forward_and_backward(label: str) -> None:
        if label == "token_logprobs":
            token_logprobs(model, tokens).mean().neg().backward()
        else:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    for label in ("untouched", "invariant", "token_logprobs"):
        if label == "invariant":
            accelerate(model, invariant=True)
        step = functools.partial(forward_and_backward, label)
        step()
        torch.cuda.reset_peak_memory_stats()
        time = statistics.median(seconds(step) for _ in range(3))
        yield {"label": label, "ms": 1e3 * time, "mb": torch.cuda.max_memory_allocated() / 1e6}
    model_of.cache_clear()


def run_tables(description: str | None, tables: dict[str, Callable[[], Iterator[Row]]]) -> None:
    """The `main` of a benchmark whose tables take no options."""
    options = argument_parser(description, list(tables)).parse_args()
    report(({"table": x, **row} for x in options.tables for row in tables[x]()), options.output)


TABLES: dict[str, Callable[[list[str]], Iterator[Row]]] = {
    "sampling": lambda _: sampling(),
    "second-turn": lambda _: second_turn(),
    "jobs": jobs,
    "batch-1": lambda _: batch_1(),
    "training": lambda _: training("Qwen3-1.7B"),
}
if importlib.util.find_spec("vllm"):
    TABLES["vllm"] = functools.partial(in_vllm, batch_invariant=False)
    TABLES["vllm-invariant"] = functools.partial(in_vllm, batch_invariant=True)


def main() -> None:
    parser = argument_parser(__doc__, list(TABLES))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    rows = ({"table": name, **row} for name in options.tables for row in TABLES[name](options.jobs))
    report(rows, options.output)


if __name__ == "__main__":
    main()
