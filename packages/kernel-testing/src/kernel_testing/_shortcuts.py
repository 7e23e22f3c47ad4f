"""Most of the interpreter's time goes into types, not numbers. Skip that for the usual operations.

A shortcut gives None for what it does not know, which then takes Triton's own path.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_INTEGERS = {np.dtype(np.int32): tl.int32, np.dtype(np.int64): tl.int64}
_NUMBERS = {**_INTEGERS, np.dtype(np.float32): tl.float32}
_BITS = {**_INTEGERS, np.dtype(bool): tl.int1}
_TYPES = {**_NUMBERS, **_BITS}
_STORED = {dtype.name: stored for stored, dtype in _TYPES.items()}
# Each operator's function, and the operands that it is known for.
_OPERATORS: dict[str, tuple[Callable[..., Any], dict[Any, Any]]] = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "floordiv": (lambda x, y: (x - np.fmod(x, y)) // y, _INTEGERS),
    "mod": (np.fmod, _INTEGERS),
    "and": (np.bitwise_and, _BITS),
    "or": (np.bitwise_or, _BITS),
    "lt": (np.less, _NUMBERS),
    "le": (np.less_equal, _NUMBERS),
    "gt": (np.greater, _NUMBERS),
    "ge": (np.greater_equal, _NUMBERS),
    "eq": (np.equal, _NUMBERS),
}
_fields: dict[tuple[Any, ...], dict[str, Any]] = {}


def remember_types() -> None:
    """What follows from a type alone is worked out once."""
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    stored_as = interpreter._get_np_dtype
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    stored: dict[str, Any] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *map(int, shape)
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if "tensor_fields" not in vars(type):
            make_tensor(self, None, type)
            type.tensor_fields = dict(vars(self))
            if type.is_block():
                blocks[(type.scalar.name, *map(int, type.shape))].update(vars(type))
        vars(self).update(type.tensor_fields, handle=handle)

    def numpy_dtype(type: Any) -> Any:
        if type.name not in stored:
            stored[type.name] = stored_as(type)
        return stored[type.name]

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = numpy_dtype


def take_shortcuts(scope: Any) -> None:
    """For the language as the interpreter has patched it, until `scope` is restored."""

    def shorten(owner: Any, name: str, shortcut: Callable[..., Any], count: int) -> None:
        usual = getattr(owner, name)

        def either(*operands: Any, **keywords: Any) -> Any:
            result = None if keywords or len(operands) != count else shortcut(*operands)
            return usual(*operands, **keywords) if result is None else result

        scope.set_attr(owner, name, either)

    for name, (function, known) in _OPERATORS.items():
        shorten(tl.tensor, f"__{name}__", _binary(function, known), 2)
    shorten(tl, "minimum", _binary(np.minimum, _INTEGERS), 2)
    shorten(tl, "maximum", _binary(np.maximum, _INTEGERS), 2)
    shorten(tl, "where", _where, 3)
    shorten(tl.tensor, "to", _cast, 2)


def _binary(function: Callable[..., Any], known: dict[Any, Any]) -> Callable[..., Any]:
    def shortcut(left: Any, right: Any) -> Any:
        if (pair := _operands(left, right, known)) is None:
            return _advance(left, right) if function is np.add else None
        return _result(function(*pair), (left, right))

    return shortcut


def _where(condition: Any, left: Any, right: Any) -> Any:
    chosen, pair = _data(condition), _operands(left, right, _NUMBERS)
    if chosen is None or chosen.dtype != bool or pair is None:
        return None
    return _result(np.where(chosen, *pair), (condition, left, right))


def _cast(value: Any, dtype: Any) -> Any:
    data, stored = _data(value), _STORED.get(getattr(dtype, "name", ""))
    if data is None or data.dtype not in _BITS or stored not in _NUMBERS:
        return None
    return _result(data.astype(stored), (value,))


def _advance(pointers: Any, offsets: Any) -> Any:
    steps = _data(offsets)
    if steps is None or steps.dtype not in _INTEGERS or not pointers.dtype.is_ptr():
        return None
    size = max(pointers.dtype.element_ty.primitive_bitwidth // 8, 1)
    addresses = pointers.handle.data + size * steps.astype(np.uint64)
    return _result(addresses, (pointers, offsets), pointers.dtype)


def _data(value: Any) -> Any:
    """A tensor's array, if numpy has its type."""
    if type(value) is not tl.tensor:
        return None
    data = value.handle.data
    return data if data.dtype is _STORED.get(value.dtype.name) and data.ndim else None


def _operands(left: Any, right: Any, known: dict[Any, Any]) -> tuple[Any, Any] | None:
    """As arrays that numpy promotes as Triton does."""
    first, second = _data(left), _data(right)
    if first is None or first.dtype not in known:
        return None
    if second is not None:
        both_integers = first.dtype in _INTEGERS and second.dtype in _INTEGERS
        return (first, second) if both_integers or first.dtype is second.dtype else None
    number = right.value if type(right) is tl.constexpr else right
    if type(number) is int and first.dtype in _INTEGERS and -(2**31) <= number < 2**31:
        return first, first.dtype.type(number)
    return None


def _result(data: Any, operands: tuple[Any, ...], dtype: Any = None) -> Any:
    dtype, is_block = dtype or _TYPES[data.dtype], data.shape != (1,)
    for operand in operands:  # a scalar's array has one element too
        is_block = is_block or (type(operand) is tl.tensor and operand.type.is_block())
    key = dtype.name, is_block, data.shape
    if key not in _fields:
        whole = tl.block_type(dtype, list(data.shape)) if is_block else dtype
        _fields[key] = vars(tl.tensor(None, whole))
    handle, tensor = object.__new__(TensorHandle), object.__new__(tl.tensor)
    handle.data, handle.dtype, handle.attr = data, dtype, {}
    vars(tensor).update(_fields[key], handle=handle)
    return tensor
