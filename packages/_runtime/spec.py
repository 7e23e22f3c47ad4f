"""A tensor argument without its data, and the checks that need no more than that."""

import math
from typing import NamedTuple

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
INDEX_DTYPES = (torch.int32, torch.int64)
LEADING_AXES = 4


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # bytes past a multiple of 16
    origin: str | None = None  # the call's first tensor of this dtype and rank at this address

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    @property
    def extent(self) -> int:
        """Bytes from the first element's start to the last one's end."""
        if self.empty:
            return 0
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        steps = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return all(
            n <= 1 or a == b for n, a, b in zip(self.shape, self.strides, steps, strict=True)
        )

    def stride(self, axis: int) -> int:
        """Zero for an axis of one element: its stride is arbitrary and must not cause a compile."""
        return self.strides[axis] if self.shape[axis] > 1 else 0

    def rows_aligned(self, alignment: int) -> bool:
        """Whether each row starts at a multiple of `alignment` bytes, which is at most 16."""
        steps = (self.stride(axis) * self.dtype.itemsize for axis in range(len(self.shape) - 1))
        return all(offset % alignment == 0 for offset in (self.misalignment, *steps))

    def leading_sizes(self, axes: range) -> dict[str, int]:
        """The sizes of `axes`, as the kernel arguments that `strided.row_offset` takes."""
        sizes = (1,) * (LEADING_AXES - len(axes)) + tuple(self.shape[axis] for axis in axes)
        return {f"size_{axis}": sizes[axis] for axis in range(1, LEADING_AXES)}

    def leading_strides(self, axes: range) -> tuple[int, ...]:
        return (0,) * (LEADING_AXES - len(axes)) + tuple(map(self.stride, axes))

    def require_dtype(self, *allowed: torch.dtype) -> None:
        if self.dtype not in allowed:
            expected = " or ".join(map(str, allowed))
            raise TypeError(f"{self.name} has dtype {self.dtype}; expected {expected}")

    def require_shape(self, *forms: tuple[int | str, ...]) -> None:
        """The shape must fit one of `forms`, in which a string names an axis of any size."""
        for form in forms:
            if len(form) == len(self.shape) and all(
                isinstance(want, str) or want == size
                for want, size in zip(form, self.shape, strict=True)
            ):
                return
        expected = " or ".join(f"[{', '.join(map(str, form))}]" for form in forms)
        raise ValueError(f"{self.name} has shape {list(self.shape)}; expected {expected}")

    def require_rows(self, dtypes: tuple[torch.dtype, ...], *forms: tuple[int | str, ...]) -> None:
        """Dtype, shape and a unit last stride: what a kernel needs to move whole rows."""
        self.require_dtype(*dtypes)
        self.require_shape(*forms)
        if not self.empty and self.shape[-1] > 1 and self.strides[-1] != 1:
            raise ValueError(f"{self.name} has a last stride of {self.strides[-1]}; expected 1")


def last_stride(spec: Spec | None) -> int:
    """The step along an optional vector; zero repeats a scalar."""
    return spec.stride(-1) if spec and spec.shape else 0
