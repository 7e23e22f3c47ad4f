"""Inputs of MLA's attention, dense and sparse, with NaN in all unused memory."""

from collections.abc import Sequence
from typing import Any

import torch

from ..memory import Device
from .paged import PagedInputs, make_paged_inputs

STORAGES = ("16-bit", "e4m3", "e5m2", "tiled")
# Of DeepSeek V4's rows: the channels that share a scale, and how many are quantised.
_V4_BLOCKS = {"v4": (64, 448), "v4.1": (32, 512), "v4.1-fp4": (16, 512)}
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
    rope = 0 if storage in _V4_BLOCKS else rope
    shape = {"heads": 16, "page_size": 64, **shape, "head_dim": latent + rope, "value_dim": latent}
    inputs = make_paged_inputs(
        lengths, device, kv_heads=1, layout="mla", cache_dtype=_FP8.get(storage), **shape
    )
    inputs.options["scale"] = (latent + rope) ** -0.5
    if storage == "tiled":
        inputs.key_cache, inputs.options["layout"] = _tiled(inputs.key_cache, any_scales), "tiled"
    elif storage in _V4_BLOCKS:
        inputs.key_cache, inputs.options["layout"] = _v4(inputs.key_cache, storage), storage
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


def _v4(rows: torch.Tensor, layout: str) -> torch.Tensor:
    """With scales that differ between a row's blocks, and "v4"'s pages padded as in the engines."""
    (block, quantised), (pages, size, _, _) = _V4_BLOCKS[layout], rows.shape
    blocks = rows[..., :quantised].float().unflatten(-1, (-1, block))
    spread = torch.rand(blocks.shape[:-1], device=rows.device)
    if layout == "v4.1-fp4":
        data = torch.randint(256, (pages, size, 1, 256), dtype=torch.uint8, device=rows.device)
        scales = (blocks.abs().amax(-1) / 6 * (0.5 + spread)).to(torch.float8_e4m3fn)
        return torch.cat((data, scales.view(torch.uint8)), -1)
    exponents = (blocks.abs().amax(-1).clamp(min=1e-4) / 448 * (1 + 7 * spread)).log2().ceil()
    encoded = (blocks / exponents.exp2()[..., None]).to(torch.float8_e4m3fn).flatten(-2)
    data, scales = encoded.view(torch.uint8), (exponents + 127).nan_to_num(255).byte()
    if layout == "v4.1":
        return torch.cat((data, scales), -1)
    data = torch.cat((data, rows[..., quantised:].bfloat16().contiguous().view(torch.uint8)), -1)
    scales = torch.nn.functional.pad(scales, (0, 1))
    padding = data.new_full((pages, -size * 584 % 576), 255)
    whole = torch.cat((data.flatten(1), scales.flatten(1), padding), 1)
    return whole[:, : size * 584].unflatten(1, (size, 1, 584))
