"""A cache for transformers whose keys and values are what a paged cache would give back."""

from typing import Any

import torch
from transformers import DynamicCache

from paged_decode_attn._runtime.fp8_reference import decode_nvfp4, round_to_fp8, round_to_nvfp4

STORAGES = {
    "bf16": lambda rows: rows,
    "e4m3": lambda rows: round_to_fp8(rows, torch.float8_e4m3fn),
    "nvfp4": lambda rows: decode_nvfp4(*round_to_nvfp4(rows)),
}


class RoundedCache(DynamicCache):
    """`storage` is one of `STORAGES`. The scales are 1, as an engine's are by default."""

    def __init__(self, storage: str) -> None:
        super().__init__()
        self._round = STORAGES[storage]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        stored = (self._round(rows.bfloat16()).to(rows.dtype) for rows in (keys, values))
        return super().update(*stored, *args, **kwargs)
