"""All that an eager copy or a graph takes for granted of a model. Changes in place are followed."""

import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._any_model.rehearsal import tensors_in
from .._compat import compat
from .._compat.state import attributes, described
from .._compat.wrapped_forward import own_forward
from .._model.rotary_tables import tables_branch
from .._model.training.forwards import is_invariant
from .._ops.orders.cublas import blas_settings
from .._runtime.internals import forward_hooks, layout_test
from .support import why_model_unsupported

Tensor = torch.Tensor
_DENSE = (Tensor, torch.nn.Parameter)
_CONTAINERS = (dict, list, set)


class Snapshot:
    def __init__(self, model: Any) -> None:
        self._watch(model)
        self._description = self._described(model)

    def holds(self, model: Any) -> bool:
        """A look proves most models unchanged, far sooner than a description."""
        if self._looks_the_same(model):
            return True
        if why_model_unsupported(model) or self._described(model) != self._description:
            return False
        self._watch(model)
        return True

    def storages(self) -> list[object]:
        """While these are held, a step may run even if the model has just let go of a tensor."""
        return [tensor.untyped_storage() for tensor in self._dense]

    def _watch(self, model: Any) -> None:
        self._children = [module for module in model.modules() if module is not model]
        # The model's own attributes include ours, which these would keep alive.
        holders: list[Any] = [vars(module) for module in self._children]
        for owner in (vars(model), *holders.copy()):
            holders += [value for value in owner.values() if isinstance(value, _CONTAINERS)]
        holders += [*_containers_of(model.config), *map(vars, _code_of(model.modules()))]
        self._kinds = list({type(module) for module in model.modules()})
        # Most are empty, such as a module's kinds of hooks.
        self._empty = [x for x in holders if not x]
        self._full = [x for x in holders if x]
        self._copies, self._own = [x.copy() for x in self._full], attributes(model)
        contents = (x.values() if isinstance(x, dict) else x for x in (self._own, *self._full))
        found = {id(x): x for x in itertools.chain(*contents) if isinstance(x, Tensor)}
        self._tensors, self._device = list(found.values()), model.device
        self._dense = [tensor for tensor in self._tensors if type(tensor) in _DENSE]
        self._scalars = [tensor for tensor in self._tensors if tensor.dim() == 0]
        self._has_layouts, self._layouts = layout_test(self._dense), _layouts_of(self._dense)
        self._known = self._facts(model)

    def _looks_the_same(self, model: Any) -> bool:
        """Where the caller's code runs between steps, this runs in each, so its loops are all in C."""
        try:
            same = self._full == self._copies and attributes(model) == self._own
        except (RuntimeError, ValueError):  # a tensor or an array was compared with another
            return False
        return (
            same
            and not any(self._empty)
            and (self._has_layouts(*self._dense) or _layouts_of(self._dense) == self._layouts)
            and self._facts(model) == self._known
        )

    def _facts(self, model: Any) -> list[object]:
        return [
            [type(model), *map(type, self._children)],
            list(map(Tensor.data_ptr, self._tensors)),
            _host_numbers(self._device, self._scalars),
            _settings(model, self._device, self._kinds),
        ]

    def _described(self, model: Any) -> list[object]:
        modules, tensors = list(model.modules()), []
        parts = _settings(model, model.device, map(type, modules))
        parts.append(compat.settings_of(model.config))
        for code in _code_of(modules):
            parts += [x for x in vars(code).values() if type(x) is types.FunctionType]
        for module in modules:
            parts += id(module), type(module)
            tensors += tensors_in(attributes(module))
            if not tables_branch(module):  # which then runs outside any graph
                for name, value in attributes(module).items():
                    # `EagerCopy.standing_in` passes loose tensors on.
                    if not (value is None or type(value) is Tensor or compat.changes_no_step(name)):
                        parts += name, described(value, None)
        return [*parts, _host_numbers(model.device, tensors)]


def _layouts_of(tensors: list[Tensor]) -> list[object]:
    return [(x.shape, x.stride(), x.dtype) for x in tensors]


def _containers_of(value: Any) -> Iterator[Any]:
    """Of a config, and of all within it."""
    value = vars(value) if compat.has_attention(value) else value
    if isinstance(value, _CONTAINERS):
        yield value
        for part in value.values() if isinstance(value, dict) else value:
            yield from _containers_of(part)


def _code_of(modules: Iterable[Any]) -> list[types.ModuleType]:
    names = {type(module).__module__ for module in modules}
    return [sys.modules[name] for name in sorted(names & sys.modules.keys())]


def _host_numbers(device: torch.device, tensors: list[Tensor]) -> list[object]:
    """A scalar on the CPU is passed to kernels by value, so a graph keeps that value."""
    return [] if device.type == "cpu" else [x.item() for x in tensors if x.dim() == 0 and x.is_cpu]


def _settings(model: Any, device: torch.device, classes: Iterable[Any]) -> list[object]:
    """What a step depends on besides the model's attributes."""
    return [
        [blas_settings(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)],
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        own_forward(model),
        is_invariant(model),
        forward_hooks(None),
        {kind.forward for kind in classes},
    ]
