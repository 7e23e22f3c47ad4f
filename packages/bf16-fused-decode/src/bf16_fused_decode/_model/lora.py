"""PEFT's LoRA layers in the fused step. PEFT is never imported."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.functional import linear

from .._compat.modules import replaced, shallow_copy
from .._compat.sharding import make_plain
from .._ops.cuda_graph import forked
from .._ops.lora import HIGHEST_RANK, Update
from .._runtime.wrappers import class_of

Tensor = torch.Tensor


def is_lora(module: Any, name: str = "Linear") -> bool:
    kind = class_of(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", name)


def wraps_parameter(module: Any) -> bool:
    """As PEFT does for experts and routers. Each pass then merges the adapter into the weight."""
    return is_lora(module, "ParamWrapper")


def merged_weight(wrapper: Any, name: str) -> Tensor:
    """By PEFT's own code, on a copy, since that changes the layer while it runs."""
    outer = layer = shallow_copy(wrapper)
    make_plain(outer)
    while wraps_parameter(layer):
        layer.base_layer = layer = shallow_copy(layer.base_layer)
    with replaced("forward", {layer: lambda _: getattr(layer, name)}):
        return outer(None)


def adapters(module: Any) -> list[str]:
    """Those that the layer's forward pass would add."""
    if not is_lora(module) or module.disable_adapters or module.merged:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def is_plain_lora(module: Any) -> bool:
    """Whether the layer is a linear one plus, at most, one scaled product of two."""
    names = adapters(module)
    return (
        class_of(module.base_layer) is torch.nn.Linear
        and not (module.disable_adapters and module.merged)  # it would unmerge itself
        and len(names) <= 1
        and not any(name in module.lora_variant for name in names)
        and getattr(module, "cast_input_dtype_enabled", True)
    )


@contextlib.contextmanager
def updates_meanwhile(modules: Sequence[Any], states: Tensor) -> Iterator[list[Update]]:
    """What each layer's adapter adds to its result. They are ready after the block.

    Each runs on a stream of its own, which hides much of it behind the base layers' far larger product.
    """
    updates: list[Update] = [(None, 1.0)] * len(modules)
    cast = functools.cache(states.to)  # before the fork, as a branch's first kernel starts late
    with contextlib.ExitStack() as joins:
        for place, module in enumerate(modules):
            for name in adapters(module):
                inputs = cast(module.lora_A[name].weight.dtype)
                with forked(states.device, 1 + place) as join:
                    joins.callback(join)
                    updates[place] = update_of(module, name, inputs)
        yield updates


def update_of(module: Any, name: str, states: Tensor) -> Update:
    down, up = module.lora_A[name].weight, module.lora_B[name]
    product = linear(linear(states.to(down.dtype), down), up.weight, up.bias)
    scaling = module.scaling[name]  # a tensor if adapters are swapped in place
    return (product * scaling, 1.0) if isinstance(scaling, Tensor) else (product, scaling)


def factors(modules: Sequence[Any]) -> tuple[list[Tensor], list[Update]] | None:
    """The adapters' first weights, and each layer's second, if they can join their layers' kernel."""
    downs, ups = [], list[Update]([(None, 1.0)] * len(modules))
    for place, module in enumerate(modules):
        for name in adapters(module):
            down, up = module.lora_A[name].weight, module.lora_B[name]
            scaling = module.scaling[name]
            alike = down.stride() == module.weight.stride() and up.weight.is_contiguous()
            if not alike or up.bias is not None or isinstance(scaling, Tensor):
                return None
            downs.append(down)
            ups[place] = up.weight, scaling
    ranks = set(map(len, downs))
    return (downs, ups) if len(ranks) == 1 and max(ranks) <= HIGHEST_RANK else None
