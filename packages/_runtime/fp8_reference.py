"""FP8 rounding and decoding in plain PyTorch."""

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


def scale_by_head(scale: float | torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """An fp32 column that broadcasts over `[..., heads, channels]`.

    Always a tensor, because ATen divides by a Python float through its reciprocal.
    """
    if isinstance(scale, torch.Tensor):
        return scale.reshape(-1, 1)
    return torch.full((1, 1), 1.0 if scale is None else scale, dtype=torch.float32, device=device)
