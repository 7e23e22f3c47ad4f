"""The ops in plain PyTorch, with the same signatures. CPU tensors run these."""

import torch
from torch.nn import functional

from ._cache_checks import validate_positions, validate_sequences
from ._runtime import formats
from ._runtime.arguments import Scale
from ._runtime.fp8_reference import decode_tiled, round_to_fp8, scale_by_head
from ._runtime.slots import validate_slots, write_slots
from ._runtime.v4_formats import V4_ROWS
from ._runtime.v4_reference import decode_v4, encode_v4, v4_fields

Tensor = torch.Tensor
_E4M3 = torch.float8_e4m3fn


def mla_kv_pack_quantize_fp8(
    k_nope: Tensor,
    k_pe: Tensor,
    v: Tensor,
    k_scale_inv: Scale = 1.0,
    v_scale_inv: Scale = 1.0,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
    fp8_dtype: torch.dtype = _E4M3,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    shared = (k_pe[:, None] if k_pe.dim() == 2 else k_pe).expand(-1, k_nope.shape[1], -1)
    keys = pack_query(k_nope, shared, k_scale_inv, out=k_out, fp8_dtype=fp8_dtype)
    return keys, _into(v_out, _quantize(v, v_scale_inv, fp8_dtype))


def pack_query(
    q_nope: Tensor,
    q_pe: Tensor,
    scale_inv: Scale = 1.0,
    *,
    out: Tensor | None = None,
    fp8_dtype: torch.dtype = _E4M3,
) -> Tensor:
    parts = [_quantize(part, scale_inv, fp8_dtype).view(torch.uint8) for part in (q_nope, q_pe)]
    return _into(out, torch.cat(parts, -1).view(fp8_dtype))


def project_pack_fp8(
    latent: Tensor,
    kv_b_weight: Tensor,
    k_pe: Tensor,
    *,
    num_heads: int,
    nope_dim: int,
    k_scale_inv: Scale = 1.0,
    v_scale_inv: Scale = 1.0,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
    fp8_dtype: torch.dtype = _E4M3,
) -> tuple[Tensor, Tensor]:
    projected = functional.linear(latent, kv_b_weight).unflatten(-1, (num_heads, -1))
    k_nope, v = projected[..., :nope_dim], projected[..., nope_dim:]
    return mla_kv_pack_quantize_fp8(
        k_nope, k_pe, v, k_scale_inv, v_scale_inv, k_out, v_out, fp8_dtype
    )


def write_latent_cache(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    *,
    layout: str = "flat",
    scale: Scale = 1.0,
    validate: bool = False,
) -> None:
    if validate:
        validate_slots(slots, cache)
    rope = latent[:, :0] if k_pe is None else k_pe.flatten(1)
    if layout == "flat":
        stored = torch.cat((latent, rope), 1).float() / scale_by_head(scale, latent.device)
        dtype = formats.stored_dtype(cache.dtype)
        rows = round_to_fp8(stored, dtype) if cache.itemsize == 1 else stored.to(dtype)
        write_slots(cache, slots, rows)
        return
    if layout in V4_ROWS:
        new = encode_v4(torch.cat((latent, rope), 1), layout)
        for field, rows in zip(v4_fields(cache, layout), new, strict=True):
            write_slots(field, slots, rows)
        return
    tiles = latent.float().unflatten(1, (-1, formats.TILE))
    largest = tiles.abs().masked_fill(tiles.isnan(), 0).amax(-1)
    wanted = (largest.double() / torch.finfo(_E4M3).max).clamp(min=formats.SMALLEST_TILE_SCALE)
    # frexp is exact, where log2 may not be at a power of two.
    mantissa, _ = torch.frexp(wanted)
    scales = torch.where((mantissa == 0.5) | wanted.isinf(), wanted, wanted / mantissa).float()
    encoded = round_to_fp8(tiles / scales[..., None], _E4M3).flatten(1)
    rope = functional.pad(rope.bfloat16(), (0, formats.TILED_ROPE - rope.shape[1]))
    fields = [field.contiguous().view(torch.uint8) for field in (encoded, scales, rope)]
    write_slots(cache, slots, torch.cat(fields, 1)[:, : cache.shape[2]])


def rotate_and_write_latent(
    q_pe: Tensor,
    latent: Tensor,
    k_pe: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = True,
    layout: str = "flat",
    scale: Scale = 1.0,
    validate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    if validate:
        validate_positions(positions, cos_sin)
        validate_slots(slots, cache)
    known = (positions >= 0) & (positions < len(cos_sin))
    tables = cos_sin[positions * known].float().masked_fill(~known[:, None], torch.nan)
    cos, sin = tables[:, None].chunk(2, -1)

    def rotated(heads: Tensor) -> Tensor:
        axis = -1 if interleaved else -2
        x, y = heads.float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
        return torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2).to(heads.dtype)

    if norm_weight is not None:
        wide = (torch.cat((latent, k_pe.flatten(1)), 1) if layout in V4_ROWS else latent).float()
        normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        latent, rope = (norm_weight * normed.to(latent.dtype)).tensor_split([latent.shape[1]], 1)
        k_pe = rope if layout in V4_ROWS else k_pe
    kept = torch.where(known[: len(slots)], slots, -1)
    rope = rotated(k_pe.flatten(1)[:, None])
    write_latent_cache(latent, rope, cache, kept, layout=layout, scale=scale)
    return _into(out, rotated(q_pe))


def gather_latent_cache(
    cache: Tensor,
    block_table: Tensor,
    cu_seqlens: Tensor,
    total_tokens: int,
    *,
    layout: str = "flat",
    scale: Scale = 1.0,
    starts: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    validate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    if validate:
        validate_sequences(total_tokens, cache, block_table, cu_seqlens, starts)
    pages, page_size, row_bytes = cache.shape
    bounds, tokens = cu_seqlens.long(), torch.arange(total_tokens, device=cache.device)
    owned = (bounds[0] <= tokens) & (tokens < bounds[-1])
    result = (
        torch.where(owned, torch.nan, 0.0)
        .float()[:, None]
        .repeat(1, formats.row_channels(row_bytes, layout))
    )
    if block_table.numel() and pages:
        sequence = (torch.searchsorted(bounds, tokens, right=True) - 1).clamp(
            0, len(block_table) - 1
        )
        position = tokens - bounds[sequence] + (0 if starts is None else starts[sequence])
        column = (position // page_size).clamp(0, block_table.shape[1] - 1)
        page = block_table[sequence, column]
        known = owned & (bounds[sequence] >= 0) & (column == position // page_size)
        known &= (page >= 0) & (page < pages)
        values = _decode_rows(
            cache, (page.clamp(0, pages - 1), position % page_size), layout, scale
        )
        result = torch.where(known[:, None], values, result)
    return result.to(dtype) if out is None else out.copy_(result)


def _decode_rows(cache: Tensor, places: tuple[Tensor, Tensor], layout: str, scale: Scale) -> Tensor:
    if layout in V4_ROWS:
        data, scales = v4_fields(cache, layout)
        return decode_v4(data[places], scales[places], layout)
    rows = cache.view(torch.uint8)[places]
    if layout == "flat":
        stored = rows.view(formats.stored_dtype(cache.dtype))
        return stored.float() * scale_by_head(scale, rows.device)
    return decode_tiled(rows)


def _quantize(values: Tensor, scale_inv: Scale, fp8_dtype: torch.dtype) -> Tensor:
    if values.dtype == fp8_dtype:
        return values
    return round_to_fp8(values.float() * scale_by_head(scale_inv, values.device), fp8_dtype)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result)
