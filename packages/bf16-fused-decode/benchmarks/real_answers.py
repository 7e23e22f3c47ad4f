"""SmolLM2's answers with its real weights, and where a smaller SmolLM2 would have agreed.

A few minutes on a CPU. Which drafts are right follows from these tokens alone, so `bench_drafts.py`
can replay them on any model's shape.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

AUTHOR, ASSISTANT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
RECORDED = Path(__file__).parent / "results/answers.json"
# From this package's manual and source.
PROSE = (
    "In reinforcement learning, the sampler and the trainer usually get different log-probabilities from "
    "the same weights. Each call makes its copy anew and then frees it, unless it is under an eighth of "
    "the model, as adapters are. So the card needs room for all the weights in bf16 beside the shards, or "
    "for the experts twice. If a copy comes to lie elsewhere, the graphs are captured again. A sampled call "
    "takes one seed from PyTorch's generator. A token's noise follows from that seed, its row's index and "
    "how many tokens the row has generated, so the other rows and the schedule change no sample."
)
CODE = """class PagePool:
    def hold(self, block):
        self._holders[block] += 1

    def page_of(self, block):
        if block not in self._pages:
            if not self._free:
                self._free.append(self.size)
                self.size += 1
            self._pages[block] = self._free.pop()
        return self._pages[block]

    def release(self, block):
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            if block in self._pages:
                self._free.append(self._pages.pop(block))
"""
MISSPELT = (
    PROSE.replace("the weights", "teh wieghts")
    .replace("follows", "folows")
    .replace("captured", "capturd")
)


class Task(NamedTuple):
    prompts: list[str]
    samples: int = 0  # of each prompt, at temperature 1; else it is answered greedily


TASKS = {
    "editing": Task(
        [
            f"Correct the spelling in this text, and give the whole text.\n\n{MISSPELT}",
            f"Add a one-line docstring to each method of this code.\n\n```python\n{CODE}```",
        ]
    ),
    "quoting": Task(
        [
            f"{PROSE}\n\nQuote the text above word for word.",
            f"```python\n{CODE}```\n\nQuote the method `release` from the code above.",
        ]
    ),
    "chat": Task(
        [
            "What should I think about before I adopt a dog?",
            "Tell me a short story about a lighthouse keeper.",
        ]
    ),
    "rollout": Task(
        [
            "A train covers 120 km in 2 hours and then 90 km in 3 hours. What is its average speed? "
            "Think step by step.",
        ],
        samples=8,
    ),
}
MOST_NEW = 200


@torch.no_grad()
def answers(author: Any, assistant: Any, tokenizer: Any, task: Task) -> list[dict[str, str]]:
    """A sample is a race with Gumbel noise, as in the engine, where the assistant has the same."""
    chats = [
        [{"role": "user", "content": x}] for x in task.prompts for _ in range(task.samples or 1)
    ]
    given = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    width, noises = given.input_ids.shape[1], []

    def race(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        noises.append(-torch.empty_like(scores).exponential_().log() * bool(task.samples))
        return scores + noises[-1]

    texts = author.generate(
        **given, do_sample=False, max_new_tokens=MOST_NEW, logits_processor=[race]
    )
    rows = []
    for row, (text, mask) in enumerate(zip(texts, given.attention_mask, strict=True)):
        prompt, answer = text[:width][mask != 0].tolist(), text[width:].tolist()
        answer = answer[: [*answer, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1]
        logits = assistant(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[
            0
        ]
        drafts = (logits + torch.stack([x[row] for x in noises[: len(answer)]])).argmax(-1).tolist()
        parts = {"prompt": prompt, "answer": answer, "assistant": drafts}
        rows.append({name: " ".join(map(str, tokens)) for name, tokens in parts.items()})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RECORDED)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(AUTHOR, padding_side="left")
    author, assistant = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (AUTHOR, ASSISTANT)
    )
    torch.manual_seed(0)
    tasks = {label: answers(author, assistant, tokenizer, task) for label, task in TASKS.items()}
    results = {"author": AUTHOR, "assistant": ASSISTANT, "tasks": tasks}
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
