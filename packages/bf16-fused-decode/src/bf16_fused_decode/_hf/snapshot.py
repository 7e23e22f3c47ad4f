"""All that an eager copy or a graph takes for granted of a model. Changes in place are followed."""

import itertools
import operator
import sys
import types
from typing import Any

import torch

from .._any_model.rehearsal import tensors_in
from .._compat import compat
from .._compat.state import attributes, described
from .._compat.wrapped_forward import own_forward
from .._model.rotary_tables import tables_branch
from .._model.training.forwards import is_invariant
from .._ops.orders.cublas import blas_settings
from .._runtime.internals import forward_hooks
from .support import why_model_unsupported

Tensor = torch.Tensor
_DENSE = (Tensor, torch.nn.Parameter)
_TENSOR_FACTS = Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype")


class Snapshot:
    def __init__(self, model: Any) -> None:
        self._watch(model)
        self._description = self._described(model)

    def holds(self, model: Any) -> bool:
        """Identity proves most models unchanged, in a tenth of the time that a description takes."""
        objects = itertools.chain(attributes(model).values(), *self._views)
        same = all(map(operator.is_, objects, self._objects)) and not any(self._empty)
        if same and self._facts(model) == self._known:
            return True
        if why_model_unsupported(model) or self._described(model) != self._description:
            return False
        self._watch(model)
        return True

    def storages(self) -> list[object]:
        """While these are held, a step may run even if the model has just let go of a tensor."""
        return [tensor.untyped_storage() for tensor in self._tensors if type(tensor) in _DENSE]

    def _watch(self, model: Any) -> None:
        self._children = [module for module in model.modules() if module is not model]
        # The model's own attributes include ours, which a view would keep alive.
        holders: list[Any] = [vars(module) for module in self._children]
        for owner in (vars(model), *holders.copy()):
            holders += [value for value in owner.values() if isinstance(value, (dict, list, set))]
        self._empty = [x for x in holders if not x]  # most are, such as a module's kinds of hooks
        self._views = [x.values() if isinstance(x, dict) else x for x in holders if x]
        self._objects = list(itertools.chain(attributes(model).values(), *self._views))
        self._tensors = [value for value in self._objects if isinstance(value, Tensor)]
        self._scalars = [tensor for tensor in self._tensors if tensor.dim() == 0]
        self._known = self._facts(model)

    def _facts(self, model: Any) -> list[object]:
        classes = [type(model), *map(type, self._children)]
        return [
            list(vars(model)),
            list(map(len, self._views)),
            classes,
            [list(map(fact, self._tensors)) for fact in _TENSOR_FACTS],
            _host_numbers(model, self._scalars),
            _surroundings(model, set(classes)),
        ]

    def _described(self, model: Any) -> list[object]:
        modules, tensors = list(model.modules()), []
        parts = _surroundings(model, set(map(type, modules)))
        for module in modules:
            parts += id(module), type(module)
            tensors += tensors_in(attributes(module))
            if not tables_branch(module):  # which then runs outside any graph
                for name, value in attributes(module).items():
                    # `EagerCopy.standing_in` passes loose tensors on.
                    if not (value is None or type(value) is Tensor or compat.changes_no_step(name)):
                        parts += name, described(value, None)
        return [*parts, _host_numbers(model, tensors)]


def _host_numbers(model: Any, tensors: list[Tensor]) -> list[object]:
    """A scalar on the CPU is passed to kernels by value, so a graph keeps that value."""
    on_cpu = model.device.type == "cpu"
    return [] if on_cpu else [x.item() for x in tensors if x.dim() == 0 and x.is_cpu]


def _surroundings(model: Any, classes: set[Any]) -> list[object]:
    """The settings and the code that a step depends on."""
    device = model.device.type
    parts: list[object] = [
        [blas_settings(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)],
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        own_forward(model),
        is_invariant(model),
        compat.settings_of(model.config),
        forward_hooks(None),
        {kind.forward for kind in classes},
    ]
    for name in sorted({kind.__module__ for kind in classes} & sys.modules.keys()):
        parts += [x for x in vars(sys.modules[name]).values() if type(x) is types.FunctionType]
    return parts
