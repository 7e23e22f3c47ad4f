"""PEFT's LoRA layers in the fused step. PEFT is never imported."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .recording import side_stream

Tensor = torch.Tensor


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
    )


@contextlib.contextmanager
def updates_meanwhile(modules: Sequence[Any], states: Tensor) -> Iterator[Tensor | None]:
    """What the adapters add to the layers' results, side by side. It is ready after the block.

    No kernel of ours has the order of their fp32 sums, so they are cuBLAS's. Each runs on a stream
    of its own, which hides it behind the base layers' far larger product.
    """
    dtypes = {module.lora_A[name].weight.dtype for module in modules for name in adapters(module)}
    if not dtypes:
        yield None
        return
    if len(dtypes) > 1:
        raise ValueError("the adapters differ in dtype")
    widths = [module.out_features for module in modules]
    updates = states.new_empty(*states.shape[:-1], sum(widths), dtype=dtypes.pop())
    with contextlib.ExitStack() as joins:
        for branch, (module, part) in enumerate(
            zip(modules, updates.split(widths, -1), strict=True)
        ):
            with _forked(states.device, 1 + branch, joins):
                if names := adapters(module):
                    low = module.lora_A[names[0]](states.to(part.dtype))
                    torch.mul(module.lora_B[names[0]](low), module.scaling[names[0]], out=part)
                else:
                    part.zero_()
        yield updates


def _forked(
    device: torch.device, branch: int, joins: contextlib.ExitStack
) -> contextlib.AbstractContextManager[object]:
    if device.type != "cuda":
        return contextlib.nullcontext()
    stream, current = side_stream(device, branch), torch.cuda.current_stream()
    stream.wait_stream(current)
    joins.callback(current.wait_stream, stream)
    return torch.cuda.stream(stream)
