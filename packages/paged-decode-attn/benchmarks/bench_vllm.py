"""The installed vLLM on Llama's 8B shape, with our back end and with two of its own."""

import argparse
import importlib.metadata
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernel_testing.bench import environment
from kernel_testing.engines import Load, time_vllm
from kernel_testing.inputs.models import LLAMA_SHAPES, random_config

BACKENDS = {"ours": "CUSTOM", "fa3": "FLASH_ATTN", "triton": "TRITON_ATTN"}
BATCHES, STEPS, LONGEST = ((1, 32768), (16, 8192), (128, 1024)), 128, 33792
STREAM = "192 requests that share 4 prefixes"
_draw = random.Random(0)


def words(count: int) -> list[int]:
    return _draw.choices(range(1, LLAMA_SHAPES["8B"]["vocab_size"]), k=count)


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


def measure(backend: str, loads: list[Load]) -> Iterator[dict[str, Any]]:
    config = random_config("llama", **{**LLAMA_SHAPES["8B"], "max_position_embeddings": LONGEST})
    options: dict[str, Any] = {
        "max_model_len": LONGEST,
        "max_num_seqs": 128,
        "disable_log_stats": False,
    }
    _, mixed, *timings = time_vllm(config, loads, attention_backend=backend, **options)
    for place, (rows, length) in enumerate(BATCHES):
        cold, cached, whole = timings[3 * place : 3 * place + 3]
        rate = rows * STEPS / (whole.seconds - cached.seconds)
        yield {"label": f"{rows} x {length}", "rate": rate, "wait": cold.first_token_seconds}
    rate = sum(loads[1].new_tokens) / mixed.seconds
    yield {"label": STREAM, "rate": rate, "wait": mixed.first_token_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    results: dict[str, Any] = {
        **environment(),
        "vllm": importlib.metadata.version("vllm"),
        "rows": [],
    }
    warm_up = stream(16)
    loads = [warm_up, stream(192), *(load for size in BATCHES for load in batch(*size))]
    for name in options.backends:
        for row in measure(BACKENDS[name], loads):
            results["rows"].append({"backend": name, **row})
            print(results["rows"][-1], flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
