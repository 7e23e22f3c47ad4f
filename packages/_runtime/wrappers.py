"""Finding a transformers model inside what trainers wrap around it."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel


def unwrapped(model: Any) -> Any:
    """The model inside DistributedDataParallel, `torch.compile` or PEFT."""
    if isinstance(model, DistributedDataParallel) or type(model).__name__ == "OptimizedModule":
        return unwrapped(next(model.children()))
    if type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        return unwrapped(model.get_base_model())
    return model
