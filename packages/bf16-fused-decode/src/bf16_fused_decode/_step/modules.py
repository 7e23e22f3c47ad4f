"""Copies of modules, and passing changes to those of a twin."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

OWN_ATTRIBUTES = ("generate", "_fused_decode")  # what `accelerate` puts on a model


def shallow_copy(module: Any) -> Any:
    """It shares the children and the tensors, but can be given others."""
    twin = object.__new__(type(module))
    for name, value in module.__getstate__().items():  # which leaves out a compiled forward
        if name not in (*OWN_ATTRIBUTES, "forward"):  # each is bound to the original
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict) else value
    return twin


@contextlib.contextmanager
def replaced(method: str, functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each object its function as that method. A lasting one would be a reference cycle."""
    for owner, function in functions.items():
        vars(owner)[method] = function
    try:
        yield
    finally:
        for owner in functions:
            del vars(owner)[method]
