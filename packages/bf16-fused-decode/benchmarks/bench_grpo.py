"""A whole step of TRL's GRPO with its defaults, on the rollout job: stock, and in the invariant mode."""

import argparse
import functools
import gc
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from bf16_fused_decode import accelerate, last_run
from jobs import JOBS, timed_calls, warm_up_calls
from kernel_testing.bench import report
from kernel_testing.inputs.models import REAL_SHAPES, random_model, word_tokenizer

JOB, SAMPLES, MICRO_BATCH = JOBS["rollout"], 8, 8
(WARM_UP,), ((TIMED,),) = warm_up_calls(JOB), timed_calls(JOB)


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    """It keeps the latest step's figures."""

    def __init__(self, model: Any) -> None:
        self.row: dict[str, float] = {}
        self._calls = iter([WARM_UP, TIMED])
        model.generate = functools.partial(self._generate, model.generate)

    def _generate(self, generate: Any, input_ids: torch.Tensor, **keywords: Any) -> Any:
        """A stopping criterion stands in for each row's end token."""
        ends, start = input_ids.new_tensor(next(self._calls).answers) + input_ids.shape[1], now()
        criteria = [lambda text, _: text.shape[1] >= ends]
        result = generate(input_ids=input_ids, stopping_criteria=criteria, **keywords)
        self.row["rollout"] = now() - start
        return result

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        torch.cuda.reset_peak_memory_stats()
        self._start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.row.update(seconds=now() - self._start, gb=torch.cuda.max_memory_allocated() / 1e9)


def length_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(len(tokens)) for tokens in completion_ids]


def measure(label: str, folder: str) -> dict[str, Any]:
    kind, sizes = REAL_SHAPES[JOB.shape]
    tokenizer = word_tokenizer(list(map(str, range(2, sizes["vocab_size"]))))
    tokenizer.pad_token = tokenizer.eos_token  # so that TRL sees where the criterion ends a row
    prompts = [" ".join(map(str, x)) for call in (WARM_UP, TIMED) for x in call.prompts[::SAMPLES]]
    config = trl.GRPOConfig(
        folder, max_steps=2, num_generations=SAMPLES, max_completion_length=TIMED.max_new_tokens,
        per_device_train_batch_size=MICRO_BATCH, shuffle_dataset=False, report_to=[],
        gradient_accumulation_steps=len(TIMED.prompts) // MICRO_BATCH, save_strategy="no",
        logging_steps=1, disable_tqdm=True,
    )  # fmt: skip
    model, data = random_model(kind, "cuda", torch.float32, **sizes), {"prompt": prompts}
    trainer = trl.GRPOTrainer(
        model, length_reward, config, Dataset.from_dict(data), processing_class=tokenizer
    )
    if label == "invariant":
        accelerate(trainer, invariant=True)
    trainer.add_callback(clock := Clock(model))
    trainer.train()
    if label == "invariant" and not ((run := last_run(model)) and run.graphed):
        raise AssertionError(f"generate was not accelerated: {last_run(model)}")
    return {"label": label, **clock.row, "length": trainer.state.log_history[1]["reward"]}


def rows(labels: list[str]) -> Iterator[dict[str, Any]]:
    for label in labels:
        gc.collect()
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            yield measure(label, folder)


def main() -> None:
    labels = ["invariant", "stock"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=labels, default=labels)
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    report(rows(options.trainers), options.output, trl=trl.__version__)


if __name__ == "__main__":
    main()
