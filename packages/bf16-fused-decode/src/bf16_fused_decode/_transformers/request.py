"""One call of `generate`, as a tier needs it, and what a tier offers the loop."""

from typing import Any, NamedTuple, Protocol

import torch

Tensor = torch.Tensor
NOT_FINITE = "logits are not finite, as when eager attention overflows fp16"


class Unserved(Exception):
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

    @property
    def steps(self) -> int:
        """The most that may follow the prefill."""
        return self.settings.max_length - self.input_ids.shape[1] - 1


class Tier(Protocol):
    """Serves one batch size and cache length, for one call at a time."""

    @property
    def name(self) -> str | None: ...

    @property
    def length(self) -> int | None:
        """Of the static cache whose bits it gives."""

    @property
    def graphed(self) -> bool: ...

    @property
    def eager_ops(self) -> list[str]: ...

    def prefill(self, request: Request) -> Tensor:
        """The prompt's logits. It leaves the request's cache as it is, and may raise `Unserved`."""

    def step(self, text: Tensor) -> Tensor:
        """The logits after the text's last token. The next step overwrites them."""

    def can_launch_ahead(self, keeps_cache: bool) -> bool: ...

    def launch_ahead(self, text: Tensor) -> None:
        """Begin that step, which may never be asked for."""

    def finish(self, cache: Any | None) -> None:
        """End the call, and bring `cache` up to date."""


def require_room(tokens: int, room: float) -> None:
    if tokens > room:
        raise ValueError(f"the static cache is full at {room} tokens; expected a longer one")
