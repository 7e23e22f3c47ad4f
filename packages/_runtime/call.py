"""How an op declares its arguments: as the fields of one dataclass.

| Annotation | The argument is |
| --- | --- |
| `T` | a tensor that is read |
| `Written[T]` | a tensor that is written |
| `float` | a number that reaches the kernels at each call, and that no plan may depend on |
| `bool`, `int`, `str`, `torch.dtype` | an option, which chooses the plan |

Tensors and options may add `| None`. `T` is `torch.Tensor` in a call, and `Spec` in its planning.
"""

import dataclasses
import functools
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")
Written = Annotated[T, "written"]
Getter = Callable[[Any], tuple[Any, ...]]
_SCHEMA_TYPES = {
    T: "Tensor",
    Written: "Tensor",
    float: "float",
    bool: "bool",
    int: "SymInt",
    str: "str",
    torch.dtype: "ScalarType",
}


class Call(Generic[T]):
    __slots__ = ("scratch",)
    scratch: torch.Tensor  # set while the steps of a plan that has scratch run on the host


class Parameter(NamedTuple):
    name: str
    schema_type: str
    optional: bool
    written: bool

    @property
    def schema(self) -> str:
        alias = f"({self.name}!)" if self.written else ""
        return f"{self.schema_type}{alias}{'?' if self.optional else ''} {self.name}"


class Declaration:
    def __init__(self, call_type: Any) -> None:
        parameters = [_parameter(field) for field in dataclasses.fields(call_type)]
        self.type, self.names = call_type, [parameter.name for parameter in parameters]
        self.schema = ", ".join(parameter.schema for parameter in parameters)
        self.tensors = [p for p in parameters if p.schema_type == "Tensor"]
        self.floats = [p.name for p in parameters if p.schema_type == "float"]
        self.options = [p.name for p in parameters if p.schema_type not in ("Tensor", "float")]


def _parameter(field: Any) -> Parameter:
    optional = type(None) in typing.get_args(field.type)
    annotation = typing.get_args(field.type)[0] if optional else field.type
    if annotation not in _SCHEMA_TYPES or (optional and annotation is float):
        raise TypeError(f"{field.name} is a {field.type}, which an op cannot take")
    return Parameter(field.name, _SCHEMA_TYPES[annotation], optional, annotation == Written)


def changed(call: Any, kind: type | None = None, /, **changes: Any) -> Any:
    """`dataclasses.replace` at a tenth of its host time. `kind` may be a subclass of the call's."""
    own: Any = type(call)
    copy = (kind or own)(*_fields_of(own)(call))
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


@functools.cache
def _fields_of(call_type: Any) -> Getter:
    return attributes([field.name for field in dataclasses.fields(call_type)])


def gradient_error(name: str) -> ValueError:
    return ValueError(
        f"{name} requires a gradient, but this op has no backward; "
        "expected a detached tensor or a call under torch.no_grad()"
    )


def attributes(names: Sequence[str]) -> Getter:
    return _tuple_getter(operator.attrgetter, names)


def items(keys: Sequence[Any]) -> Getter:
    return _tuple_getter(operator.itemgetter, keys)


def _tuple_getter(getter: Any, keys: Sequence[Any]) -> Getter:
    """`operator`'s getters are quick, but give a tuple only for two keys or more."""
    if len(keys) > 1:
        return getter(*keys)
    if not keys:
        return lambda _: ()
    single = getter(*keys)
    return lambda source: (single(source),)
