"""Train briefly with TRL's GRPO, and print the gap between the sampler's and the trainer's numbers.

It needs a GPU, and `pip install trl`.
"""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from bf16_fused_decode import accelerate, restore

Tensor = torch.Tensor
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The sea is", "Once upon a time, there was", "My favourite food", "In the morning we"]


def log_probabilities(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


class ExactTrainer(GRPOTrainer):
    """TRL multiplies by the last layer's weight in an order of its own. This takes the model's logits."""

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *_: Any,
        **__: Any,
    ) -> tuple[Tensor, Tensor, None]:
        given = {"attention_mask": attention_mask, "logits_to_keep": logits_to_keep + 1}
        logits = model(input_ids=input_ids, **given, use_cache=False).logits[:, :-1]
        entropies = torch.special.entr(
            (logits.detach().float() / self.temperature).softmax(-1)
        ).sum(-1)
        return (
            log_probabilities(logits, input_ids[:, -logits_to_keep:], self.temperature),
            entropies,
            None,
        )

    def largest_gap(self, prompts: list[str]) -> float:
        """Between the log-probabilities that tokens were sampled with and those that they train with."""
        model, count = self.model.eval(), self.args.max_completion_length
        given = self.processing_class(
            prompts, padding=True, padding_side="left", return_tensors="pt"
        )
        ids, mask = (given[name].to(model.device) for name in ("input_ids", "attention_mask"))
        sampled = model.generate(
            ids, attention_mask=mask, do_sample=True, min_new_tokens=count, max_new_tokens=count,
            use_cache=True, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        text, logits = sampled.sequences, torch.stack(sampled.logits, 1)
        mask = torch.nn.functional.pad(mask, (0, count), value=1)
        trained, *_ = self._get_per_token_logps_and_entropies(model.train(), text, mask, count)
        gap = trained.detach() - log_probabilities(logits, text[:, -count:], self.temperature)
        return float(gap.abs().max())


def many_vowels(completions: list[str], **_: Any) -> list[float]:
    return [float(sum(map(text.count, "aeiou"))) for text in completions]


def make_trainer(
    model: Any, tokenizer: Any, folder: str, adapter: Any = None, **changes: Any
) -> ExactTrainer:
    settings = {"max_steps": 10, "num_generations": 4, "max_completion_length": 32, **changes}
    config = GRPOConfig(folder, bf16=True, report_to=[], save_strategy="no", **settings)
    prompts = Dataset.from_dict({"prompt": PROMPTS})
    return ExactTrainer(
        model, many_vowels, config, prompts, processing_class=tokenizer, peft_config=adapter
    )


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16", use_kernels=False).cuda()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        trainer = make_trainer(accelerate(model, invariant=True), tokenizer, folder)
        trainer.train()
    print(f"largest gap with invariant=True: {trainer.largest_gap(PROMPTS):.3g}")
    restore(model)
    print(f"largest gap of the untouched model: {trainer.largest_gap(PROMPTS):.3g}")


if __name__ == "__main__":
    main()
