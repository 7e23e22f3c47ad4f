"""A copy of the model with its weights but eager attention, so that the user's is never touched."""

import contextlib
import copy
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._compat import compat
from .._compat.hub_kernels import own_functions
from .._compat.modules import inner, replaced, shallow_copy
from .._compat.sharding import is_shard, is_sharded, make_plain
from .._compat.state import attributes
from .._compat.wrapped_forward import own_forward
from .._model import lora
from .._model.fp32_head import Fp32Head, split_weight
from .._model.rotary_tables import tables_branch
from .._model.support import kept_in_fp32
from .._model.training.forwards import install, is_invariant
from .._ops.chained_linear import DTYPE
from .working_weights import Source, WorkingWeights

Tensor = torch.Tensor


class EagerCopy:
    """It has no shards and no trainer's wrappers.

    If `invariant`, its master weights are rounded, and it gets our forward passes.
    """

    def __init__(self, model: Any, invariant: bool) -> None:
        self._dtype, self.autocast = DTYPE if invariant else None, own_forward(model)[1]
        self.weights = WorkingWeights(model, self._as_in_a_pass(model.device.type, invariant))
        # By their originals' ids. A dynamic rotary module remembers the longest text, for the
        # user's own calls too.
        copies = {id(module): module for module in model.modules() if tables_branch(module)}
        self._kept = {
            id(module): kept_in_fp32(model, path, module)
            for path, module in (model.named_modules() if invariant else ())
        }
        self.model = self._copy_of(model, "", None, copies)
        self._loose = [
            (path, copies[id(module)], names)
            for path, module in model.named_modules()
            if id(module) in copies and (names := _loose_names(module))
        ]
        self._lent: list[tuple[dict[str, Any], dict[str, Any], str, Any]] = []

    def _as_in_a_pass(self, device: str, invariant: bool) -> contextlib.AbstractContextManager[Any]:
        """What the model's own pass merges an adapter under."""
        if invariant:
            return torch.autocast(device, enabled=False)
        return torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext()

    def _copy_of(self, module: Any, path: str, unit: str | None, copies: dict[int, Any]) -> Any:
        """`unit` is the path of the nearest module that FSDP has sharded."""
        unit, wrapper = path if is_sharded(module) else unit, module
        if (wrapped := inner(module)) is not module:
            name = next(name for name, part in module.named_modules() if part is wrapped)
            return self._copy_of(wrapped, f"{path}.{name}", unit, copies)
        merged: list[str] = []
        while lora.wraps_parameter(module):
            module, merged = module.base_layer, [*merged, module.parameter_name]
        if id(module) in copies:
            return copies[id(module)]
        ours = copies[id(module)] = shallow_copy(module)
        make_plain(ours)
        vars(ours).update(own_functions(module))
        if compat.has_attention(vars(module).get("config")):
            ours.config = copy.deepcopy(module.config, copies)
            compat.use_attention(ours.config, "eager")
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            dtype = None if name in self._kept.get(id(module), ()) else self._dtype
            source = Source(module, name, getattr, dtype)
            if name in merged:
                source = source._replace(owner=wrapper, read=lora.merged_weight)
            elif dtype and type(ours) is Fp32Head and name == "weight":
                source = source._replace(read=split_weight)
            elif not is_shard(weight) and dtype in (None, weight.dtype):
                continue
            setattr(ours, name, self.weights.stand_in(source, weight, unit))
        for name, child in module.named_modules(remove_duplicate=False):
            if name and "." not in name:
                below = f"{path}.{name}".lstrip(".")
                setattr(ours, name, self._copy_of(child, below, unit, copies))
        return ours

    @contextlib.contextmanager
    def standing_in(self, model: Any) -> Iterator[None]:
        """For one call, which finds and leaves what models note on themselves between calls."""
        ours, forwards = self.model, {}
        if self.autocast:
            forward = torch.autocast(*self.autocast)(type(ours).forward)
            forwards[ours] = types.MethodType(forward, ours)
        ours.generation_config = model.generation_config
        compat.copy_remembered(model, ours)
        for path, copied, names in self._loose:
            own = vars(model.get_submodule(path))
            self._lent += [(own, vars(copied), name, own.get(name)) for name in names]
            vars(copied).update({name: own.get(name) for name in names})
        try:
            with self.weights.filled(model), replaced("forward", forwards):
                if self._dtype and not is_invariant(ours):  # its weights have had no shapes so far
                    install(ours, watched=False)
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


def _loose_names(module: Any) -> list[str]:
    """Of its attributes that hold, or may come to hold, a tensor that is no parameter or buffer."""
    return [name for name, x in attributes(module).items() if x is None or type(x) is Tensor]
