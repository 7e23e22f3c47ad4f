"""Inputs of MLA's attention, dense and sparse, with NaN in all unused memory."""

from collections.abc import Sequence
from typing import Any

import torch

from ..memory import Device
from .paged import PagedInputs, make_paged_inputs

STORAGES = ("16-bit", "e4m3", "e5m2", "tiled")
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def make_latent_inputs(
    lengths: Sequence[int],
    device: Device,
    *,
    storage: str = "16-bit",
    latent: int = 512,
    rope: int = 64,
    any_scales: bool = False,
    **shape: Any,
) -> PagedInputs:
    """`latent_tensors` gives the arguments. A tiled row's scales are powers of two, or `any_scales`."""
    shape = {"heads": 16, "page_size": 64, **shape, "head_dim": latent + rope, "value_dim": latent}
    inputs = make_paged_inputs(
        lengths, device, kv_heads=1, layout="mla", cache_dtype=_FP8.get(storage), **shape
    )
    inputs.options["scale"] = (latent + rope) ** -0.5
    if storage == "tiled":
        inputs.key_cache, inputs.options["layout"] = _tiled(inputs.key_cache, any_scales), "tiled"
    return inputs


def latent_tensors(inputs: PagedInputs) -> tuple[torch.Tensor, ...]:
    return inputs.query, inputs.key_cache[:, :, 0], inputs.block_table, inputs.seq_lens


def random_selection(inputs: PagedInputs, topk: int) -> torch.Tensor:
    """For each row, up to `topk` of its slots in any order, with -1 among them if it has fewer."""
    table, page_size = inputs.block_table.long(), inputs.key_cache.shape[1]
    width = max(table.shape[1] * page_size, topk)
    places = torch.arange(width, device=table.device)
    dead = places >= inputs.seq_lens[:, None]
    chosen = (torch.rand(dead.shape, device=table.device) + dead).argsort(1)[:, :topk]
    chosen = chosen[:, torch.randperm(topk, device=table.device)]
    ids = table.gather(1, (chosen // page_size).clamp(max=table.shape[1] - 1))
    slots = (ids * page_size + chosen % page_size).masked_fill(dead.gather(1, chosen), -1)
    return slots.to(inputs.block_table.dtype)


def _tiled(rows: torch.Tensor, any_scales: bool) -> torch.Tensor:
    tiles = rows[..., :512].float().unflatten(-1, (4, 128))
    scales = tiles.abs().amax(-1) / 448 * (1 + 7 * torch.rand(tiles.shape[:-1], device=rows.device))
    if not any_scales:
        scales = scales.log2().ceil().exp2()
    encoded = (tiles / scales[..., None]).to(torch.float8_e4m3fn).flatten(-2)
    fields = (encoded, scales, rows[..., 512:].bfloat16())
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)
