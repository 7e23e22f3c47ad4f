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
from .planning import MOST_LAYOUTS, Kind, Layout, Planner, kind_for, layout_for
from .readers import PLAIN_TYPES

CallType = TypeVar("CallType", bound=Call[Tensor])
# The package that holds this copy, since two may hold the same op.
_NAMESPACE = __name__.removesuffix("._runtime.operator").replace(".", "_")
_RECENT_KINDS = 4  # a model's layers, or the passes of one call, take turns
_all_recent: list[dict[Any, Any]] = []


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
        # For each set of options, the layouts that the next call probably has, one of each kind.
        self._latest: OrderedDict[tuple[Any, ...], tuple[Layout, ...]] = OrderedDict()
        self._kinds: dict[tuple[Any, ...], tuple[Kind, ...]] = {}  # by options without integers
        _all_recent.extend([self._latest, self._kinds])

        self._library = torch.library.Library(_NAMESPACE, "FRAGMENT")
        self._library.define(f"{name}({declaration.schema}) -> ()")
        self._library.impl(
            name,
            lambda *given: self.run(call_type(*given), dispatched=True),
            "CompositeExplicitAutograd",
        )
        torch.library.register_fake(f"{_NAMESPACE}::{name}", lambda *_: None, lib=self._library)
        self._registered = getattr(getattr(torch.ops, _NAMESPACE), name).default

    def run(self, call: CallType, dispatched: bool = False) -> None:
        if not dispatched and is_dynamo_compiling():
            self._dispatch(call)
            return
        options = self._options_of(call)
        for layout in self._latest.get(options, ()):
            if layout.has_layouts and (live := layout.kind.recognise(call, layout.has_layouts)):
                break
        else:
            if not (found := self._find_kind(call, options, dispatched)):
                self._dispatch(call)
                return
            kind, live = found
            layout = self._find_layout(call, options, kind)

        for output, other, before, after in layout.neighbours:
            if before < live[other] - live[output] < after:
                layout.require_apart(output, other, live[other] - live[output])
        cuda_index = layout.kind.cuda_index
        if cuda_index is None or cuda_index == internals.current_cuda_index():
            layout.runner.run(call, live, layout.sized)
        else:
            with torch.cuda.device(cuda_index):
                layout.runner.run(call, live, layout.sized)
        internals.bump_versions(layout.kind.written_of(call))

    def _find_kind(
        self, call: CallType, options: tuple[Any, ...], dispatched: bool
    ) -> tuple[Kind, tuple[Any, ...]] | None:
        """The kind, with the addresses and floats; or None if a tensor must be unwrapped first."""
        marked = tuple([int if type(option) is int else option for option in options])
        recent = self._kinds.get(marked, ())
        for kind in recent:  # usually only the numbers have changed
            if live := kind.recognise(call, kind.has_traits):
                return kind, live
        traits: list[tuple[Any, ...] | None] = []
        addresses, views = [], []
        for parameter, t in zip(self._declaration.tensors, self._tensors_of(call), strict=True):
            if t is None and parameter.optional:
                traits.append(None)
                continue
            if type(t) not in PLAIN_TYPES:
                _require_tensor(parameter, t)
                if not dispatched and type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                    return None
            try:
                address = t.data_ptr()
            except RuntimeError:
                raise _memory_error(parameter.name, t) from None
            if not (address or t.is_meta or t.numel() == 0):  # meta is refused as a device
                raise _memory_error(parameter.name, t)
            addresses.append(address)
            views.append((address, t.dtype, t.ndim))
            origin = views.index(views[-1])
            traits.append((t.dtype, t.device, t.requires_grad, t.ndim, address & 15, origin))
        kind = kind_for(self._declaration, self._planner, is_grad_enabled(), marked, tuple(traits))
        if kind not in recent:
            self._kinds[marked] = (kind, *recent)[:_RECENT_KINDS]
        return kind, (*addresses, *self._floats_of(call))

    def _find_layout(self, call: CallType, options: tuple[Any, ...], kind: Kind) -> Layout:
        layout = layout_for(kind, kind.numbers_of(call), options)
        others = [other for other in self._latest.get(options, ()) if other.kind is not kind]
        self._latest[options] = (layout, *others[: _RECENT_KINDS - 1])
        if len(self._latest) > MOST_LAYOUTS:
            self._latest.popitem(last=False)
        layout.calls += 1
        if layout.calls == 2:  # many layouts come once, and do not repay a quicker test
            given = [tensor for tensor in self._tensors_of(call) if tensor is not None]
            layout.has_layouts = internals.layout_test(given)
        return layout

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
    for recent in _all_recent:
        recent.clear()
    kind_for.cache_clear()
    layout_for.cache_clear()


def _require_tensor(parameter: Parameter, value: object) -> None:
    if not isinstance(value, Tensor):
        found = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{parameter.name} is {found}; expected a torch.Tensor")


def require_memory(name: str, tensor: Tensor) -> None:
    """For a public function that takes views before its operator sees the tensor."""
    plain = not is_dynamo_compiling() and type(tensor) in PLAIN_TYPES
    if plain and not (tensor.data_ptr() or tensor.is_meta or tensor.numel() == 0):
        raise _memory_error(name, tensor)


def _memory_error(name: str, tensor: Tensor) -> TypeError:
    return TypeError(
        f"{name} is a {type(tensor).__name__} with no memory of its own; "
        "expected a dense tensor, unwrapped and with its storage in place"
    )
