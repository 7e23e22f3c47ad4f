"""Run `accelerate` on a tiny random model of each of transformers' causal language models.

Each is tried in both modes.
"""

import argparse
import collections
import copy
import json
import multiprocessing
import os
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from bf16_fused_decode import accelerate, last_run, restore, token_logprobs
from kernel_testing import assert_same_bits
from kernel_testing.bench import environment
from kernel_testing.inputs.invariance import (
    assert_chat_is_invariant,
    error_ratios,
    logits_and_gradients,
)
from kernel_testing.inputs.models import (
    assert_chat_is_eager,
    generate_eagerly,
    generate_with_logits,
)
from kernel_testing.inputs.tiny_models import causal_models, tiny_model

DEVICE = "cuda"
MOST_ERROR = 1.5  # of the untouched bf16 model's distance from fp32
TEXTS = 5  # on one of which it must hold: a rounding may choose another expert, which moves all


def prepare() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "generate runs unaccelerated")
    torch.manual_seed(0)
    torch.set_num_threads(1)


def outcome(model_type: str) -> tuple[str, str]:
    """What became of the model, and why. Any error is a result here, so all are caught."""
    prepare()
    prompt = torch.randint(1, 200, (2, 9), device=DEVICE)
    given = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 3}
    try:
        stage = "FAILED"
        torch.cuda.synchronize()  # a failed assertion on the card spoils all that follows it
        stage = "not built"
        # A bad index raises on the CPU, where on the card it would spoil the process.
        model = tiny_model(model_type, "cpu")
        copy.deepcopy(model).generate(prompt.cpu(), max_new_tokens=3)
        model.to(DEVICE)
        usual = model.generate(prompt, **given)
        stage = "FAILED"
        if (reason := refusal(model)) is None:
            if (run := last_run(model)) is None or not run.graphed:
                return "no graph", str(run)
            return str(run.tier), "; ".join(run.eager_ops)
        if "cannot be carried" in reason:
            assert_calls_are_eager(model)
            run = last_run(model)
            return "own step, with no cache" if run and run.graphed else "no graph", reason
        warnings.simplefilter("ignore")
        result = model.generate(prompt, **given)
        run = last_run(model)
        if not (run and run.tier) and not torch.equal(result, usual):
            raise AssertionError("the untouched model's tokens differ")
        stage = "no static cache"
        generate_eagerly(restore(model), prompt, 256, max_new_tokens=3)
        return stage if "static cache" in reason else "untouched", reason
    except Exception as error:
        if stage == "FAILED":
            return stage, traceback.format_exc()
        return stage, f"{type(error).__name__}: {str(error).strip()[:200]}"


def refusal(model: Any) -> str | None:
    try:
        accelerate(model).generate(
            torch.ones(1, 2, dtype=torch.long, device=DEVICE), max_new_tokens=3
        )
        assert_chat_is_eager(model)
    except (UserWarning, ValueError) as error:
        start, _, reason = str(error).partition(": ")
        if start not in ("cannot accelerate this model", "generate runs unaccelerated"):
            raise
        return reason
    return None


def assert_calls_are_eager(model: Any) -> None:
    """Calls that ask for log-probabilities, and so get no cache back."""
    for length in (9, 20):
        text = torch.randint(1, 200, (2, length), device=DEVICE)
        text[0, :3] = 0
        ours = generate_with_logits(model, text, max_new_tokens=10, output_logprobs=True)
        theirs = generate_eagerly(model, text, 256, max_new_tokens=10)
        assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))


def invariant_outcome(model_type: str) -> dict[str, Any]:
    prepare()
    text = torch.randint(1, 200, (2, 14), device=DEVICE)
    try:
        model = tiny_model(model_type, DEVICE)
        untouched = copy.deepcopy(model)
        model(text, use_cache=False)
    except Exception as error:
        return {"result": "not built", "reason": type(error).__name__}
    try:
        try:
            accelerate(model, invariant=True)
        except ValueError as error:
            start, _, reason = str(error).partition(": ")
            if start != "the model cannot be invariant":
                raise
            return {"result": "refused", "reason": reason}
        return checked(model, untouched)
    except Exception:
        return {"result": "FAILED", "reason": traceback.format_exc()}


def checked(model: Any, untouched: Any) -> dict[str, Any]:
    warnings.simplefilter("ignore")  # a call that runs through the forward pass has the promise too
    assert_chat_is_invariant(model, token_logprobs)
    untouched.set_attn_implementation("eager")
    models = copy.deepcopy(untouched).float(), untouched, model
    for text in torch.randint(1, 200, (TEXTS, 2, 14), device=DEVICE):
        ratios = error_ratios(*(logits_and_gradients(each, text) for each in models))
        errors = {"logits": round(ratios[0], 2), "gradients": round(ratios[1], 2)}
        if all(ratio <= MOST_ERROR for ratio in ratios):
            break
    else:
        raise AssertionError(f"it is farther from fp32 than the untouched model: {errors}")
    if (run := last_run(model)) and run.tier and run.graphed == (DEVICE == "cuda"):
        return {"result": run.tier, "reason": "", "errors": errors}
    reason = "; ".join(run.eager_ops if run else ()).removeprefix("everything: ")
    return {"result": "no graph", "reason": reason, "errors": errors}


def row_of(name: str) -> dict[str, Any]:
    result, reason = outcome(name)
    return {"model": name, "result": result, "reason": reason, "invariant": invariant_outcome(name)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(causal_models()), help="model types")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    rows: list[dict[str, Any]] = []
    with ProcessPoolExecutor(options.processes, context) as pool:
        for row in pool.map(row_of, options.types):
            rows.append(row)
            for mode, found in (("", row), (", invariant", row["invariant"])):
                reason = "" if found["result"] in ("fused", "own step") else found["reason"]
                print(f"{row['model']}{mode}: {found['result']}", reason, flush=True)
    counts = collections.Counter(row["result"] for row in rows)
    invariant = collections.Counter(row["invariant"]["result"] for row in rows)
    print(dict(counts), "invariant:", dict(invariant))
    if options.output:
        options.output.write_text(json.dumps({**environment(), "rows": rows}, indent=1) + "\n")
    raise SystemExit(counts["FAILED"] + invariant["FAILED"] > 0)


if __name__ == "__main__":
    main()
