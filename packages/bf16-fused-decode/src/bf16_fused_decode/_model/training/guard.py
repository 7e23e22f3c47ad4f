"""Watching a model's own code for any op whose bits may follow from more than one token."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..._runtime.internals import DispatchMode, pytree
from .orders import ours_is_running

Tensor = torch.Tensor
# Besides views and the ops that ATen tags as pointwise. None rounds a sum of several elements.
_WITHOUT_SUMS = {
    *("_to_copy", "copy", "clone", "_unsafe_view", "lift_fresh_copy", "unsafe_split", "complex"),
    *("cat", "stack", "repeat", "repeat_interleave", "constant_pad_nd", "flip", "tril", "triu"),
    *("embedding", "index", "index_select", "gather", "index_copy", "where", "roll"),
    *("masked_fill", "masked_scatter", "masked_select", "nonzero", "fill", "zero"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_empty_strided"),
    *("new_zeros", "new_ones", "new_full", "all", "any", "max", "min", "amax", "amin"),
    *("argmax", "argmin", "polar", "floor_divide", "log_sigmoid_forward", "gelu", "silu", "mish"),
    *("softplus", "leaky_relu", "elu", "hardtanh", "hardswish", "glu"),
}


class Guard(DispatchMode):
    """A result of any other op is a suspect, and so is all that is made from one.

    It raises `ValueError` if a suspect reaches code of ours or the host. Others feed no logit.
    """

    def __init__(self, model: Any, columns: int) -> None:
        """No size in the model should equal the pass's `columns`."""
        super().__init__()
        self._names = {module: name or "the model" for name, module in model.named_modules()}
        self._columns, self._running = columns, [model]
        self._suspects: dict[int, tuple[Tensor, str]] = {}  # held, so that no address comes again

    @property
    def place(self) -> str:
        """The module that runs, or in which the pass has failed."""
        return f"{self._names[self._running[-1]]} ({type(self._running[-1]).__name__})"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._running.pop()

        with contextlib.ExitStack() as hooks:
            for module in self._names:
                enter = module.register_forward_pre_hook(lambda m, _: self._running.append(m))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(leave))
            with self, _WithoutRawKernels():
                yield

    def require_clear(self, value: Any) -> None:
        if cause := self._cause_among(value):
            raise Suspect(cause)

    def __torch_dispatch__(self, op: Any, _: Any, given: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if ours_is_running() or torch.Tag.data_dependent_output in op.tags:
            self.require_clear((given, keywords))
            return op(*given, **keywords)
        result = op(*given, **keywords)
        if cause := self._cause_among((given, keywords)) or self._why(op, given, keywords, result):
            self._suspects |= {_address(tensor): (tensor, cause) for tensor in _filled(result)}
        return result

    def _cause_among(self, value: Any) -> str | None:
        found = map(self._suspects.get, map(_address, _filled(value))) if self._suspects else ()
        return next((suspect[1] for suspect in found if suspect), None)

    def _why(self, op: Any, given: Any, keywords: dict[str, Any], result: Any) -> str | None:
        name = op.overloadpacket.__name__.removesuffix("_")
        if name == "arange" and len(result) == self._columns > 1:
            return f"{self.place} counts the tokens itself, and not by position_ids"
        inexact = any(x.is_floating_point() or x.is_complex() for x in _filled((given, keywords)))
        if not inexact or op.is_view or torch.Tag.pointwise in op.tags or name in _WITHOUT_SUMS:
            return None
        if name == "sort" and keywords.get("stable"):
            return None
        adds = keywords.get("reduce") or keywords.get("accumulate") or given[-1] is True
        if name in ("scatter", "index_put") and not adds:
            return None
        return f"{self.place} runs {name}, for which we have no fixed order"


class _WithoutRawKernels(torch.overrides.TorchFunctionMode):
    """Another library's Triton kernel is no op of PyTorch's, but it asks for its tensors' addresses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr and not ours_is_running():
            raise ValueError("a kernel from outside PyTorch runs, whose order we do not know")
        return func(*args, **(kwargs or {}))


class Suspect(ValueError):
    """With the module and the op."""


def _filled(value: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor) and x.numel()]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
