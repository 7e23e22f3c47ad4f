"""`token_logprobs`."""

import functools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ._compat.modules import shallow_copy
from ._ops.gradients import with_gradient_of
from ._ops.logprobs import logprobs_of, plain_logprobs
from ._runtime.arguments import integer, positive, require_tensor
from ._runtime.wrappers import unwrapped

Tensor = torch.Tensor
LOGITS_AT_ONCE = 1 << 28  # the backward pass takes about 14 bytes for each


def token_logprobs(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    last: int | None = None,
    **model_inputs: Any,
) -> Tensor:
    """fp32 `[B, last]`, with gradients: the log-softmax of logits / temperature at each token.

    It covers the `last` tokens of each row, by default all but the first. Padding gets 0, and so does
    a token that follows padding. It never holds all the logits. For an invariant model, its bits are
    those of `generate`'s `logprobs`.
    """
    require_tensor("input_ids", input_ids, 2)
    rows, columns = input_ids.shape
    temperature, last = positive("temperature", temperature), columns - 1 if last is None else last
    if integer("last", last, 0) >= columns:
        raise ValueError(f"last is {last}; expected less than input_ids' {columns} tokens")
    if attention_mask is not None and attention_mask.shape != input_ids.shape:
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}; expected {[rows, columns]}"
        )
    if "labels" in model_inputs:
        raise ValueError("got labels; expected none, as no loss is computed")
    target, first = unwrapped(model), columns - last
    inputs = {"use_cache": False, **model_inputs, "logits_to_keep": 1}
    decoded = _decoder_output(
        model, target, input_ids=input_ids, attention_mask=attention_mask, **inputs
    )
    is_token = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    scored = (is_token[:, first:] != 0) & (is_token[:, first - 1 : -1] != 0)
    hidden, tokens = (
        decoded.last_hidden_state[:, first - 1 : -1][scored],
        input_ids[:, first:][scored],
    )

    def score(hidden: Tensor, tokens: Tensor) -> Tensor:
        logits = _head(target, type(decoded), hidden)
        plain, exact = (
            functools.partial(function, temperature=temperature)
            for function in (plain_logprobs, logprobs_of)
        )
        return with_gradient_of(plain, exact, logits, tokens)

    size = max(LOGITS_AT_ONCE // target.config.get_text_config().vocab_size // 256, 1) * 256
    parts = [
        checkpoint(score, *part, use_reentrant=False, preserve_rng_state=False)
        for part in zip(hidden.split(size), tokens.split(size), strict=True)
    ]
    return hidden.new_zeros(scored.shape, dtype=torch.float32).masked_scatter(
        scored, torch.cat(parts)
    )


def _decoder_output(model: Any, target: Any, **inputs: Any) -> Any:
    """The call goes through the wrappers, which synchronise gradients or turn autocast on."""
    outputs: list[Any] = []
    with target.base_model.register_forward_hook(lambda *call: outputs.append(call[2])):
        model(**inputs)
    if len(outputs) != 1 or target.base_model is target:
        raise ValueError(f"model is a {type(target).__name__}; expected a decoder under a head")
    return outputs[0]


class _Decoded(torch.nn.Module):
    def __init__(self, output: Any) -> None:
        super().__init__()
        self._output = output

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._output


def _head(model: Any, output_type: type, hidden: Tensor) -> Tensor:
    """All that the model does after its decoder, such as scaling or capping the logits."""
    head = shallow_copy(model)
    setattr(head, model.base_model_prefix, _Decoded(output_type(last_hidden_state=hidden[None])))
    return type(model).forward(head, return_dict=True).logits[0]
