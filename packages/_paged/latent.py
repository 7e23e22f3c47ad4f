"""MLA's arguments as those of the usual attention, whose one KV head holds its values in its keys."""

import torch

from .._runtime.arguments import Scale, require_choice, require_tensor
from .._runtime.formats import LAYOUTS, TILED_LATENT, TILED_ROWS
from .._runtime.operator import require_memory
from .._runtime.spec import FP8_DTYPES
from .checks import LATENTS, NO_KEY, WIDEST_ROPE

Tensor = torch.Tensor
LatentQuery = Tensor | tuple[Tensor, Tensor]
_E4M3 = torch.float8_e4m3fn


def latent_views(
    query: LatentQuery, cache: Tensor, layout: str, scale: Scale | None
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The query, its rope if that stays apart, the keys and the values."""
    require_tensor("cache", cache, 3)
    require_choice("layout", layout, LAYOUTS)
    require_memory("cache", cache)
    if cache.dtype == torch.uint8:
        cache = cache.view(_E4M3)
    main, rope = _parts(query)
    row = cache.shape[2]
    if layout == "tiled":
        _require_tiled(cache, scale)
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


def _require_tiled(cache: Tensor, scale: Scale | None) -> None:
    if cache.dtype != _E4M3:
        raise TypeError(f'cache has dtype {cache.dtype}; the "tiled" layout expects uint8 or e4m3')
    if cache.shape[2] not in TILED_ROWS:
        raise ValueError(
            f'cache has rows of {cache.shape[2]} bytes; the "tiled" layout expects 656 or 528'
        )
    if scale is not None:
        raise ValueError('cache_scale was given; expected None, as the "tiled" layout has its own')


def as_paged(
    keys: Tensor, values: Tensor, slots: Tensor, counts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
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
