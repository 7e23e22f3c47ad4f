"""`verify`: run both paths side by side and name the first place where they part."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ._runtime.arguments import integer
from ._runtime.hardware import hardware_for
from ._runtime.wrappers import unwrapped
from ._step.families import Family, family_of
from ._transformers import caches, compat
from ._transformers.fused_tier import FusedTier
from ._transformers.graphs import Graphs, on_card, require_finite_weights
from ._transformers.loop import generate_with, read_request
from ._transformers.probation import version_obstacle
from ._transformers.request import NOT_FINITE, Unserved
from ._transformers.support import (
    fused_obstacle,
    keywords_obstacle,
    model_obstacle,
    require_generative,
)
from ._transformers.toolchain import needing_triton
from ._transformers.trial_call import trial_settings

Tensor = torch.Tensor
Trace = dict[tuple[Any, str], Tensor]
_EVERYTHING = "everything: "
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
            return f"nothing was checked: {self.eager_ops[0].removeprefix(_EVERYTHING)}"
        lines = [self.first_difference or f"no layer or op differs in {self.steps} steps"]
        return "\n".join(lines + [f"runs eagerly: {op}" for op in self.eager_ops])


@torch.no_grad()
def verify(model: Any, input_ids: Tensor | None = None, *, steps: int = 8) -> Verdict:
    """Compare `steps` greedy steps after `input_ids [B, T]`, by default 16 random tokens.

    The verdict is true if every module's result, and the graph's logits, equal the eager model's. An
    invariant model's logits are compared with its forward pass's. A model that is on the CPU, or
    is not served with its own generation config, gives a false verdict of 0 steps.
    """
    model = unwrapped(model)
    require_generative(model)
    steps = integer("steps", steps, 1)
    try:
        with needing_triton():
            return _verify(model, input_ids, steps)
    except Unserved as obstacle:
        return Verdict(0, None, (f"{_EVERYTHING}{obstacle}",))


def _verify(model: Any, input_ids: Tensor | None, steps: int) -> Verdict:
    if obstacle := model_obstacle(model) or keywords_obstacle(model, {}):
        raise Unserved(obstacle)
    if hardware_for(model.device) is None:
        raise Unserved("the model is on the CPU")
    if input_ids is None:
        seeded, vocabulary = (
            torch.Generator().manual_seed(0),
            model.config.get_text_config().vocab_size,
        )
        input_ids = torch.randint(vocabulary, (1, 16), generator=seeded, device="cpu")
    graphs, family, input_ids = Graphs(model), family_of(model), input_ids.to(model.device)
    require_finite_weights(model)
    with graphs.twin.standing_in(model):
        if obstacle := version_obstacle(model, graphs):
            raise Unserved(obstacle)
        _require_served_settings(graphs.twin.model, input_ids, steps)
        if graphs.invariant:
            return _verify_invariant(model, graphs, input_ids, steps)
        if family and not fused_obstacle(model):
            return _verify_fused(graphs.twin.model, family, input_ids, steps)
        return _verify_own_step(model, graphs, input_ids, steps)


def _require_served_settings(twin: Any, input_ids: Tensor, steps: int) -> None:
    """Let transformers settle the model's generation config, as for any call, and go no further."""

    def loop(model: Any, input_ids: Tensor, generation_config: Any, **inputs: Any) -> None:
        del inputs["logits_processor"], inputs["stopping_criteria"]
        read_request(model, input_ids, generation_config, inputs, False)

    given = {"attention_mask": torch.ones_like(input_ids), "max_new_tokens": steps + 1}
    twin.generate(input_ids, **given, stop_strings=None, custom_generate=loop)


def _verify_invariant(model: Any, graphs: Graphs, input_ids: Tensor, steps: int) -> Verdict:
    """The rows are generated together and padded; each then passes alone and whole."""
    padded = [torch.nn.functional.pad(x, (3, 0)) for x in (input_ids, torch.ones_like(input_ids))]
    with trial_settings(graphs.twin.model, steps + 1):
        result, _ = generate_with(model, graphs, {"inputs": padded[0], "attention_mask": padded[1]})
    texts = result.sequences[:, None, 3:-1]
    passes = torch.cat([model(text, logits_to_keep=steps + 1).logits for text in texts])
    return _compared(result.logits, passes.unbind(1), ())


def _compared(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], eager_ops: Sequence[str]
) -> Verdict:
    """The logits of a prefill and of each step."""
    for step, (left, right) in enumerate(zip(ours, theirs, strict=True), -1):
        if differing := int((left != right).sum()):
            place = "the prefill" if step < 0 else f"step {step}"
            difference = f"{place}, logits: {differing} of {left.numel()} values differ"
            return Verdict(max(step, 0) + 1, difference, tuple(eager_ops))
    return Verdict(len(ours) - 1, None, tuple(eager_ops))


def _verify_own_step(model: Any, graphs: Graphs, input_ids: Tensor, steps: int) -> Verdict:
    twin, given = (
        graphs.twin.model,
        {"inputs": input_ids, "attention_mask": torch.ones_like(input_ids)},
    )
    with trial_settings(twin, steps + 1):
        ours, tier = generate_with(model, graphs, given)
        if tier.length is None:
            raise Unserved(NOT_FINITE)
        theirs = twin.generate(
            **given, **{compat.cache_name(twin): caches.empty_static(twin, tier.length)}
        )
    return _compared(ours.logits, theirs.logits, tier.eager_ops)


def _verify_fused(model: Any, family: Family, input_ids: Tensor, steps: int) -> Verdict:
    rows, length = input_ids.shape
    with on_card(model.device), contextlib.ExitStack() as after_prefill:
        tier = FusedTier(model, family, rows, caches.rounded_length(length + steps), length + steps)
        decoder, ours, cache = tier.decoder, tier.cache, caches.empty_static(model, tier.length)
        theirs = {compat.cache_keyword(): cache}
        logits = model(input_ids, logits_to_keep=1, **theirs).logits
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
                return Verdict(step + 1, f"step {step}, {difference}", tuple(tier.eager_ops))
    return Verdict(steps, None, tuple(tier.eager_ops))


@contextlib.contextmanager
def _tracing(model: Any) -> Iterator[Trace]:
    trace = Trace()

    def record(module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        trace[module, "input"], trace[module, "output"] = inputs[0], output

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith(("RMSNorm", "Linear")):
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
