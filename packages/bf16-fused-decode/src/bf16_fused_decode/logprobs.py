"""`token_logprobs`."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from ._compat.decoders import decoder_path
from ._compat.modules import shallow_copy
from ._compat.sharding import is_sharded
from ._model.training.forwards import is_invariant
from ._ops.gradients import with_gradient_of
from ._ops.logprobs import logprobs_of, plain_entropies, plain_logprobs
from ._runtime.arguments import integer, positive, require_tensor
from ._runtime.integers import ceil_div, power_of_two_below
from ._runtime.wrappers import unwrapped

Tensor = torch.Tensor
LOGITS_AT_ONCE = 1 << 28  # the backward pass takes about 14 bytes for each
_ROWS = 256  # products take multiples of it, since each new size costs a trial of cuBLAS
_PACKABLE = {"input_ids", "attention_mask", "use_cache", "output_router_logits"}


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
    scored = input_ids.new_zeros(rows, columns - 1, dtype=torch.bool)
    scored[:, columns - 1 - last :] = True
    inputs = {**model_inputs, "input_ids": input_ids, "attention_mask": attention_mask}
    return score_tokens(model, scored, temperature, inputs).logprobs[:, columns - 1 - last :]


class Scores(NamedTuple):
    logprobs: Tensor  # [B, T - 1]
    entropies: Tensor | None
    aux_loss: Tensor | None  # of the routers, if their logits are asked for


def score_tokens(
    model: Any, scored: Tensor, temperature: float, inputs: dict[str, Any], entropies: bool = False
) -> Scores:
    """Of the tokens from the second on, where `scored [B, T - 1]` is true. The others get 0."""
    target, tokens, mask = unwrapped(model), inputs["input_ids"], inputs["attention_mask"]
    is_token = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask != 0
    scored = scored & is_token[:, 1:] & is_token[:, :-1]
    tokens, places = tokens[:, 1:][scored], pad(scored, (0, 1))
    if is_invariant(target) and inputs.keys() <= _PACKABLE and not is_token.all():
        inputs, places = {**inputs, **_packed(inputs["input_ids"], is_token)}, places[is_token]
    output, name, decoded = _outputs(
        model, target, **{"use_cache": False, **inputs, "logits_to_keep": 1}
    )
    hidden = decoded.last_hidden_state.flatten(0, 1)[places.flatten().nonzero()[:, 0]]
    count, filler = len(tokens), -len(tokens) % _ROWS if len(tokens) > _ROWS else 0
    hidden, tokens = pad(hidden, (0, 0, 0, filler)), pad(tokens, (0, filler))

    def score(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        logits = _head(target, name, type(decoded), hidden)
        found = logits.new_empty(len(logits), dtype=torch.float32) if entropies else None
        exact = functools.partial(logprobs_of, temperature=temperature, entropies=found)
        plain = functools.partial(plain_logprobs, temperature=temperature)
        logprobs = with_gradient_of(plain, exact, logits, tokens)
        if found is None:
            return (logprobs,)
        plain = functools.partial(plain_entropies, temperature=temperature)
        return logprobs, with_gradient_of(plain, lambda _: found, logits)

    size = max(LOGITS_AT_ONCE // target.config.get_text_config().vocab_size // _ROWS, 1) * _ROWS
    units = _units_of_head(model, target)
    _unshard(units)
    parts = [
        checkpoint(score, *part, use_reentrant=False, preserve_rng_state=False)
        for part in zip(hidden.split(size), tokens.split(size), strict=True)
    ]
    results = [torch.cat(kind)[:count] for kind in zip(*parts, strict=True)]
    for result in results if units else ():
        if result.requires_grad:  # FSDP's own hooks are on the logits, which no loss reads
            result.register_hook(lambda _: _unshard(units))
    for unit in () if results[0].requires_grad else units:
        unit.reshard()
    results = [x.new_zeros(scored.shape).masked_scatter(scored, x) for x in results]
    return Scores(results[0], results[1] if entropies else None, getattr(output, "aux_loss", None))


def _packed(tokens: Tensor, is_token: Tensor) -> dict[str, Tensor]:
    """The texts in one row, which changes no bit of an invariant model's. Few lengths occur."""
    positions = is_token.cumsum(1)[is_token] - 1
    step = max(power_of_two_below(len(positions) or 1) // 16, 1)
    filler = (0, (ceil_div(len(positions), step) or 1) * step - len(positions))
    parts = tokens[is_token], torch.ones_like(positions), positions
    names = "input_ids", "attention_mask", "position_ids"
    return {name: pad(part, filler)[None] for name, part in zip(names, parts, strict=True)}


def _outputs(model: Any, target: Any, **inputs: Any) -> tuple[Any, str, Any]:
    """The model's, and the name and the outputs of the decoder that its head calls.

    The wrappers synchronise gradients, or turn autocast on.
    """
    decoded: list[Any] = []
    with contextlib.ExitStack() as hooks:
        for decoder in decoder_path(target):
            hooks.enter_context(decoder.register_forward_hook(lambda *call: decoded.append(call)))
        output = model(**inputs)
    if not decoded or len({call[0] for call in decoded}) != len(decoded):
        raise ValueError(f"model is a {type(target).__name__}; expected a decoder under a head")
    outermost, _, result = decoded[-1]
    return output, next(name for name, x in target.named_modules() if x is outermost), result


def _units_of_head(model: Any, target: Any) -> list[Any]:
    """FSDP's, that may hold its weights."""
    head = target.get_output_embeddings()
    return [unit for unit in filter(is_sharded, model.modules()) if head in unit.modules()]


def _unshard(units: list[Any]) -> None:
    for unit in units:
        unit.unshard()


class _Decoded(torch.nn.Module):
    def __init__(self, output: Any) -> None:
        super().__init__()
        self._output = output

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._output


def _head(model: Any, decoder: str, output_type: type, hidden: Tensor) -> Tensor:
    """All that the model does after its decoder, such as scaling or capping the logits."""
    head = owner = shallow_copy(model)
    *owners, last = decoder.split(".")
    for name in owners:
        setattr(owner, name, owner := shallow_copy(getattr(owner, name)))
    setattr(owner, last, _Decoded(output_type(last_hidden_state=hidden[None])))
    for name, child in head.named_children():
        if is_sharded(child):  # whose hooks expect one call in a pass
            vars(head)[name] = child.forward
    keywords = {"output_router_logits": False} if hasattr(model, "router_aux_loss_coef") else {}
    tokens = hidden.new_zeros(1, len(hidden), dtype=torch.long)  # some heads ask how many there are
    return type(model).forward(head, input_ids=tokens, return_dict=True, **keywords).logits[0]
