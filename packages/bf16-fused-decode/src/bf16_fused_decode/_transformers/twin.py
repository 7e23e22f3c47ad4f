"""A twin of the model, with its weights but eager attention, so that the user's is never touched."""

import contextlib
import copy
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._orders.cublas import blas_settings
from .._runtime.internals import forward_hooks
from .._step.modules import OWN_ATTRIBUTES, replaced, shallow_copy
from .._step.tables import tables_branch
from . import compat
from .forwards import own_forward
from .hub_kernels import own_functions
from .rehearsal import tensors_in

Tensor = torch.Tensor
_PLAIN_TYPES = {bool, int, float, str, type(None), types.FunctionType, types.BuiltinFunctionType}
_BOOKKEEPING = {*vars(torch.nn.Module()), *OWN_ATTRIBUTES, "forward", "generation_config"} - {
    *("training", "_parameters", "_buffers")
}


class Twin:
    def __init__(self, model: Any) -> None:
        # A dynamic rotary module remembers the longest text, for the user's own calls too.
        twins = {id(module): module for module in model.modules() if tables_branch(module)}
        self.model = _twin_of(model, twins)
        self._loose = [
            (name, twins[id(module)], loose)
            for name, module in model.named_modules()
            if (
                loose := [
                    n for n, x in attributes(module).items() if x is None or type(x) is Tensor
                ]
            )
        ]
        self._lent: list[tuple[dict[str, Any], dict[str, Any], str, Any]] = []

    @contextlib.contextmanager
    def standing_in(self, model: Any) -> Iterator[None]:
        """For one call, which finds and leaves what models note on themselves between calls."""
        twin, (_, autocast) = self.model, own_forward(model)
        forward = autocast and types.MethodType(autocast(type(twin).forward), twin)
        twin.generation_config = model.generation_config
        compat.copy_remembered(model, twin)
        for path, copied, names in self._loose:
            own = vars(model.get_submodule(path))
            self._lent += [(own, vars(copied), name, own.get(name)) for name in names]
            vars(copied).update({name: own.get(name) for name in names})
        try:
            with replaced("forward", {twin: forward} if forward else {}):
                yield
            self.hand_back(model)
        finally:
            self._lent = []  # which would keep the model alive

    def hand_back(self, model: Any) -> None:
        """Give the model what the twin has noted on itself in this call."""
        compat.copy_remembered(self.model, model)
        for own, copied, name, before in self._lent:
            if copied.get(name) is not before:
                own[name] = copied.get(name)
        self._lent = []

    @property
    def is_behind(self) -> bool:
        """Whether a loose tensor of the model was replaced during this call."""
        return any(own.get(name) is not before for own, _, name, before in self._lent)


def _twin_of(module: Any, twins: dict[int, Any]) -> Any:
    """`twins` holds those of modules and configs, by their originals' ids."""
    if id(module) not in twins:
        twin = twins[id(module)] = shallow_copy(module)
        vars(twin).update(own_functions(module))
        if compat.has_attention(vars(module).get("config")):
            twin.config = copy.deepcopy(module.config, twins)
            compat.use_attention(twin.config, "eager")
        for name, child in module.named_modules(remove_duplicate=False):
            if name and "." not in name:
                setattr(twin, name, _twin_of(child, twins))
    return twins[id(module)]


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


def fingerprint(model: Any) -> list[object]:
    """All that a twin or a graph takes for granted. Updates of a tensor in place are followed."""
    modules = list(model.modules())
    parts = surroundings(model, set(map(type, modules)))
    for module in modules:
        parts += id(module), type(module)
        if not tables_branch(module):  # which then runs outside any graph
            for name, value in attributes(module).items():
                # `Twin.standing_in` passes loose tensors on.
                if not (value is None or type(value) is Tensor or compat.changes_no_step(name)):
                    parts += name, described(value, None)
    return [*parts, host_numbers(model, tensors_in(list(map(attributes, modules))))]


def host_numbers(model: Any, tensors: list[Tensor]) -> list[object]:
    """A scalar on the CPU is passed to kernels by value, so a graph keeps that value."""
    on_cpu = model.device.type == "cpu"
    return [] if on_cpu else [x.item() for x in tensors if x.dim() == 0 and x.is_cpu]


def surroundings(model: Any, classes: set[Any]) -> list[object]:
    """The settings and the code that a step depends on."""
    device = model.device.type
    parts: list[object] = [
        [blas_settings(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)],
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        own_forward(model),
        compat.settings_of(model.config),
        forward_hooks(None),
        {kind.forward for kind in classes},
    ]
    for name in sorted({kind.__module__ for kind in classes} & sys.modules.keys()):
        parts += [x for x in vars(sys.modules[name]).values() if type(x) is types.FunctionType]
    return parts
