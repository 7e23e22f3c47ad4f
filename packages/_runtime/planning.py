"""From a call's layouts to its plan, for sizes that were seen before and for new ones."""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .call import Declaration, gradient_error, items
from .hardware import Hardware, hardware_for
from .overlap import overlaps_itself, views_overlap
from .plan import Plan, Runner
from .readers import Traits, readers_for
from .spec import Spec
from .symbolic import Recording

Planner = Callable[[Hardware | None, Any], Plan]
MOST_LAYOUTS = 4096
_MOST_KINDS = 512
_MOST_RECORDINGS = 64


class Kind:
    """The calls of an op that differ only in their numbers: integer options, sizes and strides.

    `options` has the type `int` in place of each integer, and `traits` the fields of each tensor's
    `Traits`, or None. Numbers that have varied are planned as
    `symbolic` sizes, so that a few recordings serve them all.
    """

    def __init__(
        self,
        declaration: Declaration,
        planner: Planner,
        autograd: bool,
        options: tuple[Any, ...],
        traits: tuple[tuple[Any, ...] | None, ...],
    ) -> None:
        self._declaration, self._planner, self._options = declaration, planner, options
        self._given = {
            parameter: Traits(*fields)
            for parameter, fields in zip(declaration.tensors, traits, strict=True)
            if fields
        }
        first, *_ = self._names = [parameter.name for parameter in self._given]
        self.device = next(iter(self._given.values())).device
        for parameter, tensor in self._given.items():
            if tensor.requires_grad and autograd:
                raise gradient_error(parameter.name)
            if tensor.device != self.device:
                raise ValueError(
                    f"{parameter.name} is on {tensor.device}; expected {self.device}, where {first} is"
                )
        # The card to make current for a launch, where another could be.
        self.cuda_index = self.device.index if torch.cuda.device_count() > 1 else None
        self.recognise, self.has_traits, self.numbers_of, self.written_of = readers_for(
            declaration, self._given
        )
        self.integers_of = items([place for place, option in enumerate(options) if option is int])
        self._lock = threading.Lock()
        self._first: Sequence[int] = ()
        self._varying: set[int] = set()
        self._steady_of = items([])
        self._recordings = collections.deque[tuple[Runner, Any]](maxlen=_MOST_RECORDINGS)

    def plan(self, numbers: tuple[int, ...]) -> tuple[Runner, Any]:
        with self._lock:
            recordings = self._recordings
            steady = self._steady_of(numbers) == self._steady_of(self._first)
            for place, (runner, replay) in enumerate(recordings if steady else ()):
                if result := replay(numbers):
                    if place:
                        del recordings[place]
                        recordings.appendleft((runner, replay))
                    return runner, result

            first = self._first or numbers
            varying = self._varying | {i for i, number in enumerate(numbers) if number != first[i]}
            runner, replay = self._record(numbers, varying)
            if not steady:
                recordings.clear()  # they take for granted a number that has now varied
            self._first, self._varying = first, varying
            self._steady_of = items([i for i in range(len(numbers)) if i not in varying])
            recordings.appendleft((runner, replay))
            return runner, replay(numbers)

    def specs(self, numbers: Iterator[int]) -> list[Spec]:
        """`numbers` gives each tensor's sizes and then its strides."""
        specs = []
        for parameter, tensor in self._given.items():
            shape, strides = (tuple(itertools.islice(numbers, tensor.ndim)) for _ in range(2))
            place = (tensor.misalignment, self._names[tensor.origin])
            specs.append(Spec(parameter.name, shape, strides, tensor.dtype, *place))
        return specs

    def _record(self, numbers: tuple[int, ...], varying: set[int]) -> tuple[Runner, Any]:
        declaration, recording = self._declaration, Recording()
        sizes = (recording.input(i, n) if i in varying else n for i, n in enumerate(numbers))
        specs = self.specs(sizes)
        outputs = [place for place, parameter in enumerate(self._given) if parameter.written]
        for spec in (specs[place] for place in outputs):
            if overlaps_itself(spec):
                raise ValueError(
                    f"{spec.name} has strides {list(spec.strides)} for shape "
                    f"{list(spec.shape)}; expected an output whose elements do not overlap"
                )
        options = [next(sizes) if option is int else option for option in self._options]
        arguments = {
            **dict.fromkeys(parameter.name for parameter in declaration.tensors),
            **{spec.name: spec for spec in specs},
            **dict.fromkeys(declaration.floats, math.nan),
            **dict(zip(declaration.options, options, strict=True)),
        }
        plan = self._planner(hardware_for(self.device), declaration.type(**arguments))
        runner = Runner(plan, self.device, [*self._names, *declaration.floats])
        # Two tensors can meet only if the distance between their starts lies within these bounds.
        neighbours = tuple(
            (output, other, -spec.extent, specs[output].extent)
            for output in outputs
            for other, spec in enumerate(specs)
            if other not in outputs or other < output
        )
        return runner, recording.replay((runner.sized, neighbours))


class Layout:
    """The plan for one kind of call with one set of numbers."""

    __slots__ = (
        "_numbers",
        "_specs",
        "calls",
        "has_layouts",
        "kind",
        "neighbours",
        "runner",
        "sized",
    )

    def __init__(self, kind: Kind, numbers: tuple[int, ...], options: tuple[Any, ...]) -> None:
        self._numbers = numbers + kind.integers_of(options)
        self.runner, (self.sized, self.neighbours) = kind.plan(self._numbers)
        self.kind, self.calls = kind, 0
        self.has_layouts: Callable[..., bool] | None = None
        self._specs: list[Spec] | None = None

    def require_apart(self, output: int, other: int, distance: int) -> None:
        specs = self._specs = self._specs or self.kind.specs(iter(self._numbers))
        if views_overlap(specs[output], specs[other], distance):
            raise ValueError(
                f"{specs[output].name} overlaps {specs[other].name}; expected separate memory"
            )


kind_for = functools.lru_cache(_MOST_KINDS)(Kind)
layout_for = functools.lru_cache(MOST_LAYOUTS)(Layout)
