"""Finding a transformers model inside what trainers wrap around it."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel


def class_of(module: Any) -> type[Any]:
    """Without the subclass that FSDP2 gives a module."""
    kind = type(module)
    by_fsdp = kind.__bases__[0].__name__ == "FSDPModule" and len(kind.__bases__) == 2
    return kind.__bases__[1] if by_fsdp else kind


def unwrapped(model: Any) -> Any:
    """The model inside DistributedDataParallel, `torch.compile` or PEFT."""
    if isinstance(model, DistributedDataParallel) or type(model).__name__ == "OptimizedModule":
        return unwrapped(next(model.children()))
    if class_of(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        return unwrapped(model.get_base_model())
    return model
