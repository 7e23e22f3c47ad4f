"""The path of every call: shared checks, a cache of prepared launches, and `torch.compile`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

from .hardware import hardware_for
from .layouts import LayoutTest, layout_key, start_together
from .overlap import overlaps_itself, views_overlap
from .spec import Spec

Runner = Callable[..., None]
_MOST_PREPARED = 4096
# The public function first checks that CUDA is initialised, which a CUDA tensor has proved.
_current_cuda_index = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def do_nothing(*_: object) -> None:
    """The runner for empty inputs."""


def preceded_by(check: Runner, run: Runner) -> Runner:
    """A runner that first gives its arguments to `check`, for `validate=True`."""

    def check_and_run(*arguments: Any) -> None:
        check(*arguments)
        run(*arguments)

    return check_and_run


class _Prepared(NamedTuple):
    run: Runner
    cuda_index: int | None
    # An output's position, another tensor's, and the distances between which they could meet.
    disjoint: list[tuple[int, int, int, int]]
    specs: dict[int, Spec]
    layouts: LayoutTest


# A call's kind is all that its launch depends on but the tensors' layouts.
_Kind = tuple[Any, ...]
_prepared: dict[tuple[_Kind, Any], _Prepared] = {}
_latest: dict[_Kind, _Prepared] = {}


def forget_prepared() -> None:
    _prepared.clear()
    _latest.clear()


class Operator:
    """An op that fills output tensors and returns nothing.

    `schema` lists tensors, then floats, then options. `prepare(hardware, **specs, **options)`
    checks the arguments and returns a runner of `(*tensors, *floats)`. It sees neither data nor
    floats, so its verdict holds for every call with the same layouts and options, and is cached.
    A runner whose `takes_addresses` is true gets integers in place of the tensors.
    If `may_share` names two tensors, `prepare` is also told whether they have the `same_start`.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        prepare: Callable[..., Runner],
        may_share: tuple[str, str] | None = None,
    ) -> None:
        namespace, short_name = name.split("::")
        self._library = torch.library.Library(namespace, "FRAGMENT")
        self._library.define(f"{short_name}({schema}) -> ()")
        self._library.impl(short_name, lambda *given: self._run(given), "CompositeExplicitAutograd")
        torch.library.register_fake(name, do_nothing, lib=self._library)
        self._registered = getattr(getattr(torch.ops, namespace), short_name).default

        parameters = self._registered._schema.arguments
        self._tensors = [p for p in parameters if "Tensor" in str(p.type)]
        self._tensor_names = [p.name for p in self._tensors]
        self._required = [p.name for p in self._tensors if str(p.type) == "Tensor"]
        self._first_float = len(self._tensors)
        self._first_option = self._first_float + sum(str(p.type) == "float" for p in parameters)
        self._option_names = [p.name for p in parameters[self._first_option :]]
        self._prepare = prepare
        self._may_share = [self._tensor_names.index(name) for name in may_share or ()]

    def __call__(self, *arguments: Any) -> None:
        if is_compiling():
            self._check_tensors(arguments)
            self._registered(*arguments)
        else:
            self._run(arguments)

    def _check_tensors(self, arguments: tuple[Any, ...]) -> None:
        for name, tensor in zip(self._tensor_names, arguments, strict=False):
            if tensor is None:
                if name in self._required:
                    raise TypeError(f"{name} is None; expected a torch.Tensor")
                continue
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} requires a gradient, but this op has no backward; "
                    "expected a detached tensor or a call under torch.no_grad()"
                )

    def _run(self, arguments: tuple[Any, ...]) -> None:
        """This is much of an eager call's host time, so it does each thing once."""
        leading = arguments[: self._first_option]
        kind = (self, arguments[self._first_option :], is_grad_enabled())
        prepared = _latest.get(kind)
        if prepared is None or not (addresses := prepared.layouts.addresses(leading)):
            prepared = _latest[kind] = self._look_up(kind, arguments)
            addresses = list(leading)
            for position in prepared.specs:
                addresses[position] = leading[position].data_ptr()
        run, cuda_index, disjoint, specs, _ = prepared

        for output, other, before, after in disjoint:
            distance = addresses[other] - addresses[output]
            if before < distance < after and views_overlap(specs[output], specs[other], distance):
                raise ValueError(
                    f"{specs[output].name} overlaps {specs[other].name}; expected separate memory"
                )
        given = addresses if getattr(run, "takes_addresses", False) else leading
        if cuda_index is None or cuda_index == _current_cuda_index():
            run(*given)
        else:
            with torch.cuda.device(cuda_index):
                run(*given)

    def _look_up(self, kind: _Kind, arguments: tuple[Any, ...]) -> _Prepared:
        try:
            key = kind, layout_key(arguments[: self._first_float], self._may_share)
        except AttributeError:
            self._check_tensors(arguments)
            raise
        prepared = _prepared.get(key)
        if prepared is None:
            if len(_prepared) >= _MOST_PREPARED:
                forget_prepared()
            prepared = _prepared[key] = self._check_and_prepare(arguments)
        return prepared

    def _check_and_prepare(self, arguments: tuple[Any, ...]) -> _Prepared:
        self._check_tensors(arguments)
        tensors, options = arguments[: self._first_float], arguments[self._first_option :]
        specs: dict[int, Spec] = {}
        outputs = []
        for position, (parameter, tensor) in enumerate(zip(self._tensors, tensors, strict=True)):
            if tensor is None:
                continue
            if tensor.device != tensors[0].device:
                raise ValueError(
                    f"{parameter.name} is on {tensor.device}; "
                    f"expected {tensors[0].device}, where {self._tensor_names[0]} is"
                )
            layout = (tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() & 15)
            spec = Spec(parameter.name, *layout)
            specs[position] = spec
            if parameter.is_write:
                if overlaps_itself(spec):
                    raise ValueError(
                        f"{spec.name} has strides {list(spec.strides)} for shape "
                        f"{list(spec.shape)}; expected an output whose elements do not overlap"
                    )
                outputs.append(position)

        device, pair = tensors[0].device, self._may_share
        run = self._prepare(
            hardware_for(device),
            **{name: specs.get(position) for position, name in enumerate(self._tensor_names)},
            **dict(zip(self._option_names, options, strict=True)),
            **({"same_start": start_together(tensors, pair)} if pair else {}),
        )
        disjoint = [
            (output, other, -spec.extent, specs[output].extent)
            for output in outputs
            for other, spec in specs.items()
            if other not in outputs or other < output
        ]
        cuda_index = device.index if device.type == "cuda" else None
        return _Prepared(run, cuda_index, disjoint, specs, LayoutTest(tensors, pair))
