"""Two ways to tell that a call's tensors lie as an earlier call's did: a key, and a quicker test.

`pair` is empty, or the positions of two tensors for which it matters whether they start together.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

Tensors = Sequence[Any]  # with None for each that is left out
# `torch.compile`'s own guards test layouts in one compiled call, but they are no public interface.
_HAS_GUARDS = torch.__version__.split(".")[:2] in [["2", str(minor)] for minor in range(10, 17)]


def start_together(tensors: Tensors, pair: Sequence[int]) -> bool:
    return bool(pair) and tensors[pair[0]].data_ptr() == tensors[pair[1]].data_ptr()


def layout_key(tensors: Tensors, pair: Sequence[int]) -> tuple[Any, ...]:
    parts: list[Any] = [start_together(tensors, pair)]
    for t in tensors:
        if t is None:
            parts.append(None)
        else:
            # Triton specialises on 16-byte alignment, so a prepared launch depends on it.
            parts += t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.requires_grad
    return tuple(parts)


class LayoutTest:
    """Recognises tensors with the key of the two or more that it was made from. It keeps none."""

    def __init__(self, tensors: Tensors, pair: Sequence[int]) -> None:
        given = [position for position, t in enumerate(tensors) if t is not None]
        self._absent = [position for position, t in enumerate(tensors) if t is None]
        self._misalignments = [(position, tensors[position].data_ptr() & 15) for position in given]
        self._pair, self._together = pair, start_together(tensors, pair)
        self._pick = itemgetter(*given)
        self._guards_pass: Any = lambda *_: False
        if _HAS_GUARDS:
            guards: Any = torch._C._dynamo.guards
            self._guards_pass = guards.TensorGuards(
                *self._pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
            ).check

    def addresses(self, arguments: Sequence[Any]) -> list[Any] | None:
        """`arguments` with addresses for the tensors that lead them, or None for another key.

        The same key may give None too: in another autograd mode, or with a tensor given twice.
        """
        for position in self._absent:
            if arguments[position] is not None:
                return None
        if not self._guards_pass(*self._pick(arguments)):
            return None
        found, pair = list(arguments), self._pair
        for position, misalignment in self._misalignments:
            found[position] = address = arguments[position].data_ptr()
            if address & 15 != misalignment:
                return None
        return None if pair and (found[pair[0]] == found[pair[1]]) != self._together else found
