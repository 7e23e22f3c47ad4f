"""Train with TRL's stock GRPO on a toy reward, with and without `accelerate`.

It prints the gap between the sampler's and the trainer's log-probabilities, and the first step's KL.
It needs a GPU, and `pip install trl`.
"""

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.models import unwrap_model_for_generation

from bf16_fused_decode import accelerate, last_run

PROMPTS = ["The sea is", "Once upon a time, there was", "My favourite food", "In the morning we"]


def vowels(completions: list[str], **_: Any) -> list[float]:
    """Their share of the characters."""
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in completions]


def make_trainer(model: str, folder: str, **changes: Any) -> GRPOTrainer:
    settings = {"beta": 0.01, "max_completion_length": 32, "per_device_train_batch_size": 16}
    quiet = {"report_to": [], "save_strategy": "no", "logging_steps": 1}
    config = GRPOConfig(folder, **{**settings, **quiet, **changes})
    return GRPOTrainer(model, vowels, config, Dataset.from_dict({"prompt": PROMPTS}))


def logged(trainer: GRPOTrainer, name: str) -> list[float]:
    return [row[name] for row in trainer.state.log_history if name in row]


def largest_gap(trainer: GRPOTrainer) -> float:
    """Between the log-probabilities that tokens were sampled with and those of TRL's loss."""
    given = trainer.processing_class(
        PROMPTS, padding=True, padding_side="left", return_tensors="pt"
    )
    ids, mask = (
        given[name].to(trainer.accelerator.device) for name in ("input_ids", "attention_mask")
    )
    count, accelerated = trainer.max_completion_length, last_run(trainer) is not None
    with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        sampled = model.generate(
            input_ids=ids, attention_mask=mask, do_sample=True, temperature=trainer.temperature,
            min_new_tokens=count, max_new_tokens=count, use_cache=True, return_dict_in_generate=True,
            **{"output_logprobs" if accelerated else "output_logits": True},
        )  # fmt: skip
    if accelerated:
        logprobs = sampled.logprobs
    else:
        scores = (torch.stack(sampled.logits, 1) / trainer.temperature).log_softmax(-1)
        logprobs = scores.gather(2, sampled.sequences[:, -count:, None])[:, :, 0]
    mask = torch.nn.functional.pad(mask, (0, count), value=1)
    score = trainer._get_per_token_logps_and_entropies  # noqa: SLF001
    trained, *_ = score(trainer.model_wrapped, sampled.sequences, mask, count)
    return float((trained.detach() - logprobs).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    options, lines = parser.parse_args(), []
    for label, steps in (("stock TRL", 1), ("invariant", options.steps)):
        with tempfile.TemporaryDirectory() as folder:
            trainer = make_trainer(
                options.model, folder, max_steps=steps, learning_rate=options.learning_rate
            )
            if label == "invariant":
                accelerate(trainer, invariant=True)
            trainer.train()
        gap, kl, rewards = largest_gap(trainer), logged(trainer, "kl")[0], logged(trainer, "reward")
        lines.append(f"{label}: largest gap {gap:.3g}, first step's KL {kl:.3g}")
    print(*lines, f"reward: {rewards[0]:.3f} at first, {rewards[-1]:.3f} at last", sep="\n")


if __name__ == "__main__":
    main()
