"""Functions that read one kind of call, written out for its tensors.

Loops over the tensors would double the host time that these take at every call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .call import Declaration, Parameter

PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}


class Traits(NamedTuple):
    """A tensor apart from its sizes and strides."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    ndim: int
    misalignment: int  # Triton specialises on 16-byte alignment
    origin: int  # which of the given tensors is the first of its dtype and rank at its address


class Readers(NamedTuple):
    # (call, test): the addresses and floats, if `test` takes the tensors and they are placed as the
    # kind's are; else None. `test` must tell all other traits apart.
    recognise: Callable[[Any, Callable[..., bool]], tuple[Any, ...] | None]
    has_traits: Callable[..., bool]  # such a test, for any sizes
    numbers_of: Callable[[Any], tuple[int, ...]]  # each tensor's sizes and then its strides
    written_of: Callable[[Any], tuple[torch.Tensor, ...]]


_SOURCE = """
def recognise(call, test):
    if {absent} test({tensors}):
        {addresses} = {data_ptrs}
        if {placed}:
            return ({addresses} {floats})

def has_traits({names}):
    return {traits}

def numbers_of(call):
    return ({numbers})

def written_of(call):
    return ({written})
"""


def readers_for(declaration: Declaration, given: dict[Parameter, Traits]) -> Readers:
    tensors, traits = [f"call.{parameter.name}" for parameter in given], list(given.values())
    addresses, names = ([f"{letter}{n}" for n in range(len(given))] for letter in "at")
    absent = [f"call.{p.name} is None" for p in declaration.tensors if p not in given]
    if any(tensor.requires_grad for tensor in traits):
        absent.append("not is_grad_enabled()")
    placed = list(addresses)  # none is null
    scope: dict[str, Any] = {"is_grad_enabled": torch.is_grad_enabled, "plain": PLAIN_TYPES}
    tests = []
    for n, tensor in enumerate(traits):
        placed.append(f"a{n} & 15 == {tensor.misalignment}")
        for earlier, other in enumerate(traits[:n]):
            if (other.dtype, other.ndim) == (tensor.dtype, tensor.ndim):
                placed.append(f"a{n} {'==' if other.origin == tensor.origin else '!='} a{earlier}")
        scope[f"dtype{n}"], scope[f"device{n}"] = tensor.dtype, tensor.device
        tests += [f"type(t{n}) in plain", f"t{n}.dtype is dtype{n}", f"t{n}.device == device{n}"]
        tests += [f"t{n}.requires_grad is {tensor.requires_grad}", f"t{n}.ndim == {tensor.ndim}"]

    def listed(parts: Any) -> str:
        return "".join(f"{part}, " for part in parts)

    source = _SOURCE.format(
        absent="".join(f"{condition} and " for condition in absent),
        tensors=listed(tensors),
        addresses=listed(addresses),
        data_ptrs=listed(f"{tensor}.data_ptr()" for tensor in tensors),
        placed=" and ".join(placed),
        floats=listed(f"call.{name}" for name in declaration.floats),
        names=listed(names),
        traits=" and ".join(tests),
        numbers=listed(f"*{tensor}.shape, *{tensor}.stride()" for tensor in tensors),
        written=listed(f"call.{parameter.name}" for parameter in given if parameter.written),
    )
    exec(source, scope)
    return Readers(*(scope[name] for name in Readers._fields))
