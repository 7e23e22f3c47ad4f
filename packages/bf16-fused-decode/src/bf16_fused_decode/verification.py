"""`verify`: run both paths side by side and name the first place where they part."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ._compat.request import Unsupported
from ._compat.sharding import reshard
from ._hf.request import read_request
from ._hf.runners import Runners, require_finite_weights
from ._hf.self_check import Turn, require_self_check, turns
from ._hf.speculation import take_wanted
from ._hf.support import require_generative, why_keywords_unsupported, why_model_unsupported
from ._hf.toolchain import needing_triton
from ._runtime.arguments import integer
from ._runtime.hardware import hardware_for
from .acceleration import model_in

Tensor = torch.Tensor
Trace = dict[tuple[Any, str], list[Tensor]]  # a module's input or output at each pass's last token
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

    The verdict is true if all logits equal the eager model's, and else names the first op that differs. An
    invariant model's logits are compared with its forward pass's. A model that is on the CPU, or
    is not served with its own generation config, gives a false verdict of 0 steps.
    """
    model = model_in(model)
    require_generative(model)
    steps = integer("steps", steps, 1)
    try:
        with needing_triton():
            return _verify(model, input_ids, steps)
    except Unsupported as cause:
        return Verdict(0, None, (f"{_EVERYTHING}{cause}",))


def _verify(model: Any, input_ids: Tensor | None, steps: int) -> Verdict:
    if cause := why_model_unsupported(model) or why_keywords_unsupported(model, {}):
        raise Unsupported(cause)
    if hardware_for(model.device) is None:
        raise Unsupported("the model is on the CPU")
    if input_ids is None:
        seeded, vocabulary = (
            torch.Generator().manual_seed(0),
            model.config.get_text_config().vocab_size,
        )
        input_ids = torch.randint(vocabulary, (1, 16), generator=seeded, device="cpu")
    reshard(model)
    runners, text = Runners(model), input_ids.to(model.device)
    mask, copy = torch.ones_like(text), runners.copy.model
    if runners.invariant:  # the rows are generated together and padded, and then pass alone
        text, mask = (torch.nn.functional.pad(x, (3, 0)) for x in (text, mask))
    with runners.copy.standing_in(model):
        require_finite_weights(copy)
        if runners.not_fused:  # a fused step is checked here, by name
            require_self_check(model, runners)
        _require_served_settings(copy, text, steps, runners.invariant)
        turn = next(turns(model, runners, text, mask, steps))
        if (differing := _first_step_that_differs(turn)) is None:
            return Verdict(steps, None, tuple(turn.eager_ops))
        step, cause = differing
        if not (runners.invariant or runners.not_fused):
            with _tracing(copy, runners) as traces:
                next(turns(model, runners, text, mask, step))
            step, cause = _first_op_that_differs(copy, *traces) or differing
    place = f"step {step - 1}" if step else "the prefill"
    return Verdict(max(step, 1), f"{place}, {cause}", tuple(turn.eager_ops))


def _require_served_settings(copy: Any, input_ids: Tensor, steps: int, invariant: bool) -> None:
    """Let transformers settle the model's generation config, as for any call, and go no further."""

    def loop(model: Any, input_ids: Tensor, generation_config: Any, **inputs: Any) -> None:
        del inputs["logits_processor"], inputs["stopping_criteria"]
        read_request(model, input_ids, generation_config, inputs, False)

    given = {"attention_mask": torch.ones_like(input_ids), "max_new_tokens": steps + 1}
    if invariant:
        _, given = take_wanted(copy, given)
    copy.generate(input_ids, **given, stop_strings=None, custom_generate=loop)


def _difference(place: str, ours: Tensor, theirs: Tensor) -> str | None:
    count = int((ours.flatten() != theirs.flatten()).sum())
    return f"{place}: {count} of {ours.numel()} values differ" if count else None


def _first_step_that_differs(turn: Turn) -> tuple[int, str] | None:
    for step, pair in enumerate(zip(turn.ours, turn.theirs, strict=True)):
        if difference := _difference("logits", *pair):
            return step, difference
    return None


@contextlib.contextmanager
def _tracing(model: Any, runners: Runners) -> Iterator[tuple[Trace, Trace]]:
    """Ours, and the eager model's. Our ops may call its modules, which then leave no trace."""
    ours, theirs, inside = Trace(), Trace(), [False]

    def note(trace: Trace, module: Any, side: str, value: Tensor) -> None:
        trace.setdefault((module, side), []).append(value[:, -1].clone())

    def record(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inside[0]:
            note(theirs, module, "input", inputs[0])
            note(theirs, module, "output", output)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: inside.__setitem__(0, True)))
        for module in model.modules():
            if type(module).__name__.endswith(("RMSNorm", "Linear")):
                hooks.enter_context(module.register_forward_hook(record))
        runners.engine.observe = functools.partial(note, ours)
        yield ours, theirs


def _first_op_that_differs(model: Any, ours: Trace, theirs: Trace) -> tuple[int, str] | None:
    names = {module: name for name, module in model.named_modules()}
    for step in range(max(map(len, ours.values()))):
        for (module, side), values in ours.items():
            owner, _, leaf = names[module].rpartition(".")
            fed = (
                f"{owner} ({_FEEDERS[leaf]})"
                if leaf in _FEEDERS
                else f"the input of {names[module]}"
            )
            place = names[module] if side == "output" else fed
            if difference := _difference(place, values[step], theirs[module, side][step]):
                return step, difference
    return None
