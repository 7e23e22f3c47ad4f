"""Where a tile's keys lie."""

from typing import NamedTuple

from ....._runtime import formats
from ....._runtime.device.dependent_launch import prefetch
from ....._runtime.device.v4 import is_v4, v4_row
from ....kernels.masks import Span, in_span
from ....kernels.pool import Pool, is_listed, key_offsets, page_ids
from ....kernels.selection import (
    Extra,
    has_two_formats,
    is_known,
    joined_ids,
    listed_slots,
    selected,
)
from ....kernels.softmax import MINUS_INFINITY
from ..gluon import gl, jit

_TILED_LATENT, _ROPE_OFFSET = gl.constexpr(formats.TILED_LATENT), gl.constexpr(formats.ROPE_OFFSET)
_LINE_BYTES = gl.constexpr(128)


class Keys(NamedTuple):
    rows: gl.tensor
    scales: gl.tensor  # of V4's rows
    in_extra: gl.tensor
    live: gl.tensor  # whether to read it
    biases: gl.tensor


class KeySource(NamedTuple):
    """Where a task's keys come from."""

    pool: Pool  # whose table is the row's own
    extra: Extra  # or None
    span: Span


@jit
def tile_ids(
    source: KeySource, first: gl.tensor, LAYOUT: gl.constexpr, P: gl.constexpr, W: gl.constexpr
) -> gl.tensor:
    KEYS: gl.constexpr = W.tiling.keys
    keys = first + gl.arange(0, KEYS, LAYOUT)
    if source.extra is None:
        ids = page_ids(source.pool.table, keys, source.span.end, P, "")
    else:
        ids = listed_slots(source.pool.table, source.extra, keys, source.span.end)
    return ids


@jit
def locate(source: KeySource, first: gl.tensor, ids: gl.tensor, P: gl.constexpr) -> Keys:
    FORMAT: gl.constexpr = P.key_format
    pool, span, keys = source.pool, source.span, gl.arange(0, ids.shape[0], ids.type.layout)
    if source.extra is not None:
        ids = joined_ids(pool, source.extra, first + keys, ids)
    wanted, known = in_span(span, first, keys, P), is_known(pool, ids, P)
    if P.sparse:
        wanted &= is_listed(ids)
    if is_v4(FORMAT):
        rows, scales, in_extra = selected(pool, source.extra, ids, P)
    else:
        rows = pool.key_cache + key_offsets(pool, ids, first + keys, FORMAT, P)
        scales, in_extra = rows, known
    biases = gl.where(wanted, gl.where(known, 0.0, float("nan")), MINUS_INFINITY)
    return Keys(rows, scales, in_extra, wanted & known, biases)


@jit
def prefetch_bytes(rows, live: gl.tensor, BYTES: gl.constexpr) -> None:
    """Into the L2. A row's threads share its lines."""
    LAYOUT: gl.constexpr = rows.type.layout.parent
    THREADS: gl.constexpr = LAYOUT.threads_per_warp[1]
    SPREAD: gl.constexpr = gl.BlockedLayout([1, 1], LAYOUT.threads_per_warp, [4, 1], [1, 0])
    starts = gl.convert_layout(rows.to(gl.pointer_type(gl.uint8)), gl.SliceLayout(1, SPREAD))
    live = gl.convert_layout(live, starts.type.layout)
    threads = gl.arange(0, THREADS, gl.SliceLayout(0, SPREAD))[None, :]
    starts = starts[:, None]
    REACH: gl.constexpr = BYTES + _LINE_BYTES - 16  # a row may start anywhere in a line
    for first in gl.static_range(0, REACH, THREADS * _LINE_BYTES):
        steps = first + threads * _LINE_BYTES
        prefetch(starts + gl.minimum(steps, BYTES - 16), live[:, None] & (steps < REACH))


@jit
def prefetch_tile(keys: Keys, P: gl.constexpr) -> None:
    F: gl.constexpr = P.key_format
    if is_v4(F):
        ROW: gl.constexpr = v4_row(F)
        if has_two_formats(P):
            EXTRA_FORMAT: gl.constexpr = P.extra_format
            prefetch_bytes(keys.rows, keys.live & keys.in_extra, v4_row(EXTRA_FORMAT).row_bytes)
            prefetch_bytes(keys.rows, keys.live & ~keys.in_extra, ROW.row_bytes)
        elif ROW.scales_apart:
            prefetch_bytes(keys.rows, keys.live, ROW.data_bytes)
            prefetch(keys.scales, keys.live)
        else:
            prefetch_bytes(keys.rows, keys.live, ROW.row_bytes)
    elif F.layout == "tiled":
        prefetch_bytes(keys.rows, keys.live, _ROPE_OFFSET + 2 * (F.channels - _TILED_LATENT))
    else:
        prefetch_bytes(keys.rows, keys.live, F.channels * F.element.bytes)
