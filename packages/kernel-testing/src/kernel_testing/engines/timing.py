"""Time the real vLLM on a model's shape, with its dummy weights."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .jobs import Engine, Job


class Load(NamedTuple):
    """Requests that arrive together."""

    prompts: Sequence[Sequence[int]]
    new_tokens: Sequence[int]
    temperature: float = 0
    cached: bool = False  # else the prefix cache is emptied first


class Timing(NamedTuple):
    seconds: float
    first_token_seconds: float | None  # a request's mean, with `disable_log_stats=False`


class Trial(NamedTuple):
    """An engine, and the loads that it serves in turn."""

    config: Any
    loads: Sequence[Load]
    options: dict[str, Any]  # vLLM's, whose own back end is the default
    warm_up: Sequence[Load] = ()
    own_process: bool = False  # for its scheduler and model, as vLLM has by default


def time_vllm(
    config: Any, loads: Sequence[Load], device: str = "cuda", **options: Any
) -> list[Timing]:
    (timings,) = time_vllms([Trial(config, loads, options)], device)
    return timings


def time_vllms(trials: Sequence[Trial], device: str = "cuda") -> Iterator[list[Timing]]:
    """The engines start and warm up side by side, so all must fit the card. Then they take turns."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    with contextlib.ExitStack() as stack:
        started = []
        for config, loads, options, warm_up, own_process in trials:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            usual = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
            config.architectures = config.architectures or [usual]
            config.save_pretrained(folder / "model")
            (folder / "loads.json").write_text(json.dumps([warm_up, loads]))
            options = {"load_format": "dummy", "attention_backend": None, **options}
            job = Job(str(folder / "model"), [], 0, device, options, own_process=own_process)
            started.append(stack.enter_context(Engine("vllm_timing", job, folder)))
        for engine in started:
            engine.wait_until_ready()
        for engine in started:
            report = engine.report()
            if report["compiled"]:
                raise AssertionError(f"{report['compiled']} compiled while vLLM was serving")
            yield [Timing(*fields) for fields in report["timings"]]
