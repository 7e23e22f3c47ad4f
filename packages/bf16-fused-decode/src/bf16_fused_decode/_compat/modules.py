"""Copies of modules, and passing changes to those of such a copy."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._runtime.wrappers import class_of

# What `accelerate` puts on a model.
OWN_ATTRIBUTES = ("generate", "generate_batch", "_fused_decode")


class Forward:
    """A lasting forward pass, `function(*modules, ...)`. It keeps no module alive, and can be copied."""

    def __init__(self, function: Callable[..., Any], *modules: Any) -> None:
        # A compiler would fuse away the roundings between our ops.
        self._plain, self._function = function, torch.compiler.disable(function)
        self.displaced: Callable[..., Any] | None = None  # the module's `forward` before this one
        self._references = [None if module is None else weakref.ref(module) for module in modules]

    def _modules(self) -> list[Any]:
        return [reference and reference() for reference in self._references]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*self._modules(), *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self._plain, *self._modules()), {"displaced": self.displaced}


def shallow_copy(module: Any) -> Any:
    """It shares the children and the tensors, but can be given others."""
    copied = object.__new__(type(module))
    for name, value in module.__getstate__().items():  # which leaves out a compiled forward
        if name not in (*OWN_ATTRIBUTES, "forward"):  # each is bound to the original
            vars(copied)[name] = copy.copy(value) if isinstance(value, dict) else value
    return copied


def stand_in(module: Any, **changes: Any) -> Any:
    """For one call, with some attributes changed. The module, which others see, stays as it is."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin


class View:
    """The same for any object."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        if name == "_original":  # a copy is asked before it is filled
            raise AttributeError(name)
        return getattr(self._original, name)


@contextlib.contextmanager
def replaced(method: str, functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each object its function as that method. A lasting one would be a reference cycle."""
    before = {owner: vars(owner)[method] for owner in functions if method in vars(owner)}
    for owner, function in functions.items():
        vars(owner)[method] = function
    try:
        yield
    finally:
        for owner in functions:
            del vars(owner)[method]
        for owner, function in before.items():
            vars(owner)[method] = function


@contextlib.contextmanager
def in_mode(model: Any, training: bool) -> Iterator[None]:
    """Not by `eval`, which may load other kernels."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = training
    try:
        yield
    finally:
        for module, before in modes:
            module.training = before


def inner(module: Any) -> Any:
    """The module that computes, inside PEFT's trainable copy or a wrapper for checkpointing."""
    kind = class_of(module)
    if (kind.__module__, kind.__name__) == ("peft.utils.other", "ModulesToSaveWrapper"):
        names = [] if module.disable_adapters else module.active_adapters
        saved = names and all(name in module.modules_to_save for name in names)
        return module.modules_to_save[names[0]] if saved else module.original_module
    if kind.__module__.endswith(".checkpoint_wrapper") and kind.__module__.startswith("torch."):
        return next(module.children())
    return module
