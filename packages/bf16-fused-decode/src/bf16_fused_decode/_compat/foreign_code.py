"""The user's own code, in a model or in a call. It may read or change what no graph can see."""

import types
from collections.abc import Iterable
from typing import Any

from .state import attributes

_KNOWN = ("torch.", "transformers.", "peft.")
# Their layers compute from their own tensors alone.
QUANTISERS = ("bitsandbytes.", "compressed_tensors.", "gptqmodel.", "hqq.", "optimum.", "torchao.")


def _is_foreign(code: Iterable[Any], also_known: tuple[str, ...] = ()) -> bool:
    homes = (getattr(part, "__module__", None) or "" for part in code)
    return not all(f"{home}.".startswith(_KNOWN + also_known) for home in homes)


def foreign_module(model: Any, also_known: tuple[str, ...] = ()) -> str | None:
    """The name of the first module that runs such code."""
    for name, module in model.named_modules():
        held = [x for x in attributes(module).values() if isinstance(x, types.FunctionType)]
        if _is_foreign([type(module), type(module).forward, *held], also_known):
            return name or "the model"
    return None


def has_foreign_callback(callbacks: Iterable[Any]) -> bool:
    """Of a call's processors, criteria and streamer. Some of transformers' own call a given function."""
    return any(
        _is_foreign([type(callback)]) or _is_foreign(filter(callable, vars(callback).values()))
        for callback in callbacks
        if callback is not None
    )
