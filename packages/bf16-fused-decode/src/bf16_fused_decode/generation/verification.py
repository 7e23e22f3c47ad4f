"""`verify`: run both paths side by side and name the first place where they part."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._runtime.arguments import integer
from .._runtime.hardware import hardware_for
from .._step.families import family_of
from .._transformers import caches, compat
from .._transformers.graphs import on_card, set_up
from .._transformers.loop import rounded_length
from .._transformers.support import model_obstacle, unwrapped
from .._transformers.twin import eager_twin

Tensor = torch.Tensor
Trace = dict[tuple[Any, str], Tensor]
# What lies between the last module that agreed and these modules' inputs.
_FEEDERS = {"o_proj": "rotary and attention", "down_proj": "gate, up and activation"}


class Verdict(NamedTuple):
    steps: int  # how many were compared
    first_difference: str | None
    eager_ops: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.first_difference is None and self.steps > 0

    def __str__(self) -> str:
        if self.steps == 0:
            return "nothing was checked: the model is on the CPU; on a GPU it would be served"
        lines = [self.first_difference or f"no layer or op differs in {self.steps} steps"]
        return "\n".join(lines + [f"runs eagerly: {op}" for op in self.eager_ops])


@torch.no_grad()
def verify(model: Any, input_ids: Tensor | None = None, *, steps: int = 8) -> Verdict:
    """Compare `steps` greedy steps after `input_ids [B, T]`, by default 16 random tokens.

    The verdict is true if every module's result, and the graph's logits, equal the eager model's. A
    CPU model gives a false one of 0 steps. A model that could not be served raises.
    """
    model = unwrapped(model)
    family_of(model)
    steps = integer("steps", steps, 1)
    if obstacle := model_obstacle(model):
        raise ValueError(f"cannot verify this model: {obstacle}")
    if hardware_for(model.device) is None:
        return Verdict(0, None, ("everything: the model is on the CPU",))
    if input_ids is None:
        seeded = torch.Generator().manual_seed(0)
        input_ids = torch.randint(model.config.vocab_size, (1, 16), generator=seeded, device="cpu")
    rows, length = input_ids.shape
    model = eager_twin(model)
    with on_card(model.device), contextlib.ExitStack() as after_prefill:
        decoder, ours, _ = set_up(model, rows, rounded_length(length + steps))
        cache = caches.make_static(model, rows, rounded_length(length + steps))
        theirs = {compat.cache_keyword(): cache}
        logits = model(input_ids.to(model.device), logits_to_keep=1, **theirs).logits
        after_prefill.enter_context(compat.decoding(model))
        caches.load(ours, cache, length)
        decoder.start(length, None, torch.full((rows, 1), length, device=model.device))
        for step in range(steps):
            tokens, fused = logits.argmax(-1), Trace()
            positions = torch.full_like(tokens, length + step)
            with _tracing(model) as eager:
                logits = model(tokens, position_ids=positions, **theirs).logits

            def observe(module: Any, side: str, value: Tensor, trace: Trace = fused) -> None:
                trace[module, side] = value

            # The last step replays the graph, which cannot be observed.
            fused_logits = decoder.step(tokens, observe if step < max(steps - 1, 1) else None)
            fused[model, "output"], eager[model, "output"] = fused_logits, logits
            if difference := _first_difference(model, fused, eager):
                return Verdict(step + 1, f"step {step}, {difference}", tuple(decoder.ops.eager_ops))
    return Verdict(steps, None, tuple(decoder.ops.eager_ops))


@contextlib.contextmanager
def _tracing(model: Any) -> Iterator[Trace]:
    trace = Trace()

    def record(module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        trace[module, "input"], trace[module, "output"] = inputs[0], output

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) or type(module).__name__.endswith("RMSNorm"):
                hooks.enter_context(module.register_forward_hook(record))
        yield trace


def _first_difference(model: Any, fused: Trace, eager: Trace) -> str | None:
    names = {module: name or "logits" for name, module in model.named_modules()}
    for (module, side), ours in fused.items():
        differing = ours.flatten() != eager[module, side].flatten()
        if differing.any():
            owner, _, leaf = names[module].rpartition(".")
            fed = (
                f"{owner} ({_FEEDERS[leaf]})"
                if leaf in _FEEDERS
                else f"the input of {names[module]}"
            )
            place = names[module] if side == "output" else fed
            return f"{place}: {int(differing.sum())} of {len(differing)} values differ"
    return None
