"""Puts a `Decoder` into transformers' decoding loop for the length of one call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._step.decoder import Decoder

Tensor = torch.Tensor


@contextlib.contextmanager
def stepping_with(model: Any, decoder: Decoder, cache: Any, *, look_ahead: bool) -> Iterator[None]:
    """The loop takes our step as the model's compiled forward.

    With `look_ahead`, each step starts before the loop has synced to learn whether it is needed.
    """
    from transformers import StoppingCriteriaList
    from transformers.modeling_outputs import CausalLMOutputWithPast

    usual_inputs, usual_criteria = model.prepare_inputs_for_generation, model._get_stopping_criteria
    started = False

    def prepare_inputs(input_ids: Tensor, **inputs: Any) -> dict[str, Any]:
        nonlocal started
        if not started:
            # Only the loop asks for the next token alone without saying that it is the prefill.
            if inputs.get("next_sequence_length") != 1 or "is_first_iteration" in inputs:
                return dict(usual_inputs(input_ids, **inputs))
            decoder.start(cache, inputs.get("attention_mask"), inputs["position_ids"][:, -1:])
            started = True
        return {"fused_tokens": input_ids[:, -1:]}

    def forward(fused_tokens: Tensor | None = None, **inputs: Any) -> Any:
        if fused_tokens is None:
            return model(**inputs)
        return CausalLMOutputWithPast(logits=decoder.step(fused_tokens), past_key_values=cache)

    class LookingAhead(StoppingCriteriaList):
        """The loop calls its criteria as soon as it has the next token."""

        def __call__(self, input_ids: Tensor, *rest: Any, **keywords: Any) -> Any:
            if started and input_ids.shape[1] < (self.max_length or torch.inf):
                decoder.launch_ahead(input_ids[:, -1:])
            return super().__call__(input_ids, *rest, **keywords)

    overrides: dict[str, Any] = {
        "prepare_inputs_for_generation": prepare_inputs,
        "_valid_auto_compile_criteria": lambda *_: True,
        "get_compiled_call": lambda *_: forward,
    }
    if look_ahead:
        overrides["_get_stopping_criteria"] = lambda **given: LookingAhead(usual_criteria(**given))
    vars(model).update(overrides)
    try:
        yield
    finally:
        decoder.join()
        for name in overrides:
            del vars(model)[name]
