"""FlashAttention's descales: an FP8 tensor's real value is the stored one times its descale."""

import torch

from .._runtime.arguments import require_tensor
from .._runtime.fp8_reference import round_to_fp8
from .._runtime.spec import FP8_DTYPES
from .rows import token_places

Tensor = torch.Tensor


def descale(name: str, given: Tensor | None, shape: tuple[int, int], of: Tensor) -> Tensor | None:
    """`[rows, Hkv]`, or `[Hkv]` where all rows share it. A 16-bit tensor has none."""
    if given is None:
        return None
    require_tensor(name, given)
    if given.shape != shape:
        raise ValueError(f"{name} has shape {list(given.shape)}; expected {list(shape)}")
    if of.dtype not in FP8_DTYPES:
        return None
    return given[0] if len(given) == 1 or (len(given) and given.stride(0) == 0) else given


def scaled(heads: Tensor, scales: Tensor, bounds: Tensor | None, divide: bool = False) -> Tensor:
    """In fp32, by each row's and KV head's scale."""
    if heads.numel() == 0 or len(scales) == 0:
        return heads.float()
    factors = scales if scales.dim() == 1 else scales[token_places(heads, bounds)[0]]
    grouped, factors = heads.float().unflatten(-2, (scales.shape[-1], -1)), factors[..., None, None]
    return (grouped / factors if divide else grouped * factors).flatten(-3, -2)


def for_cache(
    name: str, given: Tensor | None, rows: int, new: Tensor, bounds: Tensor | None, cache: Tensor
) -> tuple[Tensor, Tensor | None]:
    """New keys or values in 16 bits, and what `append_kv` must still divide them by."""
    of_new, of_cache = (descale(name, given, (rows, cache.shape[2]), x) for x in (new, cache))
    if new.dtype in FP8_DTYPES:
        if cache.dtype in FP8_DTYPES:
            return new.bfloat16(), None
        return (new if of_new is None else scaled(new, of_new, bounds)).to(cache.dtype), None
    if of_cache is None or of_cache.dim() == 1:
        return new, of_cache
    return round_to_fp8(scaled(new, of_cache, bounds, divide=True), cache.dtype).to(new.dtype), None
