"""Seeing through what trainers wrap around a model's `forward`."""

import inspect
from typing import Any

from .hub_kernels import hub_forward
from .modules import Forward


def own_forward(module: Any) -> tuple[bool, Any]:
    """Whether a decode step runs the class's `forward` or ours, and under which `torch.autocast`, if any."""
    if hub_forward(module):  # which our steps leave out
        return True, None
    function, autocast = vars(module).get("forward", type(module).forward), None
    while (function := getattr(function, "__func__", function)) is not type(module).forward:
        if isinstance(function, Forward):
            break
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        cells = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        if home == "accelerate.utils.operations":  # it widens the logits, as generate does anyway
            function = getattr(function, "__wrapped__", None)
        elif home == "torch.amp.autocast_mode" and autocast is None:
            function, autocast = cells.get("func"), cells.get("autocast_instance")
        elif home.startswith("trl.") and function.__code__.co_name == "_fused_forward":
            function = cells.get("original_forward")  # it differs only for a keyword of the loss
        else:
            return False, None
    return True, autocast
