"""The rows of DeepSeek V4 and V4.1. These are stored formats, which no release may change.

A row has 512 channels, of which the last 64 are the rope, and is its own value. `device/v4.py` has
the load and the store, and `v4_reference.py` the same in PyTorch.
"""

from typing import NamedTuple

import torch

from .spec import Spec

V4_CHANNELS, V4_ROPE = 512, 64
SMALLEST_MAXIMUM = 1e-4  # of a block with a power of two for its scale


class V4Row(NamedTuple):
    row_bytes: int
    data_bytes: int  # the rest are the scales
    quantised: int  # channels; the others are bf16
    block: int  # the channels that share a scale
    fp4: bool  # e2m1 with e4m3 scales, and not e4m3 with UE8M0 scales
    scales_apart: bool  # a page holds all its rows' data, and then all their scales


V4_ROWS = {
    "v4": V4Row(584, 576, V4_CHANNELS - V4_ROPE, 64, fp4=False, scales_apart=True),
    "v4.1": V4Row(528, 512, V4_CHANNELS, 32, fp4=False, scales_apart=False),
    "v4.1-fp4": V4Row(288, 256, V4_CHANNELS, 16, fp4=True, scales_apart=False),
}


def data_rows(cache: Spec, layout: str) -> Spec:
    """With the strides at which a cache's rows start, whatever its layout."""
    if layout in V4_ROWS and V4_ROWS[layout].scales_apart:
        page_stride, _, *inner = cache.strides
        return cache._replace(strides=(page_stride, V4_ROWS[layout].data_bytes, *inner))
    return cache


def require_v4(cache: Spec, layout: str, *axes: int | str) -> None:
    """`axes` are those before the row."""
    row = V4_ROWS[layout]
    cache.require_dtype(torch.uint8, torch.float8_e4m3fn)
    if cache.shape and cache.shape[-1] != row.row_bytes:
        raise ValueError(
            f"{cache.name} has rows of {cache.shape[-1]} bytes; "
            f'the "{layout}" layout expects {row.row_bytes}'
        )
    cache.require_rows((cache.dtype,), (*axes, row.row_bytes))
    if cache.shape[1] == 0:
        raise ValueError(f"{cache.name} has a page size of 0; expected 1 or more")
    if row.scales_apart and cache.shape[1] > 1 and cache.strides[1] != row.row_bytes:
        raise ValueError(
            f"{cache.name} has {cache.stride(1)} bytes between a page's rows; "
            f'expected {row.row_bytes}, because the "{layout}" layout uses a page as a whole'
        )
    if not cache.rows_aligned(4):
        raise ValueError(
            f"{cache.name} has rows that start between multiples of 4 bytes; "
            f'the "{layout}" layout expects aligned rows'
        )
