"""FP8 and NVFP4 rounding and decoding in plain PyTorch."""

import torch

from . import formats


def round_to_fp8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Nearest even, saturating, and the byte 0x7F for any NaN, as the hardware gives."""
    largest = torch.finfo(dtype).max
    # torch's own cast does not saturate in every version.
    encoded = values.float().clamp(-largest, largest).to(dtype).view(torch.uint8)
    return encoded.masked_fill(values.isnan(), 0x7F).view(dtype)


def decode_tiled(rows: torch.Tensor) -> torch.Tensor:
    """The fp32 values of tiled rows, which lie along the last axis."""
    edges = (formats.SCALES_OFFSET, formats.ROPE_OFFSET)
    encoded, scales, rope = rows.view(torch.uint8).tensor_split(edges, -1)
    tiles = encoded.view(torch.float8_e4m3fn).float().unflatten(-1, (-1, formats.TILE))
    latent = (tiles * scales.view(torch.float32)[..., None]).flatten(-2)
    return torch.cat((latent, rope.view(torch.bfloat16).float()), -1)


def round_to_nvfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes and the e4m3 scales of rows that lie along the last axis.

    A block's scale is a sixth of its largest magnitude, and at least e4m3's least. Scales and values
    round to nearest even and saturate. e2m1 has no NaN, so one makes its block's scale NaN.
    """
    blocks = values.float().unflatten(-1, (-1, formats.NVFP4_BLOCK))
    sizes = blocks.abs()
    wanted = sizes.amax(-1) / sizes.new_full((1,), formats.E2M1[-1])
    encoded = round_to_fp8(wanted.clamp(min=formats.SMALLEST_BLOCK_SCALE), torch.float8_e4m3fn)
    scales = encoded.float()[..., None]
    codes = (blocks.signbit() & ~scales.isnan()).byte() << 3
    for below, midpoint in enumerate(formats.E2M1_MIDPOINTS):
        codes += sizes >= midpoint * scales if below % 2 else sizes > midpoint * scales
    even, odd = codes.flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return even | odd << 4, encoded


def decode_nvfp4(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The fp32 values of NVFP4 rows, which lie along the last axis."""
    sizes = torch.tensor(formats.E2M1, dtype=torch.float32, device=rows.device)
    codes = torch.stack((rows & 15, rows >> 4), -1).flatten(-2)
    blocks = torch.cat((sizes, -sizes))[codes.int()].unflatten(-1, (-1, formats.NVFP4_BLOCK))
    return (blocks * scales.float()[..., None]).flatten(-2)


def scale_by_head(scale: float | torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """An fp32 column that broadcasts over `[..., heads, channels]`.

    Always a tensor, because ATen divides by a Python float through its reciprocal.
    """
    if isinstance(scale, torch.Tensor):
        return scale.reshape(-1, 1)
    return torch.full((1, 1), 1.0 if scale is None else scale, dtype=torch.float32, device=device)
