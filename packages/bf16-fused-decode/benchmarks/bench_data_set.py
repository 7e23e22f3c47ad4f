"""2000 uneven prompts in one `generate_batch` call, and the same requests in vLLM."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from bench_generate import seconds
from bench_jobs import PLAIN_SAMPLING, SHARED_CARD, Row, model_of, run_tables, trial_of
from bf16_fused_decode import accelerate, last_run
from bf16_fused_decode._engine.memory import free_bytes
from jobs import DATA_SET, Call, timed_calls, warm_up_calls
from kernel_testing.engines import time_vllms

MEMORY = 32 << 30  # which holds about a third of the rows. vLLM's passes get more beside it


def call_seconds(model: Any, call: Call) -> float:
    configs = (
        GenerationConfig(**PLAIN_SAMPLING),
        ContinuousBatchingConfig(max_memory_percent=MEMORY / free_bytes(model.device)),
    )
    results: dict[str, Any] = {}
    generate = functools.partial(model.generate_batch, call.prompts, *configs)
    time = seconds(lambda: results.update(generate(max_new_tokens=call.answers)))
    counts = [len(result.generated_tokens) for result in results.values()]
    if counts != call.answers or (run := last_run(model)) is None or run.tier != "fused":
        raise AssertionError(f"generate_batch was not served in full: {last_run(model)}")
    return time


def ours() -> Iterator[Row]:
    model = accelerate(model_of(DATA_SET.shape), invariant=True)
    ((call,),), (warm_up,) = timed_calls(DATA_SET), warm_up_calls(DATA_SET)
    call_seconds(model, warm_up)
    torch.cuda.reset_peak_memory_stats()
    yield {
        "label": "data set",
        "seconds": call_seconds(model, call),
        "gb": torch.cuda.max_memory_allocated() / 1e9,
        "prompt_tokens": sum(map(len, call.prompts)),
        "new_tokens": sum(call.answers),
    }


def in_vllm() -> Iterator[Row]:
    model_of.cache_clear()
    torch.cuda.empty_cache()
    trial = trial_of([DATA_SET])._replace(options={**SHARED_CARD, "kv_cache_memory_bytes": MEMORY})
    ((timing,),) = time_vllms([trial])
    yield {"label": "data set", "seconds": timing.seconds}


TABLES: dict[str, Callable[[], Iterator[Row]]] = {"ours": ours}
if importlib.util.find_spec("vllm"):
    TABLES["vllm"] = in_vllm


if __name__ == "__main__":
    run_tables(__doc__, TABLES)
