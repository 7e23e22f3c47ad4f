"""Gated delta nets in the invariant mode, on Qwen3.5-4B's shape: two jobs and a training pass."""

import importlib.metadata
import importlib.util
import statistics
from collections.abc import Callable, Iterator

import torch
import transformers

from bench_jobs import (
    GIGABYTE,
    PLAIN_SAMPLING,
    Row,
    job_seconds,
    least_step_seconds,
    model_of,
    run_tables,
    training,
    trial_of,
)
from bf16_fused_decode import accelerate, restore
from jobs import JOBS, timed_calls
from kernel_testing.engines import time_vllms

SHAPE = "Qwen3.5-4B"
DELTA_JOBS = {
    "short": JOBS["short, 1B"]._replace(shape=SHAPE),
    "rollout": JOBS["rollout"]._replace(shape=SHAPE),
}


def jobs() -> Iterator[Row]:
    model = accelerate(model_of(SHAPE), invariant=True)
    step = least_step_seconds(model)
    for label, job in DELTA_JOBS.items():
        time = job_seconds(model, job, PLAIN_SAMPLING if job.samples else {})
        steps, gb = (
            max(timed_calls(job)[0][0].answers),
            torch.cuda.max_memory_allocated() / GIGABYTE,
        )
        yield {"label": label, "seconds": time, "gb": gb, "limit": steps * step}
    restore(model)


def in_vllm() -> Iterator[Row]:
    """vLLM has this decoder only in its multimodal class. Triton's prompts need no FlashInfer."""
    trial = trial_of(list(DELTA_JOBS.values()))
    config = transformers.Qwen3_5Config(
        text_config=trial.config.to_dict(), tie_word_embeddings=True
    )
    config.architectures = ["Qwen3_5ForConditionalGeneration"]
    options = {"language_model_only": True, "gdn_prefill_backend": "triton"}
    options = {**trial.options, **options, "kv_cache_memory_bytes": 24 << 30, "max_num_seqs": 256}
    (timings,) = map(iter, time_vllms([trial._replace(config=config, options=options)]))
    for label, job in DELTA_JOBS.items():
        times = [next(timings).seconds for _ in timed_calls(job)]
        yield {"label": label, "seconds": statistics.median(times)}


def with_fla() -> Iterator[Row]:
    """Without that package, both rows would time transformers' slow stand-in."""
    version = importlib.metadata.version("fla-core")
    return ({**row, "fla": version} for row in training(SHAPE))


TABLES: dict[str, Callable[[], Iterator[Row]]] = {"jobs": jobs, "training": with_fla}
if importlib.util.find_spec("vllm"):
    TABLES["vllm"] = in_vllm


if __name__ == "__main__":
    run_tables(__doc__, TABLES)
