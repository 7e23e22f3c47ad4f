"""A cache as the tensor memory accelerator sees it: `[pages, heads, page_size, row]`."""

import functools
from typing import Any, NamedTuple

import torch

from ..._runtime.launch import Descriptor


class _Memory(NamedTuple):
    """What Triton asks of a tensor. A kept descriptor must not keep a cache alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class PageBoxes(Descriptor):
    """Its block is `(1, 1, rows, channels)`, of at most 128 bytes a row."""

    def describe(self, tensor: torch.Tensor) -> Any:
        return _described(
            tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), self.block
        )


@functools.lru_cache(1024)  # the keys and values of a few models' layers
def _described(
    address: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    block: tuple[int, ...],
) -> Any:
    from .kernels.gluon import TensorDescriptor, gl

    sizes = [shape[axis] for axis in (0, 2, 1, 3)]
    # An axis of one element may have any stride, and the accelerator wants a multiple of 16 bytes.
    steps = [strides[axis] if shape[axis] > 1 else 16 for axis in (0, 2, 1)]
    layout = gl.NVMMASharedLayout(block[-1] * dtype.itemsize, 8 * dtype.itemsize, len(block))
    return TensorDescriptor(_Memory(address, dtype), sizes, [*steps, 1], list(block), layout)
