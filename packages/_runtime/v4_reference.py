"""The rows of `v4_formats` in plain PyTorch."""

import torch
from torch.nn import functional

from .fp8_reference import decode_nvfp4, round_to_fp8, round_to_nvfp4
from .v4_formats import SMALLEST_MAXIMUM, V4_ROWS

Tensor = torch.Tensor
_E4M3 = torch.float8_e4m3fn
_BIAS, _NAN = 127, 255  # of UE8M0


def v4_fields(cache: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Views of the data's and of the scales' bytes. All three are `[pages, page_size, bytes]`."""
    row, cache = V4_ROWS[layout], cache.view(torch.uint8)
    if not row.scales_apart:
        return cache[..., : row.data_bytes], cache[..., row.data_bytes :]
    pages, size, _ = cache.shape
    whole, edge = cache.view(pages, size * row.row_bytes), size * row.data_bytes
    return whole[:, :edge].unflatten(1, (size, -1)), whole[:, edge:].unflatten(1, (size, -1))


def encode_v4(values: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """The data's and the scales' bytes of rows that lie along the last axis."""
    row = V4_ROWS[layout]
    if row.fp4:
        data, scales = round_to_nvfp4(values)
        return data, scales.view(torch.uint8)
    blocks = values[..., : row.quantised].float().unflatten(-1, (-1, row.block))
    largest = blocks.abs().masked_fill(blocks.isnan(), 0).amax(-1).double()
    # frexp is exact, where log2 may not be at a power of two.
    mantissa, exponent = torch.frexp(largest.clamp(min=SMALLEST_MAXIMUM) / torch.finfo(_E4M3).max)
    scales = (exponent - (mantissa == 0.5).int() + _BIAS).masked_fill(largest.isinf(), _NAN)
    encoded = round_to_fp8(blocks / _powers(scales)[..., None], _E4M3).flatten(-2)
    rope = values[..., row.quantised :].bfloat16().contiguous()
    data = torch.cat((encoded.view(torch.uint8), rope.view(torch.uint8)), -1)
    padding = row.row_bytes - row.data_bytes - scales.shape[-1]
    return data, functional.pad(scales.byte(), (0, padding))


def decode_v4(data: Tensor, scales: Tensor, layout: str) -> Tensor:
    """The fp32 values of rows that lie along the last axis."""
    row = V4_ROWS[layout]
    if row.fp4:
        return decode_nvfp4(data, scales.view(_E4M3))
    scales = scales[..., : row.quantised // row.block]
    powers = _powers(scales).masked_fill(scales == _NAN, torch.nan)
    blocks = data[..., : row.quantised].view(_E4M3).float().unflatten(-1, (-1, row.block))
    rope = data[..., row.quantised :].view(torch.bfloat16).float()
    return torch.cat(((blocks * powers[..., None]).flatten(-2), rope), -1)


def _powers(scales: Tensor) -> Tensor:
    """UE8M0 is fp32's exponent, except that its least value is subnormal there."""
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
