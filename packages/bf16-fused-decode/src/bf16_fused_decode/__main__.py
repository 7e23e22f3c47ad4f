"""Generate with a model eagerly and accelerated; print both speeds and whether the logits are equal."""

import argparse
import sys
import time
from typing import Any

import torch

from ._compat.compat import cache_keyword
from .acceleration import accelerate, last_run, restore
from .verification import verify


def _timed(model: Any, **arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = model.generate(
        **arguments, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    result.sequences.cpu()  # waits for the GPU
    return result, len(result.logits) / (time.perf_counter() - start)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bf16_fused_decode", description=__doc__)
    parser.add_argument("model", help="a model's id on the Hugging Face hub, or a folder")
    parser.add_argument("--prompt", default="The three most important ideas in computing are")
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate at most")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}; expected 1 or more")
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache
    except ImportError:
        parser.error("transformers is not installed; install this package's `transformers` extra")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.dtype, attn_implementation="eager", use_kernels=False
        )
        accelerate(model.to(device))
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        parser.error(f"{options.model}: {error}")
    inputs = {
        **tokenizer(options.prompt, return_tensors="pt").to(device),
        "max_new_tokens": options.tokens,
    }

    _timed(model, **inputs)  # sets the graph up
    ours, our_speed = _timed(model, **inputs)
    print(tokenizer.decode(ours.sequences[0], skip_special_tokens=True), end="\n\n")
    run = last_run(model)
    if run is None or run.cache_length is None:
        print(f"eager: {our_speed:.1f} tokens/s on {device}; nothing was accelerated")
        return 0
    restore(model).generation_config.cache_implementation = None
    cache = StaticCache(model.config, run.cache_length)
    theirs, their_speed = _timed(model, **inputs, **{cache_keyword(): cache}, disable_compile=True)
    print(f"eager:       {their_speed:7.1f} tokens/s")
    print(f"accelerated: {our_speed:7.1f} tokens/s, with a static cache of {run.cache_length}")
    if torch.equal(ours.sequences, theirs.sequences) and all(
        map(torch.equal, ours.logits, theirs.logits)
    ):
        print(f"verdict: the logits of all {len(ours.logits)} steps are equal")
        return 0
    print(f"verdict: the logits differ\n{verify(model, inputs['input_ids'], steps=options.tokens)}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
