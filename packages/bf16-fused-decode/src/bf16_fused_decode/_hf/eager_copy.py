"""A copy of the model with its weights but eager attention, so that the user's is never touched."""

import contextlib
import copy
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._compat import compat
from .._compat.hub_kernels import own_functions
from .._compat.modules import replaced, shallow_copy
from .._compat.state import attributes
from .._compat.wrapped_forward import own_forward
from .._model.rotary_tables import tables_branch

Tensor = torch.Tensor


class EagerCopy:
    def __init__(self, model: Any) -> None:
        # A dynamic rotary module remembers the longest text, for the user's own calls too.
        copies = {id(module): module for module in model.modules() if tables_branch(module)}
        self.model = _copy_of(model, copies)
        self._loose = [
            (name, copies[id(module)], loose)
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
        ours, (_, autocast) = self.model, own_forward(model)
        forward = autocast and types.MethodType(autocast(type(ours).forward), ours)
        ours.generation_config = model.generation_config
        compat.copy_remembered(model, ours)
        for path, copied, names in self._loose:
            own = vars(model.get_submodule(path))
            self._lent += [(own, vars(copied), name, own.get(name)) for name in names]
            vars(copied).update({name: own.get(name) for name in names})
        try:
            with replaced("forward", {ours: forward} if forward else {}):
                yield
            self.hand_back(model)
        finally:
            self._lent = []  # which would keep the model alive

    def hand_back(self, model: Any) -> None:
        """Give the model what the copy has noted on itself in this call."""
        compat.copy_remembered(self.model, model)
        for own, copied, name, before in self._lent:
            if copied.get(name) is not before:
                own[name] = copied.get(name)
        self._lent = []

    @property
    def is_behind(self) -> bool:
        """Whether a loose tensor of the model was replaced during this call."""
        return any(own.get(name) is not before for own, _, name, before in self._lent)


def _copy_of(module: Any, copies: dict[int, Any]) -> Any:
    """`copies` holds those of modules and configs, by their originals' ids."""
    if id(module) not in copies:
        ours = copies[id(module)] = shallow_copy(module)
        vars(ours).update(own_functions(module))
        if compat.has_attention(vars(module).get("config")):
            ours.config = copy.deepcopy(module.config, copies)
            compat.use_attention(ours.config, "eager")
        for name, child in module.named_modules(remove_duplicate=False):
            if name and "." not in name:
                setattr(ours, name, _copy_of(child, copies))
    return copies[id(module)]
