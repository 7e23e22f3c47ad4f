"""What `generate` returns, with the chosen tokens' log-probabilities if they are asked for."""

import dataclasses
import functools
from typing import Any

import torch

Tensor = torch.Tensor


def temperature_of(settings: Any) -> float:
    return float(settings.temperature or 1) if settings.do_sample else 1.0


def output_of(logprobs: Tensor | None, **fields: Any) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput

    if logprobs is None:
        return GenerateDecoderOnlyOutput(**fields)
    return _output_type()(**fields, logprobs=logprobs)


@functools.cache
def _output_type() -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput

    @dataclasses.dataclass
    class GenerateOutput(GenerateDecoderOnlyOutput):
        logprobs: Tensor | None = None

        def __reduce__(self) -> tuple[Any, ...]:
            return functools.partial(output_of, **self), ()

    return GenerateOutput
