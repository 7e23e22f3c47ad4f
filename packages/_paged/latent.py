"""MLA's arguments as those of the usual attention, whose one KV head holds its values in its keys."""

import torch

from .._runtime.arguments import Scale, require_choice, require_tensor
from .._runtime.formats import TILED_LATENT, TILED_ROWS
from .._runtime.fp8_reference import decode_tiled
from .._runtime.operator import require_memory
from .._runtime.spec import FP8_DTYPES
from .._runtime.v4_formats import V4_CHANNELS, V4_ROWS
from .._runtime.v4_reference import decode_v4, v4_fields
from .checks import LATENTS, NO_KEY, WIDEST_ROPE

Tensor = torch.Tensor
LatentQuery = Tensor | tuple[Tensor, Tensor]
Paged = tuple[Tensor, Tensor, Tensor, Tensor]  # keys, values, a table and lengths
_E4M3 = torch.float8_e4m3fn
# The layouts of a main cache, each with those that its extra cache may have.
SPARSE_LAYOUTS = {"flat": (), "tiled": (), "v4": ("v4",), "v4.1": ("v4.1", "v4.1-fp4")}
DENSE_LAYOUTS = ("flat", "tiled")


def latent_views(
    query: LatentQuery, cache: Tensor, layout: str, scale: Scale | None
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The query, its rope if that stays apart, the keys and the values."""
    require_tensor("cache", cache, 3)
    require_choice("layout", layout, SPARSE_LAYOUTS)
    require_memory("cache", cache)
    if cache.dtype == torch.uint8:
        cache = cache.view(_E4M3)
    main, rope = _parts(query)
    row = cache.shape[2]
    if main.dtype in FP8_DTYPES:
        raise TypeError(f"query has dtype {main.dtype}; MLA expects bf16 or fp16")
    if layout != "flat":
        _require_scaled(cache, layout, scale)
        if layout in V4_ROWS and rope is not None:
            raise ValueError(f'query has two parts; the "{layout}" layout expects one, of 512')
        latent = TILED_LATENT
    else:
        if cache.dtype not in FP8_DTYPES and main.dtype not in (cache.dtype, torch.float64):
            raise TypeError(f"cache has dtype {cache.dtype}; expected FP8 or {main.dtype}")
        latent = LATENTS[1] if row >= LATENTS[1] else LATENTS[0]
        if row % 8 or not latent <= row <= latent + WIDEST_ROPE:
            raise ValueError(
                f"cache has rows of {row} values; expected a latent of 256 or 512, "
                f"and a rope of a multiple of 8 up to {WIDEST_ROPE}"
            )
    keys = cache.unsqueeze(2)
    return main, rope, keys, keys.narrow(3, 0, latent)


def _parts(query: LatentQuery) -> tuple[Tensor, Tensor | None]:
    if not isinstance(query, (tuple, list)):
        require_tensor("query", query, 3, 4)
        return query, None
    if len(query) != 2:
        raise ValueError(f"query has {len(query)} parts; expected the latent's and the rope's")
    for part in query:
        require_tensor("query", part, 3, 4)
    return query[0], query[1] if query[1].shape[-1] else None


def _require_scaled(cache: Tensor, layout: str, scale: Scale | None) -> None:
    name, sizes = f'the "{layout}" layout', TILED_ROWS if layout == "tiled" else V4_ROWS[layout][:1]
    if cache.dtype != _E4M3:
        raise TypeError(f"cache has dtype {cache.dtype}; {name} expects uint8 or e4m3")
    if cache.shape[2] not in sizes:
        expected = " or ".join([str(size) for size in sizes])
        raise ValueError(f"cache has rows of {cache.shape[2]} bytes; {name} expects {expected}")
    if scale is not None:
        raise ValueError(f"cache_scale was given; expected None, as {name} has its own")


def decoded(keys: Tensor, values: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """For the reference: the caches as numbers, if their rows hold their own scales."""
    if layout == "tiled":
        keys = decode_tiled(keys)
        return keys, keys[..., :TILED_LATENT]
    if layout in V4_ROWS:
        keys = decode_v4(*v4_fields(keys[:, :, 0], layout), layout)[:, :, None]
        return keys, keys[..., :V4_CHANNELS]
    return keys, values


def as_paged(keys: Tensor, values: Tensor, slots: Tensor, counts: Tensor | None) -> Paged:
    """For the reference: a sparse selection as caches, a table and lengths, with pages of one key."""
    width, listed = slots.shape[1], slots != NO_KEY
    if counts is not None:
        listed &= torch.arange(width, device=slots.device) < counts[:, None]
    lengths = listed.sum(1)
    if counts is not None:
        lengths = torch.where(counts > width, counts, lengths)
    table = slots.gather(1, (~listed).byte().argsort(dim=1, stable=True))
    keys = keys.flatten(0, 1)[:, None]
    return keys, keys[..., : values.shape[3]], table, lengths


def joined(main: Paged, extra: Paged) -> Paged:
    """For the reference: two results of `as_paged` as one, in which what was bad stays bad."""
    keys, tables, too_long = torch.cat((main[0], extra[0])), [], main[3] < 0
    for first, (own, _, table, lengths) in ((0, main), (len(main[0]), extra)):
        slots = torch.where((table >= 0) & (table.long() < len(own)), table + first, len(keys))
        unused = torch.arange(table.shape[1], device=table.device) >= lengths[:, None]
        tables.append(slots.masked_fill(unused, NO_KEY))
        too_long |= lengths > table.shape[1]
    slots = torch.cat(tables, 1)
    return as_paged(keys, keys, slots, slots.shape[1] + too_long)


def largest_logits(query: Tensor, paged: Paged) -> Tensor:
    """For the reference: of a scaled query over a result of `as_paged`. No key gives -inf."""
    keys, _, table, lengths = paged
    largest = query.new_full(query.shape[:2], -torch.inf)
    for token, length in enumerate(lengths.tolist()):
        if length > table.shape[1]:
            largest[token] = torch.nan
        elif length:
            largest[token] = (query[token] @ keys[table[token, :length], 0, 0].double().T).amax(1)
    return largest
