"""The user's model itself, for the rest of a call that our steps cannot finish."""

from typing import Any

import torch

from .._compat import compat
from .._compat.request import Request

Tensor = torch.Tensor


class UntouchedRunner:
    """It steps on the request's own cache."""

    name = length = None
    graphed = False

    def __init__(self, model: Any, request: Request, cause: str) -> None:
        self._model, self.eager_ops = model, [f"everything: {cause}"]
        self._inputs = {**request.inputs, request.cache_name: request.cache}

    def prefill(self, request: Request) -> Tensor:
        inputs = self._inputs
        return self._after(compat.prefill(self._model, request.input_ids, request.settings, inputs))

    def skip(self, passes: int) -> None:
        """So many have filled the cache already."""
        from transformers.modeling_outputs import CausalLMOutput

        for _ in range(passes):
            self._after(CausalLMOutput())

    def step(self, text: Tensor) -> Tensor:
        model = self._model
        with compat.decoding(model):
            given = model.prepare_inputs_for_generation(
                text, next_sequence_length=1, **self._inputs
            )
            return self._after(model(**given, return_dict=True))

    def _after(self, outputs: Any) -> Tensor:
        self._inputs = compat.next_inputs(self._model, outputs, self._inputs)
        return outputs.logits

    def can_launch_ahead(self, for_good: bool) -> bool:
        return False

    def launch_ahead(self, text: Tensor) -> None:
        """It is never asked to."""

    def finish(self, cache: Any | None) -> None:
        """The cache is always up to date."""
