"""Seeing through what trainers wrap around a model's `forward`."""

import contextlib
import weakref
from collections.abc import Iterator
from traceback import walk_tb
from typing import Any, NoReturn

import torch

from .hub_kernels import hub_forward
from .modules import Forward, replaced

Autocast = tuple[str, torch.dtype]  # a kind of device, and its dtype
# accelerate widens the logits, as `generate` does anyway. TRL's differs only for a keyword of its loss.
_WRAPPERS = ("accelerate.utils.operations", "torch.amp.autocast_mode", "trl.")
_probed = weakref.WeakKeyDictionary[Any, tuple[bool, Autocast | None]]()


def own_forward(module: Any) -> tuple[bool, Autocast | None]:
    """Whether a decode step runs the class's `forward` or ours, and under which autocast, if any."""
    forward = vars(module).get("forward")
    if forward is None or isinstance(forward, Forward) or hub_forward(module):  # which we leave out
        return True, None
    function = getattr(forward, "__func__", forward)
    if function is type(module).forward:
        return True, None
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_WRAPPERS):
        return False, None
    if function not in _probed:
        _probed[function] = _probe(module)
    return _probed[function]


def _probe(module: Any) -> tuple[bool, Autocast | None]:
    """Call it up to its first child, and see whose code lies on the way."""
    kinds = "cuda", "cpu"
    with contextlib.ExitStack() as stack:
        for name, _ in module.named_children():
            stack.enter_context(replaced(name, {module: _Child(kinds)}))
        for kind in kinds:
            stack.enter_context(torch.autocast(kind, enabled=False))
        try:
            module.forward(torch.zeros(1, 1, dtype=torch.long, device="cpu"))
        except _Reached as reached:
            known = (*_WRAPPERS, "transformers.", type(module).forward.__module__, __name__)
            return all(home.startswith(known) for home in _homes(reached)), reached.args[0]
    return False, None


def _homes(error: Exception) -> Iterator[str]:
    return (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))


class _Reached(Exception):
    """With the autocast that is on."""


class _Child:
    def __init__(self, kinds: tuple[str, ...]) -> None:
        self._kinds = kinds

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        enabled = filter(torch.is_autocast_enabled, self._kinds)
        raise _Reached(next(((kind, torch.get_autocast_dtype(kind)) for kind in enabled), None))

    __getattr__ = __call__
