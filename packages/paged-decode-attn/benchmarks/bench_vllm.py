"""The installed vLLM on half of Llama's 8B shape, with our back end and with two of its own."""

import argparse
import importlib.metadata
import json
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kernel_testing.bench import environment
from kernel_testing.engines import Load, Timing, Trial, time_vllms
from kernel_testing.inputs.models import LLAMA_SHAPES, random_config

BACKENDS = {"ours": "CUSTOM", "fa3": "FLASH_ATTN", "triton": "TRITON_ATTN"}
BATCHES, STEPS, LONGEST = ((1, 32000), (16, 8192), (128, 1024)), 128, 33792
# Deep enough that the GPU sets the pace, and small enough that three engines share a card.
MODEL = {**LLAMA_SHAPES["8B"], "num_hidden_layers": 16, "max_position_embeddings": LONGEST}
STREAM = "192 requests that share 4 prefixes"
OPTIONS = {
    "max_model_len": LONGEST,
    "max_num_seqs": 128,
    "disable_log_stats": False,
    "kv_cache_memory_bytes": 10 << 30,  # the largest batch needs 9 GiB
    "gpu_memory_utilization": 0.2,  # with a cache of a given size, only what must be free to start
}
ENGINE_BYTES = 25 << 30  # the cache, 9 GiB of weights, activations and graphs
_draw = random.Random(0)


def words(count: int) -> list[int]:
    return _draw.choices(range(1, MODEL["vocab_size"]), k=count)


def stream(requests: int) -> Load:
    """More than run at once, so that prompts keep joining rows that decode."""
    prefixes = [words(1024) for _ in range(4)]
    prompts = [
        _draw.choice(prefixes) + words(round(16 * 128 ** _draw.random())) for _ in range(requests)
    ]
    return Load(prompts, [_draw.randint(16, 256) for _ in prompts])


def batch(rows: int, length: int) -> list[Load]:
    """The prompts alone; then, from the prefix cache, without and with the steps."""
    prompts = [words(length) for _ in range(rows)]
    return [
        Load(prompts, [1] * rows),
        *(Load(prompts, [n] * rows, cached=True) for n in (1, 1 + STEPS)),
    ]


def measure(backends: list[str], loads: list[Load]) -> Iterator[tuple[str, list[Timing]]]:
    """As many engines start side by side as fit the card."""
    config = random_config("llama", **MODEL)
    warm_up = [stream(16), *(Load([words(256) for _ in range(n)], [4] * n) for n, _ in BATCHES)]
    at_once = max(torch.cuda.get_device_properties(0).total_memory // ENGINE_BYTES, 1)
    for first in range(0, len(backends), at_once):
        names = backends[first : first + at_once]
        engines = [{**OPTIONS, "attention_backend": BACKENDS[name]} for name in names]
        trials = [Trial(config, loads, options, warm_up) for options in engines]
        yield from zip(names, time_vllms(trials), strict=True)


def rows_of(timings: list[Timing], streamed_tokens: int) -> Iterator[dict[str, Any]]:
    mixed, *timings = timings
    for place, (rows, length) in enumerate(BATCHES):
        cold, cached, whole = timings[3 * place : 3 * place + 3]
        rate = rows * STEPS / (whole.seconds - cached.seconds)
        yield {"label": f"{rows} x {length}", "rate": rate, "wait": cold.first_token_seconds}
    rate = streamed_tokens / mixed.seconds
    yield {"label": STREAM, "rate": rate, "wait": mixed.first_token_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument(
        "--batch-invariant", action="store_true", help="in vLLM's mode of that name"
    )
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(options.batch_invariant))
    results: dict[str, Any] = {
        **environment(),
        "vllm": importlib.metadata.version("vllm"),
        "batch_invariant": options.batch_invariant,
        "rows": [],
    }
    loads = [stream(192), *(load for size in BATCHES for load in batch(*size))]
    for name, timings in measure(options.backends, loads):
        for row in rows_of(timings, sum(loads[0].new_tokens)):
            results["rows"].append({"backend": name, **row})
            print(results["rows"][-1], flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
