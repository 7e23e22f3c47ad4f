"""What an op does for one set of layouts and options, and the loop that does it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from . import internals
from .launch import SCRATCH, STREAM, BoundLaunch, Launch

# A function gets the call, with its tensors.
Step = Launch | Callable[[Any], object]


class Scratch(NamedTuple):
    """A buffer that a plan's steps share, as the argument `scratch`.

    It is freed at the return, in stream order. A graph's pool keeps it for the replays.
    """

    elements: int
    dtype: torch.dtype


class Plan(NamedTuple):
    steps: Sequence[Step] = ()
    scratch: Scratch | None = None


class Runner:
    """Runs a plan: through Triton until each of its kernels is compiled, and then directly.

    `names` are those of the call's tensors and floats. `sized` is what follows from its sizes.
    """

    def __init__(self, plan: Plan, device: torch.device, names: Sequence[str]) -> None:
        live_names = [STREAM.name, SCRATCH.name, None, *names]
        sized = [plan.scratch.elements if plan.scratch else 0]
        self._steps: list[Any] = [
            BoundLaunch(step, live_names, sized) if isinstance(step, Launch) else _HostStep(step)
            for step in plan.steps
        ]
        self._launches = [step for step in self._steps if isinstance(step, BoundLaunch)]
        self._device, self._scratch_dtype = device, plan.scratch and plan.scratch.dtype
        # Only kernels can take a bare address.
        raw = internals.allocate_raw and device.type == "cuda" and self._launches == self._steps
        self._raw_itemsize = plan.scratch.dtype.itemsize if plan.scratch and raw else 0
        self._direct: internals.DirectLaunch | None = None
        self.sized = tuple(sized)

    def run(self, call: Any, live: tuple[Any, ...], sized: tuple[Any, ...]) -> None:
        """`live` holds the tensors' addresses, then the floats."""
        direct, elements = self._direct, sized[0]
        if direct is None or direct.profiler_hooks:
            self._lend_scratch(call, elements)
            for step in self._steps:
                step.through_triton(call, sized)
            if self._launches and all(launch.direct for launch in self._launches):
                self._direct = self._launches[0].direct
            return
        stream, raw = direct.current_stream(), self._raw_itemsize
        if raw:
            scratch = internals.allocate_raw(elements * raw, stream)
        else:
            scratch = elements and self._lend_scratch(call, elements)
        try:
            values = (stream, scratch, None) + live + sized  # noqa: RUF005  # quicker than unpacking
            for step in self._steps:
                step.directly(call, values)
        finally:
            if raw:
                internals.free_raw(scratch)

    def _lend_scratch(self, call: Any, elements: int) -> int:
        if self._scratch_dtype is None:
            return 0
        call.scratch = torch.empty(elements, dtype=self._scratch_dtype, device=self._device)
        return call.scratch.data_ptr()


class _HostStep:
    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function

    def through_triton(self, call: Any, *_: object) -> None:
        self._function(call)

    directly = through_triton
