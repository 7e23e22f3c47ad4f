"""Jobs as users bring them: each is some calls, with a prompt and an answer's length for each row."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple


class Call(NamedTuple):
    prompts: list[list[int]]
    answers: list[int]
    max_new_tokens: int

    @property
    def ends_early(self) -> bool:
        return set(self.answers) != {self.max_new_tokens}


class Job(NamedTuple):
    shape: str
    draw: Callable[["Draw"], list[Call]]
    samples: bool = False
    repeats: int = 1


class Draw(random.Random):
    def words(self, count: int) -> list[int]:
        return self.choices(range(2, 100_000), k=count)

    def length(self, median: int, sigma: float, top: int) -> int:
        return max(min(round(self.lognormvariate(math.log(median), sigma)), top), 1)


def even(rows: int, prompt: int, answer: int) -> Callable[[Draw], list[Call]]:
    return lambda draw: [Call([draw.words(prompt) for _ in range(rows)], [answer] * rows, answer)]


def uneven(
    draw: Draw,
    rows: int,
    prompt: tuple[int, float, int],
    answer: tuple[int, float, int],
    copies: int = 1,
) -> Call:
    prompts = [draw.words(draw.length(*prompt)) for _ in range(rows)]
    prompts = [words for words in prompts for _ in range(copies)]
    return Call(prompts, [draw.length(*answer) for _ in prompts], answer[2])


def rollout(draw: Draw) -> list[Call]:
    return [uneven(draw, 16, (250, 0.6, 700), (400, 0.8, 2048), copies=8)]


def script(draw: Draw) -> list[Call]:
    return [uneven(draw, draw.randint(1, 16), (300, 0.9, 3000), (60, 0.5, 200)) for _ in range(10)]


def evaluation(draw: Draw) -> list[Call]:
    return [uneven(draw, 32, (900, 0.8, 4000), (120, 0.8, 512))]


def chat(draw: Draw) -> list[Call]:
    """Random words stand in for the earlier answers too."""
    text = draw.words(6 * 828)
    return [Call([text[: 828 * turn + 700]], [128], 128) for turn in range(6)]


def data_set(draw: Draw) -> list[Call]:
    return [uneven(draw, 2000, (250, 0.8, 2000), (100, 0.8, 1024))]


DATA_SET = Job("Qwen3-1.7B", data_set, samples=True)
JOBS = {
    "short, 1B": Job("Llama 1B", even(1, 128, 128), repeats=5),
    "document, 1B": Job("Llama 1B", even(1, 8192, 32), repeats=5),
    "even": Job("Qwen3-1.7B", even(128, 256, 512), samples=True),
    "rollout": Job("Qwen3-1.7B", rollout, samples=True),
    "script": Job("Qwen3-1.7B", script),
    "short, 8B": Job("Llama 8B", even(1, 128, 128), repeats=3),
    "document, 8B": Job("Llama 8B", even(1, 16384, 128)),
    "evaluation": Job("Llama 8B", evaluation),
    "chat": Job("Llama 8B", chat),
}


def timed_calls(job: Job) -> list[list[Call]]:
    """For each repeat."""
    return [job.draw(Draw(seed)) for seed in range(job.repeats)]


def warm_up_calls(job: Job) -> list[Call]:
    """Another draw, so that what only the timed sizes need is built in their time."""
    return [
        call._replace(answers=[n // 8 + 3 for n in call.answers]) if call.ends_early else call
        for call in job.draw(Draw(1000))
    ]
