"""Buffers that expose unwritten outputs, stray writes and 32-bit offsets."""

import math
from collections.abc import Sequence

import torch

Device = torch.device | str
# All ones is NaN in every float format and -1 in every signed integer.
_POISON = 0xFF
_BAND_BYTES = 4096


def poisoned(shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    return torch.full((size,), _POISON, dtype=torch.uint8, device=device).view(dtype).view(*shape)


class Guarded:
    """A poisoned `tensor` between guard bands, with `row_gap` more guard elements after each row."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: Device, *, row_gap: int = 0
    ) -> None:
        self._padded = (*shape[:-1], shape[-1] + row_gap)
        self._width = shape[-1]
        self._band = _BAND_BYTES // dtype.itemsize
        self._whole = poisoned([math.prod(self._padded) + 2 * self._band], dtype, device)
        self.tensor = self._inside(self._whole)

    def _inside(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self._band : -self._band].view(self._padded)[..., : self._width]

    def assert_intact(self) -> None:
        raw = self._whole.view(torch.uint8).view(self._whole.numel(), -1)
        changed = (raw != _POISON).any(dim=1)
        self._inside(changed).fill_(False)
        if changed.any():
            offsets = (changed.nonzero()[:, 0] - self._band).tolist()
            raise AssertionError(
                f"{len(offsets)} guard elements were written, first at offsets {offsets[:5]}"
            )


def sparse_view(values: torch.Tensor, first_stride: int) -> torch.Tensor:
    """`values` with a huge first stride. On a CPU the gaps are never touched, so they are free."""
    strides = (first_stride, *values.contiguous().stride()[1:])
    view = torch.empty_strided(values.shape, strides, dtype=values.dtype, device=values.device)
    return view.copy_(values)


def every_value(dtype: torch.dtype, device: Device) -> torch.Tensor:
    """Each bit pattern of an 8-bit or 16-bit format."""
    half = 1 << (8 * dtype.itemsize - 1)
    integers = torch.int8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(-half, half, device=device).to(integers).view(dtype)
