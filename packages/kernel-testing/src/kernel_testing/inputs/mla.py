"""MLA inputs, laid out as a real layer leaves them."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..memory import Device


class MlaDims(NamedTuple):
    heads: int
    latent: int
    nope: int
    rope: int
    value: int


MODELS = {
    "DeepSeek V3": MlaDims(128, 512, 128, 64, 128),
    "Kimi, 64 heads": MlaDims(64, 512, 128, 64, 128),
    "Kimi, 96 heads": MlaDims(96, 512, 128, 64, 128),
    "GLM-4.7-Flash": MlaDims(20, 512, 192, 64, 256),
    "GLM-5": MlaDims(64, 512, 192, 64, 256),
    "GLM-5.3-Flash": MlaDims(64, 512, 256, 0, 256),
    "MiniCPM3": MlaDims(40, 256, 64, 32, 64),
    "Mistral Small 4": MlaDims(32, 256, 64, 64, 128),
}


def make_latents(
    tokens: int, dims: MlaDims, device: Device, dtype: torch.dtype = torch.bfloat16
) -> tuple[torch.Tensor, torch.Tensor]:
    """`(latent, k_pe)`, two slices of one projection."""
    joint = torch.randn(tokens, dims.latent + dims.rope, dtype=dtype, device=device)
    return joint[:, : dims.latent], joint[:, dims.latent :]


def make_pack_inputs(
    tokens: int, dims: MlaDims, device: Device, dtype: torch.dtype = torch.bfloat16
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`(k_nope, k_pe, v)`, with the first and the last as halves of one projection."""
    joint = torch.randn(tokens, dims.heads, dims.nope + dims.value, dtype=dtype, device=device)
    _, k_pe = make_latents(tokens, dims, device, dtype)
    return joint[..., : dims.nope], k_pe, joint[..., dims.nope :]


class Paging(NamedTuple):
    pages: int
    block_table: torch.Tensor
    cu_seqlens: torch.Tensor
    slots: torch.Tensor  # of the sequences' tokens, end to end


def make_paging(lengths: Sequence[int], page_size: int, device: Device) -> Paging:
    """Shuffled pages, with a wild id in every unused slot of the table."""
    counts = [math.ceil(length / page_size) for length in lengths]
    pages = sum(counts) + 1
    table = torch.full((len(lengths), max(counts) + 1), 2**31 - 1, dtype=torch.int32)
    slots = []
    for row, ids in enumerate(torch.randperm(pages)[:-1].split(counts)):
        table[row, : len(ids)] = ids
        slots.append((ids[:, None] * page_size + torch.arange(page_size)).flatten()[: lengths[row]])
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return Paging(pages, table.to(device), bounds.to(device), torch.cat(slots).to(device))
