"""A kernel launch, and how its parameters find their values by name."""

import functools
import importlib
import inspect
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import internals
from .call import Getter, items
from .spec import FP8_DTYPES
from .symbolic import has_sizes, pinned

_POINTER = inspect.Parameter.empty.__name__  # pointers have no annotation
_thread = threading.local()


class Kernel:
    """A Triton function by its relative module and its name, so that planning needs no Triton."""

    def __init__(self, module: str, name: str, package: str | None) -> None:
        self._module, self._name, self._package = module, name, package

    @functools.cached_property
    def function(self) -> Any:
        return getattr(importlib.import_module(self._module, self._package), self._name)

    @functools.cached_property
    def annotations(self) -> dict[str, str]:
        parameters = inspect.signature(self.function.fn).parameters
        return {name: parameter.annotation.__name__ for name, parameter in parameters.items()}


class Argument(NamedTuple):
    """Gives a kernel's pointer the call's tensor of another name."""

    name: str


class Descriptor(NamedTuple):
    """The same, through a descriptor for the tensor memory accelerator."""

    name: str
    block: tuple[int, ...]

    def build(self, call: Any) -> Any:
        tensor = getattr(call, self.name)
        if not hasattr(_thread, "has_context") and tensor.is_cuda:
            # The driver encodes it in the thread's context, which a new thread does not have yet.
            torch.cuda.set_device(tensor.device)
            _thread.has_context = True
        return self.describe(tensor)

    def describe(self, tensor: torch.Tensor) -> Any:
        return _descriptor_type().from_tensor(tensor, list(self.block))


@functools.cache
def _descriptor_type() -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor


SCRATCH, STREAM = Argument("scratch"), Argument("stream")


class Launch:
    """`fixed` holds values for the kernel's parameters, and Triton's launch options.

    Each other parameter gets the call's argument of its name. FP8 tensors arrive as uint8, because
    sm_80 cannot compile a pointer to e4m3. An integer annotated `int` must fit 32 bits; one annotated
    `tl.tensor`, as every stride is, gets the width that it needs.
    """

    def __init__(self, kernel: Kernel, grid: tuple[int, ...], /, **fixed: Any) -> None:
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1, 1)[:3], fixed


class BoundLaunch:
    """A launch whose parameters have found their sources, for all sizes that compile alike.

    A call has `live` values, by `live_names`. A layout has `sized` ones, which all of a plan's
    launches share: each adds its grid and those of its numbers that vary.
    """

    def __init__(self, launch: Launch, live_names: Sequence[str | None], sized: list[Any]) -> None:
        self._kernel, self._live_names = launch.kernel, live_names
        self._sources: dict[str, Argument | Descriptor] = {}
        self._constants: dict[str, Any] = {"enable_fp_fusion": True}  # Triton's default is changing
        numbers: dict[str, Any] = {}
        annotations = launch.kernel.annotations
        by_own_name = {name: Argument(name) for name in annotations}
        for name, value in (by_own_name | launch.fixed).items():
            if isinstance(value, (Argument, Descriptor)):
                self._sources[name] = pinned(value)
            elif annotations.get(name) in ("int", "tensor", "tuple", "float"):
                _require_one_variant(launch.kernel, name, value)
                (numbers if has_sizes(value) else self._constants)[name] = value
            else:
                self._constants[name] = pinned(value)
        self._number_names, first = list(numbers), len(sized)
        sized += (*launch.grid, *numbers.values())
        self._own = slice(first, len(sized))
        self._descriptors = [s for s in self._sources.values() if isinstance(s, Descriptor)]
        self.direct: internals.DirectLaunch | None = None

    def through_triton(self, call: Any, sized: tuple[Any, ...]) -> None:
        own = sized[self._own]
        arguments = dict(zip(self._number_names, own[3:], strict=True))
        for name, source in self._sources.items():
            value = (
                source.build(call) if isinstance(source, Descriptor) else getattr(call, source.name)
            )
            is_fp8 = isinstance(value, torch.Tensor) and value.dtype in FP8_DTYPES
            arguments[name] = value.view(torch.uint8) if is_fp8 else value
        compiled = self._kernel.function[own[:3]](**arguments, **self._constants)
        if self.direct is None and (direct := internals.direct_launch(compiled)):
            self._trailing = (*direct.handles, *self._constants.values())
            self._run, self._arrange = (
                direct.run,
                self._arrangement(len(sized), len(direct.handles)),
            )
            self.direct = direct

    def directly(self, call: Any, live_and_sized: tuple[Any, ...]) -> None:
        values = live_and_sized + self._trailing
        if self._descriptors:
            values += tuple([descriptor.build(call) for descriptor in self._descriptors])
        self._run(*self._arrange(values))

    def _arrangement(self, sized: int, handles: int) -> Getter:
        """From the values that `directly` strings together, to the launcher's arguments."""
        grid, held = [("grid", axis) for axis in range(3)], [("handle", n) for n in range(handles)]
        numbers: list[object] = [()] * sized  # those of other launches stay nameless
        numbers[self._own] = *grid, *self._number_names
        places: list[object] = [
            *[Argument(name) if name else None for name in self._live_names],
            *numbers,
            *(*held, *self._constants),
            *self._descriptors,
        ]
        wanted: list[object] = [*grid, STREAM, *held]
        for name, annotation in self._kernel.annotations.items():
            source = self._sources.get(name, name)
            # Only a pointer may be left out of a call.
            wanted.append(None if annotation == _POINTER and source not in places else source)
        return items([places.index(value) for value in wanted])


def _require_one_variant(kernel: Kernel, name: str, value: Any) -> None:
    """Ask about `value` what Triton will, so that a recording holds for one compiled kernel."""
    annotation = kernel.annotations[name]
    if annotation == "int" and value >= 1 << 31:
        raise ValueError(f"the call's {name} is {value}; expected less than 2 ** 31")
    if annotation != "float":
        internals.specialisation(kernel.function, name, value)
