"""transformers' `generate_batch` on our back end and on its paged SDPA: tokens a second."""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import transformers

from kernel_testing.bench import environment
from kernel_testing.inputs.models import LLAMA_SHAPES, random_model
from paged_decode_attn import hf

REQUESTS, NEW_TOKENS, PROMPT_LENGTHS = 64, 128, (16, 1024)


def rate(model: Any, prompts: list[list[int]], graphs: bool) -> float:
    """Over a whole call: the cache's allocation and the graphs' capture are included."""
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=512, max_batch_tokens=2048, use_cuda_graph=graphs
    )

    def generate(requests: list[list[int]], tokens: int) -> int:
        settings = transformers.GenerationConfig(
            max_new_tokens=tokens, do_sample=False, eos_token_id=-1
        )
        results = model.generate_batch(requests, settings, batching)
        return sum(len(result.generated_tokens) for result in results.values())

    generate(prompts, 3)  # compiles kernels and loads libraries
    start = time.perf_counter()
    tokens = generate(prompts, NEW_TOKENS)
    if tokens != REQUESTS * NEW_TOKENS:
        raise AssertionError(f"got {tokens} tokens; expected {REQUESTS * NEW_TOKENS}")
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    results: dict[str, Any] = {**environment(), "rates": {}}
    model, draw = random_model("llama", "cuda", **LLAMA_SHAPES["1B"]), random.Random(0)
    vocabulary = range(1, model.config.vocab_size)
    prompts = [draw.choices(vocabulary, k=draw.randint(*PROMPT_LENGTHS)) for _ in range(REQUESTS)]
    for name, graphs in (("ours", True), ("sdpa", False), ("sdpa-graphs", True)):
        if name == "ours":
            hf.enable(model)
        else:
            hf.disable(model).set_attn_implementation("paged|sdpa")
        results["rates"][name] = rate(model, prompts, graphs)
        print(f"{name}: {results['rates'][name]:.0f} tokens/s on {results['card']}", flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
