"""Plain random tensors."""

import torch

from ..memory import Device


def normal(device: Device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=device).to(dtype)
