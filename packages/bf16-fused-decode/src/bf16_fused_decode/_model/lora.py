"""PEFT's LoRA layers in the fused step. PEFT is never imported."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._ops.cuda_graph import forked
from .._ops.lora import Update

Tensor = torch.Tensor
Linear = Callable[..., Tensor]


def is_lora(module: Any) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def adapters(module: Any) -> list[str]:
    """Those that the layer's forward pass would add."""
    if not is_lora(module) or module.disable_adapters or module.merged:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def is_plain_lora(module: Any) -> bool:
    """Whether the layer is a linear one plus, at most, one scaled product of two."""
    names = adapters(module)
    return (
        type(module.base_layer) is torch.nn.Linear
        and not (module.disable_adapters and module.merged)  # it would unmerge itself
        and len(names) <= 1
        and not any(name in module.lora_variant for name in names)
        and getattr(module, "cast_input_dtype_enabled", True)
    )


@contextlib.contextmanager
def updates_meanwhile(
    modules: Sequence[Any], states: Tensor, linear: Linear
) -> Iterator[list[Update]]:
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
                    updates[place] = update_of(module, name, inputs, linear)
        yield updates


def update_of(module: Any, name: str, states: Tensor, linear: Linear) -> Update:
    down, up = module.lora_A[name].weight, module.lora_B[name]
    product = linear(linear(states.to(down.dtype), down), up.weight, up.bias)
    scaling = module.scaling[name]  # a tensor if adapters are swapped in place
    return (product * scaling, 1.0) if isinstance(scaling, Tensor) else (product, scaling)
