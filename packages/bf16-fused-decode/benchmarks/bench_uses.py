"""Whole `generate` calls off the main table's rows, beside the untouched SDPA model."""

import argparse
import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench_generate import timed
from bf16_fused_decode import accelerate, last_run, restore
from kernel_testing.bench import report
from kernel_testing.inputs.models import (
    LLAMA_SHAPES,
    generate_eagerly,
    generate_with_logits,
    random_model,
)

QWEN3_30B: dict[str, Any] = {
    **{"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
CHECKED_STEPS, LONGEST_CHECKED_PROMPT = 8, 4096  # eager attention has no memory for a longer one


def llama(kind: str = "llama", **changes: Any) -> Any:
    return random_model(kind, "cuda", **LLAMA_SHAPES["1B"], **changes)


def with_lora(targets: str | None) -> Any:
    import peft

    config = peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(llama(), config).get_base_model().eval()


class Use(NamedTuple):
    make: Callable[[], Any]
    prompt: int = 128
    new_tokens: int = 128
    max_new_tokens: int = 128  # if it is more, a criterion stops the call


USES = {
    "Llama 1B": Use(llama),
    "max_new_tokens=32768": Use(llama, max_new_tokens=32768),
    "prompt of 8192, 32 new": Use(llama, 8192, 32, 32),
    "prompt of 24576, 32 new": Use(llama, 24576, 32, 32),
    "LoRA on Q and V": Use(functools.partial(with_lora, None)),
    "LoRA on all linears": Use(functools.partial(with_lora, "all-linear")),
    "the same, max_new_tokens=256": Use(functools.partial(with_lora, "all-linear"), 128, 128, 256),
    "Ministral, 1B shape": Use(functools.partial(llama, "ministral", head_dim=64)),
    "Gemma 4, default config": Use(functools.partial(random_model, "gemma4_text", "cuda")),
    "Qwen3-30B-A3B": Use(functools.partial(random_model, "qwen3_moe", "cuda", **QWEN3_30B)),
}


def stop_at(length: int) -> list[Any]:
    return [lambda text, _: text.new_full((len(text),), text.shape[1] >= length, dtype=torch.bool)]


def rate_and_peak(model: Any, prompt: torch.Tensor, use: Use, repeats: int) -> tuple[float, float]:
    """Tokens a second, and the most MB above the weights, set-up included."""
    options: dict[str, Any] = {"max_new_tokens": use.max_new_tokens}
    if use.max_new_tokens > use.new_tokens:
        options["stopping_criteria"] = stop_at(use.prompt + use.new_tokens)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds, _ = timed(model, prompt, repeats, **options)
    return use.new_tokens / seconds, (torch.cuda.max_memory_allocated() - before) / 1e6


def measure(use: Use, with_untouched: bool) -> dict[str, Any]:
    gc.collect()
    model, row = use.make(), dict[str, Any]()
    prompt = torch.randint(1, model.config.vocab_size, (1, use.prompt), device="cuda")
    model.generate(prompt[:, :8], max_new_tokens=2)  # libraries load, and take their workspaces
    row["ours"], row["ours_mb"] = rate_and_peak(accelerate(model), prompt, use, repeats=5)
    if (run := last_run(model)) is None or not run.graphed or run.cache_length is None:
        raise AssertionError(f"generate was not accelerated: {run}")
    row.update(tier=run.tier, eager_ops=run.eager_ops)
    if use.prompt <= LONGEST_CHECKED_PROMPT:
        short = {
            "max_new_tokens": use.max_new_tokens,
            "stopping_criteria": stop_at(use.prompt + CHECKED_STEPS),
        }
        ours = generate_with_logits(model, prompt, **short).logits
        theirs = generate_eagerly(model, prompt, run.cache_length, **short).logits
        if not all(map(torch.equal, ours, theirs)):
            raise AssertionError("the logits differ from the eager model's")
    if run.tier == "fused":
        row["invariant"], _ = rate_and_peak(accelerate(model, invariant=True), prompt, use, 5)
    if with_untouched:
        row["untouched"], row["untouched_mb"] = rate_and_peak(
            restore(model), prompt, use, repeats=1
        )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uses", nargs="+", choices=USES, default=list(USES))
    parser.add_argument("--ours-only", action="store_true")
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    rows = ({"label": x, **measure(USES[x], not options.ours_only)} for x in options.uses)
    report(rows, options.output)


if __name__ == "__main__":
    main()
