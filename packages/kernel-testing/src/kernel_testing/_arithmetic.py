"""The interpreter keeps bf16 and FP8 as integers and computes on those. Go through fp32 instead."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_TORCH_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_LIBDEVICE = ("exp", "exp2", "log", "log1p", "log2", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos")


def mend() -> None:
    interpreter._convert_float = _convert_float
    builder = InterpreterBuilder
    builder.cast_impl = _cast_through_fp32(builder.cast_impl)
    builder.create_dot = _summing_in_fp64(builder.create_dot)
    for name in ("unary_op", "binary_op", "create_clampf", "create_dot"):
        setattr(builder, name, _widening(getattr(builder, name)))
    builder.binary_op = _labelling_booleans(builder.binary_op)
    builder.create_fma = _widening(_fused_multiply_add)
    builder.create_fneg = lambda self, value: self.unary_op(value, np.negative)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, _minimum)
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, _maximum)
    builder.get_bf16 = lambda self, value: _narrow(self.get_fp32(value))

    plain_argument = interpreter._implicit_cvt

    def float_as_fp32(argument: Any) -> Any:
        if not isinstance(argument, float):
            return plain_argument(argument)
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = float_as_fp32
    plain_sum = interpreter.ReduceOps.sum

    def sum_in_fp32(self: Any, values: Any) -> Any:
        if values.dtype != tl.bfloat16:
            return plain_sum(self, values)
        return plain_sum(self, values.to(tl.float32)).to(tl.bfloat16)

    interpreter.ReduceOps.sum = sum_in_fp32
    plain_extreme = interpreter.ReduceOps.min_max

    def quiet_extreme(self: Any, values: Any, *rest: Any, **keywords: Any) -> Any:
        values = values[0] if isinstance(values, tuple) else values
        quiet = tl.tensor(TensorHandle(_quiet(values.handle.data), values.dtype), values.type)
        return plain_extreme(self, quiet, *rest, **keywords)

    interpreter.ReduceOps.min_max = quiet_extreme
    for name in _LIBDEVICE:
        setattr(libdevice, name, _through_torch(getattr(torch, name)))


def _convert_float(data: Any, source: Any, target: Any, rounding: Any) -> Any:
    raw = torch.from_numpy(np.array(data, order="C").reshape(-1).view(np.uint8))
    values = raw.view(_TORCH_DTYPES[source.name]).double()
    dtype = _TORCH_DTYPES[target.name]
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    converted = values.to(dtype)
    away_from_zero = converted.double().abs() > values.abs()
    bits = converted.view(torch.uint8).numpy().view(f"uint{8 * dtype.itemsize}")
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        bits[away_from_zero.numpy()] -= 1
    if dtype.itemsize == 1:
        bits[values.isnan().numpy()] = 0x7F
    return bits.reshape(np.shape(data))


def _quiet(data: Any) -> Any:
    """The GPU's minimum and maximum skip any NaN, but numpy's skip only quiet ones."""
    return np.where(np.isnan(data), np.nan, data) if data.dtype.kind == "f" else data


def _minimum(left: Any, right: Any) -> Any:
    return np.fmin(_quiet(left), _quiet(right))


def _maximum(left: Any, right: Any) -> Any:
    return np.fmax(_quiet(left), _quiet(right))


def _is_bf16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widen(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value: Any) -> Any:
    return TensorHandle(_convert_float(value.data, tl.float32, tl.bfloat16, None), tl.bfloat16)


def _cast_through_fp32(cast: Callable[..., Any]) -> Callable[..., Any]:
    def mended(builder: Any, value: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _narrow(cast(builder, _widen(value), tl.float32))
        return cast(builder, _widen(value), target)

    return mended


def _widening(operation: Callable[..., Any]) -> Callable[..., Any]:
    def mended(builder: Any, *operands: Any) -> Any:
        if not _is_bf16(operands[0]):
            return operation(builder, *operands)
        result = operation(builder, *map(_widen, operands))
        # A comparison gives booleans, and a dot keeps its fp32 accumulator.
        all_bf16 = all(_is_bf16(x) for x in operands if isinstance(x, TensorHandle))
        return _narrow(result) if all_bf16 and result.data.dtype != bool else result

    return mended


def _summing_in_fp64(dot: Callable[..., Any]) -> Callable[..., Any]:
    """In fp32, BLAS's order shows, and it changes with the CPU and with a tile's other rows."""

    def mended(builder: Any, left: Any, right: Any, start: Any, *rest: Any) -> Any:
        if start.data.dtype != np.float32:
            return dot(builder, left, right, start, *rest)
        wide = TensorHandle(start.data.astype(np.float64), tl.float64)
        total = dot(builder, left, right, wide, *rest).data
        return TensorHandle(total.astype(np.float32), tl.float32)

    return mended


def _labelling_booleans(operation: Callable[..., Any]) -> Callable[..., Any]:
    """A comparison keeps its operands' type, so a broadcast would turn a mask into numbers."""

    def mended(*arguments: Any) -> Any:
        result = operation(*arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    return mended


def _fused_multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    exact = left.data.astype(np.float64) * right.data + addend.data
    return TensorHandle(exact.astype(addend.data.dtype), addend.dtype.scalar)


def _through_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], Any]:
    def mended(value: Any) -> Any:
        result = function(torch.from_numpy(np.array(value.handle.data))).numpy()
        return tl.tensor(TensorHandle(result, value.dtype), value.type)

    return mended


def chained_dot(
    _: Any, left: TensorHandle, right: TensorHandle, start: TensorHandle, *__: Any
) -> TensorHandle:
    rows, columns = (_widen(x).data.astype(np.float64) for x in (left, right))
    total = start.data
    for first in range(0, rows.shape[-1], 16):
        total = total + rows[..., first : first + 16] @ columns[..., first : first + 16, :]
        mantissas, exponents = np.frexp(total)
        total = np.ldexp(np.round(mantissas * 4096) / 4096, exponents)
    return TensorHandle(total.astype(np.float32), tl.float32)
