"""A quick proof that a model is as it was. Looking it over takes ten times as long."""

import itertools
import operator
from typing import Any

import torch

from .twin import attributes, host_numbers, surroundings


class Watchlist:
    """Holds live views of what the modules hold, and compares those objects by identity."""

    def __init__(self, model: Any) -> None:
        self._children = [module for module in model.modules() if module is not model]
        # The model's own attributes include ours, which a view would keep alive.
        holders: list[Any] = [vars(module) for module in self._children]
        for owner in (vars(model), *holders.copy()):
            holders += [value for value in owner.values() if isinstance(value, (dict, list, set))]
        self._views = [
            holder.values() if isinstance(holder, dict) else holder for holder in holders
        ]
        self._objects = list(itertools.chain(attributes(model).values(), *self._views))
        self._tensors = [value for value in self._objects if isinstance(value, torch.Tensor)]
        self._facts = self._current_facts(model)

    def unchanged(self, model: Any) -> bool:
        objects = itertools.chain(
            attributes(model).values(), itertools.chain.from_iterable(self._views)
        )
        return (
            all(map(operator.is_, objects, self._objects))
            and self._current_facts(model) == self._facts
        )

    def _current_facts(self, model: Any) -> list[object]:
        classes = [type(model), *map(type, self._children)]
        return [
            list(vars(model)),
            list(map(len, self._views)),
            classes,
            [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in self._tensors],
            host_numbers(model, self._tensors),
            surroundings(model, set(classes)),
        ]
