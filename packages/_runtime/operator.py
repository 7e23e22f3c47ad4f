"""The path of every call: shared checks, the search for its plan, and `torch.compile`.

This is much of an eager call's host time, so it does each thing once.
"""

from collections import OrderedDict
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import internals
from .call import Call, Declaration, Parameter, attributes, gradient_error
from .planning import MOST_LAYOUTS, Layout, Planner, forget_layouts, layout_for

CallType = TypeVar("CallType", bound=Call[Tensor])
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_all_latest: list[OrderedDict[Any, Layout]] = []


class Operator(Generic[CallType]):
    """An op that fills output tensors and returns nothing; see `call` for its `call_type`.

    `planner(card, call)` checks the arguments and says what to run; a `card` of None asks for the
    reference. It sees neither data nor floats, and must be a pure function, since its plan serves
    many calls. Its integers may be `symbolic` sizes.
    """

    def __init__(self, name: str, call_type: type[CallType], planner: Planner) -> None:
        declaration = self._declaration = Declaration(call_type)
        self._planner = planner
        self._tensors_of = attributes([parameter.name for parameter in declaration.tensors])
        self._floats_of = attributes(declaration.floats)
        self._options_of = attributes(declaration.options)
        # For each set of options, the layout that the next call probably has.
        self._latest: OrderedDict[tuple[Any, ...], Layout] = OrderedDict()
        _all_latest.append(self._latest)

        namespace, short_name = name.split("::")
        self._library = torch.library.Library(namespace, "FRAGMENT")
        self._library.define(f"{short_name}({declaration.schema}) -> ()")
        self._library.impl(
            short_name,
            lambda *given: self.run(call_type(*given), dispatched=True),
            "CompositeExplicitAutograd",
        )
        torch.library.register_fake(name, lambda *_: None, lib=self._library)
        self._registered = getattr(getattr(torch.ops, namespace), short_name).default

    def run(self, call: CallType, dispatched: bool = False) -> None:
        if not dispatched and is_dynamo_compiling():
            self._dispatch(call)
            return
        options = self._options_of(call)
        layout = self._latest.get(options)
        if layout is None or not (live := layout.recognise(call, layout.has_layouts)):
            if not (found := self._look_up(call, options, dispatched)):
                self._dispatch(call)
                return
            layout, live = found

        for output, other, before, after in layout.neighbours:
            if before < live[other] - live[output] < after:
                layout.require_apart(output, other, live[other] - live[output])
        cuda_index = layout.cuda_index
        if cuda_index is None or cuda_index == internals.current_cuda_index():
            layout.runner.run(call, live, layout.sized)
        else:
            with torch.cuda.device(cuda_index):
                layout.runner.run(call, live, layout.sized)
        internals.bump_versions(layout.written_of(call))

    def _look_up(
        self, call: CallType, options: tuple[Any, ...], dispatched: bool
    ) -> tuple[Layout, tuple[Any, ...]] | None:
        """The layout, with the addresses and floats; or None if a tensor must be unwrapped first."""
        traits: list[tuple[Any, ...] | None] = []
        numbers: list[tuple[int, ...]] = []
        addresses, tensors, parameters = [], self._tensors_of(call), self._declaration.tensors
        for place, t in enumerate(tensors):
            if t is None and parameters[place].optional:
                traits.append(None)
                continue
            if type(t) not in _PLAIN_TYPES:
                _require_tensor(parameters[place], t)
                if not dispatched and type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                    return None
            try:
                address = t.data_ptr()
            except RuntimeError:
                raise _memory_error(parameters[place], t) from None
            if not (address or t.is_meta or t.numel() == 0):  # meta is refused as a device
                raise _memory_error(parameters[place], t)
            addresses.append(address)
            strides, origin = t.stride(), addresses.index(address)
            traits.append((t.dtype, t.device, t.requires_grad, len(strides), address & 15, origin))
            numbers += t.shape, strides

        layout = layout_for(
            self._declaration,
            self._planner,
            is_grad_enabled(),
            options,
            tuple(traits),
            tuple(numbers),
        )
        layout.calls += 1
        if layout.calls == 2:  # many layouts come once, and do not repay a quicker test
            layout.has_layouts = internals.layout_test([t for t in tensors if t is not None])
        if layout.has_layouts:
            self._latest[options] = layout
            if len(self._latest) > MOST_LAYOUTS:
                self._latest.popitem(last=False)
        return layout, (*addresses, *self._floats_of(call))

    def _dispatch(self, call: CallType) -> None:
        """`torch.compile` traces this, and a tensor subclass unwraps itself or refuses in it."""
        for parameter in self._declaration.tensors:
            tensor = getattr(call, parameter.name)
            if tensor is not None or not parameter.optional:
                _require_tensor(parameter, tensor)
                if tensor.requires_grad and torch.is_grad_enabled():
                    raise gradient_error(parameter.name)
        self._registered(*[getattr(call, name) for name in self._declaration.names])


def forget_plans() -> None:
    for latest in _all_latest:
        latest.clear()
    forget_layouts()


def _require_tensor(parameter: Parameter, value: object) -> None:
    if not isinstance(value, Tensor):
        found = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{parameter.name} is {found}; expected a torch.Tensor")


def _memory_error(parameter: Parameter, tensor: Tensor) -> TypeError:
    return TypeError(
        f"{parameter.name} is a {type(tensor).__name__} with no memory of its own; "
        "expected a dense tensor, unwrapped and with its storage in place"
    )
