"""One call of `generate`, as a runner needs it."""

from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor
NOT_FINITE = "logits are not finite, as when eager attention overflows fp16"


class Unsupported(Exception):
    """The call must run as the untouched model's, for the reason given."""


class Request(NamedTuple):
    input_ids: Tensor
    settings: Any  # the generation config
    inputs: dict[str, Any]  # the model's other inputs, without the cache
    cache_name: str
    cache: Any  # the caller's, or the one that transformers made for the call
    past: int  # tokens in that cache
    fed: int  # tokens of the prefill
    may_change_model: bool  # between steps, as the caller's own code runs there
    keeps_cache: bool = False  # the caller gave it, or gets it back

    @property
    def steps(self) -> int:
        """The most that may follow the prefill."""
        return self.settings.max_length - self.input_ids.shape[1] - 1


def require_room(tokens: int, room: float) -> None:
    if tokens > room:
        raise ValueError(f"the static cache is full at {room} tokens; expected a longer one")
