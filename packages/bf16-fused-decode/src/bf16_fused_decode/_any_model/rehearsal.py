"""Watching an eager step for all that a graph of it would freeze, or could not hold."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._compat.request import Unsupported
from .._model.training.orders import ours_is_running
from .._runtime.internals import DispatchMode, pytree

Tensor = torch.Tensor
_WAITS = "the model's step waits for the host, at {}"
_FROM_HOST_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


class Watch(DispatchMode):
    """Raises `Unsupported` before an op that waits for the host, draws numbers or changes the model."""

    def __init__(self, model_tensors: Iterable[Tensor], device: torch.device) -> None:
        super().__init__()
        self._device, self._protected = (
            device,
            {tensor.data_ptr() for tensor in model_tensors} - {0},
        )
        self.addresses: set[int] = set()  # of all tensors that an op was given

    def __torch_dispatch__(self, op: Any, _: Any, given: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, op.overloadpacket.__name__
        if ours_is_running():  # which tries cuBLAS in a first step, and never waits again
            return op(*given, **keywords)
        tensors = tensors_in((given, keywords))
        self.addresses.update(tensor.data_ptr() for tensor in tensors)
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            raise Unsupported(f"the model's step draws random numbers, at {name}")
        if name.endswith("_") and tensors and tensors[0].data_ptr() in self._protected:
            raise Unsupported(f"the model's step changes one of its own tensors, at {name}")
        if self._waits(op, name, given, keywords, tensors):
            raise Unsupported(_WAITS.format(name.replace("_local_scalar_dense", "item")))
        return op(*given, **keywords)

    def _waits(self, op: Any, name: str, given: Any, keywords: Any, tensors: list[Tensor]) -> bool:
        devices = {tensor.device.type for tensor in tensors}
        if name == "_to_copy":
            return torch.device(keywords.get("device") or given[0].device).type not in devices
        if self._device.type not in devices:
            return False
        if name.lstrip("_").startswith(("index_put", "index")) and isinstance(
            given[1], (list, tuple)
        ):
            masks = [index.dtype == torch.bool for index in tensors_in(given[1])]
            fills = masks == [True] and len(given) > 2 and given[2].dim() == 0  # as masked_fill
            return not fills and (any(masks) or len(devices) > 1)
        if name == "repeat_interleave":
            return keywords.get("output_size") is None
        if name == "_grouped_mm" and self._device.type == "cuda":
            on_hopper = torch.cuda.get_device_capability(self._device) == (9, 0)
            return not (on_hopper and given[0].dtype == torch.bfloat16)
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        checks = name in ("_linalg_check_errors", "grouped_mm_fallback")
        return (
            checks or any(tag in op.tags for tag in tags) or (name == "copy_" and len(devices) > 1)
        )


class Constants(TorchFunctionMode):
    """Keeps the tensors that a step makes from Python numbers, as a graph cannot upload them."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[str, Tensor] = {}

    def __torch_function__(
        self, function: Any, _: Any, given: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function not in _FROM_HOST_DATA or not given or isinstance(given[-1], Tensor):
            return function(*given, **keywords)
        if tensors_in(given[-1]):
            raise Unsupported(_WAITS.format("a tensor made from tensors"))
        key = repr(pytree.tree_map_only(Tensor, lambda like: like.new_empty(0), (given, keywords)))
        if key not in self._kept:
            self._kept[key] = function(*given, **keywords)
        return self._kept[key].clone()
