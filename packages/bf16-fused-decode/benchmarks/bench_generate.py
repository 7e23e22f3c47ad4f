"""Tokens a second over a whole `generate` call, on Llama shapes with random weights."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from bf16_fused_decode import accelerate, last_run, restore
from kernel_testing.bench import environment, graph_time_us
from kernel_testing.inputs.models import (
    LLAMA_SHAPES,
    generate_eagerly,
    generate_with_logits,
    random_model,
)

NEW_TOKENS = 128
CASES = {"batch-1": (1, 128), "batch-8": (8, 128), "context-4096": (1, 4096)}
PEERS = ["eager", "sdpa", "graph", "compiled"]


def seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def timed(model: Any, prompt: torch.Tensor, repeats: int, **options: Any) -> tuple[float, float]:
    """(A call's seconds, the extra seconds that the first call took.)"""

    def generate() -> None:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    first = seconds(generate)  # at full length, since SDPA may prepare each length anew
    usual = statistics.median(seconds(generate) for _ in range(repeats))
    return usual, max(first - usual, 0)


def rate(model: Any, prompt: torch.Tensor, repeats: int, **options: Any) -> tuple[float, float]:
    usual, extra = timed(model, prompt, repeats, max_new_tokens=NEW_TOKENS, **options)
    return len(prompt) * NEW_TOKENS / usual, extra


@torch.no_grad()
def graph_rate(model: Any, prompt: torch.Tensor, length: int) -> float:
    """The eager step in a CUDA graph. It counts the forward pass alone."""
    cache = transformers.StaticCache(model.config, length)
    model(prompt, past_key_values=cache, logits_to_keep=1)
    mask = prompt.new_zeros(len(prompt), 1, 1, length, dtype=model.dtype)
    token, position = prompt[:, :1], torch.full_like(prompt[:, :1], prompt.shape[1])

    def step() -> None:
        model(token, position_ids=position, attention_mask=mask, past_key_values=cache)

    return len(prompt) * 1e6 / graph_time_us([step], least_calls=1)


def measure(model: Any, prompt: torch.Tensor, peers: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    row["ours"], row["ours_set_up_s"] = rate(accelerate(model), prompt, repeats=3)
    logits = generate_with_logits(model, prompt, max_new_tokens=NEW_TOKENS).logits
    run = last_run(model)
    if run is None or run.cache_length is None:
        raise AssertionError(f"generate was not accelerated: {run}")
    row.update(cache_length=run.cache_length, eager_ops=run.eager_ops)
    expected = generate_eagerly(restore(model), prompt, run.cache_length, max_new_tokens=NEW_TOKENS)
    if not all(map(torch.equal, logits, expected.logits)):
        raise AssertionError("the logits differ from the eager model's")

    for peer in peers:
        model.set_attn_implementation("eager" if peer in ("eager", "graph") else "sdpa")
        if peer == "graph":
            row[peer] = graph_rate(model, prompt, run.cache_length)
        elif peer == "compiled":
            torch.compiler.reset()
            vars(model).pop("_previous_max_cache_length", None)
            row[peer], row["compiled_set_up_s"] = rate(
                model, prompt, 3, cache_implementation="static"
            )
        else:
            row[peer], _ = rate(model, prompt, repeats=1)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=LLAMA_SHAPES, default=list(LLAMA_SHAPES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    results: dict[str, Any] = {**environment(), "rows": []}
    print(results, flush=True)
    for shape in options.shapes:
        model = random_model("llama", "cuda", **LLAMA_SHAPES[shape])
        for case in options.cases:
            prompt = torch.randint(1, model.config.vocab_size, CASES[case], device="cuda")
            # Libraries load in the first forward pass, which is no part of anyone's set-up.
            model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2)
            row = {"shape": shape, "case": case, **measure(model, prompt, options.peers)}
            print(
                {name: round(x, 1) if isinstance(x, float) else x for name, x in row.items()},
                flush=True,
            )
            results["rows"].append(row)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
