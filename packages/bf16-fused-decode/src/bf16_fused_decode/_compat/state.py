"""What a module holds, in a form that can be compared later."""

import types
from typing import Any

import torch

from .modules import OWN_ATTRIBUTES

Tensor = torch.Tensor
_PLAIN_TYPES = {bool, int, float, str, type(None), types.FunctionType, types.BuiltinFunctionType}
_BOOKKEEPING = {*vars(torch.nn.Module()), *OWN_ATTRIBUTES, "forward", "generation_config"} - {
    *("training", "_parameters", "_buffers")
}


def attributes(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def described(value: Any, addresses: set[int] | None) -> object:
    """A value that is equal as long as a graph may go on using `value`.

    A tensor counts by its place, unless that is not among the `addresses`.
    """
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, Tensor):
        if addresses is not None and value.data_ptr() not in addresses:
            return None
        inner = (
            described(vars(value), None)
            if type(value) not in (Tensor, torch.nn.Parameter)
            else None
        )
        return value.data_ptr(), value.shape, value.stride(), value.dtype, inner
    if isinstance(value, dict):
        return [(name, described(part, addresses)) for name, part in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [described(part, addresses) for part in value]
    return id(value)
