"""Checks of Python-level arguments. `torch.compile` can trace all of them."""

from collections.abc import Callable, Collection
from numbers import Integral, Real

import torch
from torch import Tensor

from .spec import Spec

Scale = float | torch.Tensor
_FP32_TINY = torch.finfo(torch.float32).tiny
_FP32_MAX = torch.finfo(torch.float32).max


def require_tensor(name: str, value: object, *ranks: int) -> None:
    """What a public function must know before it sizes its outputs. No `ranks` allows any but 0."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
    if value.ndim not in ranks if ranks else value.ndim == 0:
        expected = " or ".join(map(str, ranks)) or "1 or more"
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {expected} axes")


def finite(name: str, value: object) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"{name} is a {type(value).__name__}; expected a float")
        value = float(value)
    if not -_FP32_MAX <= value <= _FP32_MAX:
        raise ValueError(f"{name} is {value}; expected a number that is finite in fp32")
    return value


def positive(name: str, value: object) -> float:
    number = finite(name, value)
    if number < _FP32_TINY:
        raise ValueError(f"{name} is {value}; expected a positive number")
    return number


def integer(name: str, value: object, least: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
            raise TypeError(f"{name} is a {type(value).__name__}; expected an int")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} is {value}; expected {least} or more")
    return value


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def tensor_pair(
    name: str, pair: object, parts: tuple[str, str], rank: int
) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} is a {type(pair).__name__}; expected ({parts[0]}, {parts[1]})")
    for part, tensor in zip(parts, pair, strict=True):
        require_tensor(part, tensor, rank)
    return pair[0], pair[1]


def split_scale(
    name: str, scale: Scale | None, check: Callable[[str, object], float] = positive
) -> tuple[torch.Tensor | None, float]:
    """A scale as (tensor, 1.0) or (None, float), since an operator's argument has one type."""
    if scale is None:
        return None, 1.0
    if type(scale) is float and _FP32_TINY <= scale <= _FP32_MAX:
        return None, scale
    if isinstance(scale, Tensor):
        return scale, 1.0
    return None, check(name, scale)


def join_scale(tensor: torch.Tensor | None, number: float) -> Scale:
    return number if tensor is None else tensor


def require_scale(scale: Spec | None, heads: int | None = None) -> None:
    """A tensor scale is an fp32 scalar, or one value a head where `heads` is given."""
    if scale is not None:
        scale.require_dtype(torch.float32)
        scale.require_shape((), (1,), *([] if heads is None else [(heads,)]))
