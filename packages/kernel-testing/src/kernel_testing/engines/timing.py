"""Time the real vLLM on a model's shape, with its dummy weights."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .jobs import Job, run_engine


class Load(NamedTuple):
    """Requests that arrive together."""

    prompts: Sequence[Sequence[int]]
    new_tokens: Sequence[int]
    temperature: float = 0
    cached: bool = False  # else the prefix cache is emptied first


class Timing(NamedTuple):
    seconds: float
    first_token_seconds: float | None  # a request's mean, with `disable_log_stats=False`


def time_vllm(
    config: Any, loads: Sequence[Load], device: str = "cuda", **options: Any
) -> list[Timing]:
    """The loads run in turn in one engine. `options` are vLLM's, and its own back end is the default."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        config.save_pretrained(folder / "model")
        (folder / "loads.json").write_text(json.dumps(loads))
        options = {"load_format": "dummy", "attention_backend": None, **options}
        job = Job(str(folder / "model"), [], 0, device, options)
        report = run_engine("vllm_timing", job, folder)
    if report["compiled"]:
        raise AssertionError(f"{report['compiled']} compiled while vLLM was serving")
    return [Timing(*fields) for fields in report["timings"]]
