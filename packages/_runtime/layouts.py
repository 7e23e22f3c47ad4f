"""Two ways to tell that tensors have the layouts of earlier ones: a key, and a quicker test."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# `torch.compile`'s own guards do the test in one compiled call, but they are no public interface.
_HAS_GUARDS = torch.__version__.split(".")[:2] in [["2", str(minor)] for minor in range(10, 17)]


def layout_key(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for t in tensors:
        parts += t.shape, t.stride(), t.dtype, t.device, t.requires_grad
    return tuple(parts)


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function of as many tensors that is true only if their key is the same. It keeps none.

    It may be false for the same key too: in another autograd mode, or for a tensor given twice.
    """
    if not _HAS_GUARDS:
        return lambda *_: False
    guards: Any = torch._C._dynamo.guards
    made = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return made.check
