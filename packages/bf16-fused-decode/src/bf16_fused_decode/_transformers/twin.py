"""A twin of the model, with its weights but eager attention, so that the user's is never touched."""

import copy
import sys
import types
from typing import Any

import torch

from .._orders.cublas import blas_settings
from .._step.decoder import tables_branch
from . import compat

OWN_ATTRIBUTES = ("generate", "_fused_decode")  # what `accelerate` puts on a model
_BAKED_TYPES = {bool, int, float, str, type(None), types.FunctionType, types.BuiltinFunctionType}


def shallow_copy(module: Any) -> Any:
    """It shares the children and the tensors, but can be given others."""
    twin = object.__new__(type(module))
    for name, value in module.__getstate__().items():  # which leaves out a compiled forward
        if name not in (*OWN_ATTRIBUTES, "forward"):  # each is bound to the original
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict) else value
    return twin


def eager_twin(model: Any) -> Any:
    # A dynamic rotary module remembers the longest text, for the user's own calls too.
    return _twin_of(model, {id(model.model.rotary_emb): model.model.rotary_emb})


def _twin_of(module: Any, twins: dict[int, Any]) -> Any:
    """`twins` holds those of modules and configs, by their originals' ids."""
    if id(module) not in twins:
        twin = twins[id(module)] = shallow_copy(module)
        if "config" in vars(module):
            if id(module.config) not in twins:
                twins[id(module.config)] = copy.deepcopy(module.config)
                compat.use_eager_attention(twins[id(module.config)])
            twin.config = twins[id(module.config)]
        for name, child in module.named_modules(remove_duplicate=False):
            if name and "." not in name:
                setattr(twin, name, _twin_of(child, twins))
    return twins[id(module)]


def fingerprint(model: Any) -> list[object]:
    """All that a twin or a graph takes for granted. Updates of a tensor in place are followed."""
    outside_graph = model.model.rotary_emb if tables_branch(model) else None
    modeling = vars(sys.modules[type(model).__module__])
    parts: list[object] = [
        [blas_settings(dtype) for dtype in (model.dtype, torch.float32)],
        [value for value in modeling.values() if type(value) is types.FunctionType],
        repr([item for item in vars(model.config).items() if not compat.changes_no_step(item[0])]),
        [item for item in _settings(model) if not compat.changes_no_step(item[0])],
    ]
    for module in model.modules():
        parts += id(module), type(module).forward
        if module is not outside_graph and module is not model:
            parts.append(_settings(module))
    changing = set() if outside_graph is None else set(map(id, outside_graph.buffers()))
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in changing:
            parts += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return parts


def _settings(module: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(module).items() if type(item[1]) in _BAKED_TYPES]
