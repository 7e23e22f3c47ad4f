"""Whole `generate` calls in both modes, what sampling costs, and a training pass."""

import functools
import importlib.util
import itertools
import json
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from bench_generate import seconds, timed
from bf16_fused_decode import accelerate, last_run, restore
from kernel_testing.bench import argument_parser, environment
from kernel_testing.engines import Load, Trial, time_vllms
from kernel_testing.inputs.models import REAL_SHAPES, random_config, random_model

Row = dict[str, Any]


class Job(NamedTuple):
    shape: str
    rows: int
    prompt: int
    new_tokens: int

    @property
    def repeats(self) -> int:
        return 5 if self.rows == 1 else 1

    def __str__(self) -> str:
        return f"{self.shape}, {self.rows} x {self.prompt} + {self.new_tokens}"


JOBS = [
    Job("Llama 1B", 1, 128, 128),
    Job("Llama 1B", 1, 8192, 32),
    Job("Llama 8B", 1, 128, 128),
    Job("Qwen3-1.7B", 1, 128, 128),
    Job("Qwen3-1.7B", 32, 256, 512),
    Job("Qwen3-1.7B", 128, 256, 512),
]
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
TRAINED_SHAPE, TRAINED_TOKENS = "Qwen3-1.7B", (8, 2048)


@functools.lru_cache(1)
def model_of(shape: str) -> Any:
    kind, sizes = REAL_SHAPES[shape]
    return random_model(kind, "cuda", **sizes)


def rate(model: Any, job: Job, **options: Any) -> float:
    prompt = torch.randint(1, model.config.vocab_size, (job.rows, job.prompt), device="cuda")
    usual, _ = timed(model, prompt, job.repeats, max_new_tokens=job.new_tokens, **options)
    if (run := last_run(model)) is None or not run.graphed or run.tier != "fused":
        raise AssertionError(f"generate was not accelerated: {run}")
    return job.rows * job.new_tokens / usual


def jobs() -> Iterator[Row]:
    """Batches sample, as rollouts do."""
    for job in JOBS:
        model, options = model_of(job.shape), PLAIN_SAMPLING if job.rows > 1 else {}
        ours = rate(accelerate(model), job, **options)
        invariant = rate(accelerate(model, invariant=True), job, **options)
        restore(model)
        yield {"label": str(job), "ours": ours, "invariant": invariant}


def in_vllm() -> Iterator[Row]:
    """The same jobs in the installed vLLM, with an engine for each shape."""
    model_of.cache_clear()
    torch.cuda.empty_cache()
    groups = [list(group) for _, group in itertools.groupby(JOBS, lambda job: job.shape)]
    timings = itertools.chain(*time_vllms([trial_of(group) for group in groups]))
    for job in JOBS:
        usual = statistics.median(next(timings).seconds for _ in range(job.repeats))
        yield {"label": str(job), "vllm": job.rows * job.new_tokens / usual}


def trial_of(jobs: list[Job]) -> Trial:
    kind, sizes = REAL_SHAPES[jobs[0].shape]
    longest = max(job.prompt + job.new_tokens for job in jobs)
    config = random_config(kind, **{**sizes, "max_position_embeddings": longest})
    loads = [load_of(job) for job in jobs for _ in range(job.repeats)]
    return Trial(config, loads, SHARED_CARD, warm_up=[load_of(job) for job in jobs])


def load_of(job: Job) -> Load:
    prompts = torch.randint(1, 100_000, (job.rows, job.prompt)).tolist()
    return Load(prompts, [job.new_tokens] * job.rows, temperature=float(job.rows > 1))


def sampling() -> Iterator[Row]:
    model = accelerate(model_of(JOBS[0].shape))
    for label, options in SAMPLING.items():
        yield {"label": label, "ours": rate(model, JOBS[0], **options)}
    restore(model)


def training() -> Iterator[Row]:
    model = model_of(TRAINED_SHAPE).train()
    tokens = torch.randint(1, model.config.vocab_size, TRAINED_TOKENS, device="cuda")
    model.gradient_checkpointing_enable()

    def forward_and_backward() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    for label in ("untouched", "invariant"):
        if label == "invariant":
            accelerate(model, invariant=True)
        forward_and_backward()
        torch.cuda.reset_peak_memory_stats()
        time = statistics.median(seconds(forward_and_backward) for _ in range(3))
        yield {"label": label, "ms": 1e3 * time, "mb": torch.cuda.max_memory_allocated() / 1e6}
    model_of.cache_clear()


TABLES = {"sampling": sampling, "jobs": jobs, "training": training}
if importlib.util.find_spec("vllm"):
    TABLES["vllm"] = in_vllm


def main() -> None:
    parser = argument_parser(__doc__, list(TABLES))
    options = parser.parse_args()
    results: dict[str, Any] = {**environment(), "rows": []}
    for table in options.tables:
        for row in TABLES[table]():
            results["rows"].append({"table": table, **row})
            print(row, flush=True)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
