"""Starts the copies of a tile's stored rows: in boxes where it may, and else key by key."""

from typing import Any, NamedTuple

from ...._runtime.device.formats import row_offsets
from ...kernels.masks import Span, in_span
from ...kernels.pool import page_ids
from .boxes import copy_boxes
from .buffers import Landing
from .gluon import (
    arrive_after_copies,
    constexpr_function,
    gl,
    group_barrier,
    jit,
    mbarrier,
    start_copy,
)
from .rings import Ring, channels_of

_KEY_A_THREAD = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [4, 1], [1, 0]))


class Feed(NamedTuple):
    """A KV head's keys or its values, and where they go."""

    ring: Ring
    landing: Landing
    cache: Any
    scales: Any
    boxes: Any


class Pages(NamedTuple):
    """Where a task's keys and values lie."""

    table: Any
    pool_size: Any
    poison: Any
    kv_head: Any
    span: Span  # what may be read; all else arrives as zeros


@constexpr_function
def in_lines(line_bytes: int, element_bytes: int) -> Any:
    """Each thread has 16 bytes of a line."""
    threads = line_bytes // 16
    return gl.BlockedLayout([1, 16 // element_bytes], [32 // threads, threads], [4, 1], [1, 0])


@constexpr_function
def _stage_bytes(parts: Any) -> int:
    return sum(p.shape[1] * p.shape[2] * p.element_ty.primitive_bitwidth // 8 for p in parts.types)


@jit
def _tile_keys(W: gl.constexpr) -> gl.tensor:
    return gl.arange(0, W.tiling.keys, gl.SliceLayout(1, _KEY_A_THREAD))


@jit
def look_up(
    pages: Pages, first: gl.tensor, BOX_ROWS: gl.constexpr, P: gl.constexpr, W: gl.constexpr
) -> gl.tuple:
    """A tile's page ids: one for each box, or else a tensor with each key's."""
    if BOX_ROWS:
        ids = ()
        for box in gl.static_range(W.tiling.keys // BOX_ROWS):
            ids += (page_ids(pages.table, first + box * BOX_ROWS, pages.span.end, P, ""),)
    else:
        ids = (page_ids(pages.table, first + _tile_keys(W), pages.span.end, P, ""),)
    return ids


@jit
def _starts(cache, pages: Pages, ids: gl.tensor, keys: gl.tensor, F: gl.constexpr) -> gl.tensor:
    starts = cache + row_offsets(ids.to(gl.uint32), keys.to(gl.uint32) % F.page_size, F)
    return gl.where(ids < pages.pool_size.to(ids.dtype), starts, pages.poison.to(cache.dtype))


@jit
def _copy_scales(
    feed: Feed, stage: gl.tensor, pages: Pages, ids: gl.tensor, first: gl.tensor,
    LANE: gl.constexpr, P: gl.constexpr, W: gl.constexpr,
) -> None:  # fmt: skip
    F: gl.constexpr = LANE.stored.block_scales
    scales, keys = feed.landing.scales[0].index(stage), _tile_keys(W)
    starts = _starts(feed.scales, pages, ids, first + keys, F).to(gl.pointer_type(gl.int32))
    words = gl.arange(0, scales.shape[1], gl.SliceLayout(0, _KEY_A_THREAD))[None, :]
    live = in_span(pages.span, first, keys, P)[:, None] & (words < F.channels // 4)
    start_copy(scales, starts[:, None] + words, live)


@jit
def _copy_keys(
    feed: Feed, stage: gl.tensor, pages: Pages, ids: gl.tensor, first: gl.tensor,
    LANE: gl.constexpr, P: gl.constexpr, W: gl.constexpr,
) -> None:  # fmt: skip
    """Each thread finds one key, and tells those that copy it."""
    F: gl.constexpr = LANE.stored
    ROWS: gl.constexpr = gl.SliceLayout(1, in_lines(LANE.line_bytes, F.element.bytes))
    END: gl.constexpr = F.channels // (2 if F.layout == "nvfp4" else 1)
    starts = gl.convert_layout(_starts(feed.cache, pages, ids, first + _tile_keys(W), F), ROWS)
    live, parts = (
        in_span(pages.span, first, gl.arange(0, W.tiling.keys, ROWS), P),
        feed.landing.parts,
    )
    for part in gl.static_range(len(parts)):
        rows = starts.to(gl.pointer_type(parts[part].dtype))
        pointers, mask = channels_of(
            rows, live, part * parts[0].shape[2], parts[part].shape[2], END
        )
        start_copy(parts[part].index(stage), pointers, mask)


@jit
def request(
    feed: Feed, stage: gl.tensor, pages: Pages, ids: gl.tuple, first: gl.tensor,
    LANE: gl.constexpr, P: gl.constexpr, W: gl.constexpr,
) -> None:  # fmt: skip
    """The landing's barrier tells when the tile from key `first` on has come."""
    SCALED: gl.constexpr = LANE.stored.layout == "nvfp4"
    full, parts, by_key = feed.landing.full.index(stage), feed.landing.parts, ids[0]
    if LANE.box_rows:
        # A box would bring the NaN beside a row's keys, and zeros for a bad page.
        whole = (first >= pages.span.begin) & (first + W.tiling.keys <= pages.span.end)
        by_key, places = _tile_keys(W).to(ids[0].dtype), ()
        for box in gl.static_range(len(ids)):
            whole &= ids[box] < pages.pool_size.to(ids[box].dtype)
            by_key = gl.where(_tile_keys(W) // LANE.box_rows == box, ids[box], by_key)
            in_page = (first + box * LANE.box_rows).to(gl.uint32) % LANE.stored.page_size
            places += ((ids[box].to(gl.int32), in_page.to(gl.int32)),)
    if SCALED:
        _copy_scales(feed, stage, pages, by_key, first, LANE, P, W)
    if not LANE.box_rows:
        _copy_keys(feed, stage, pages, by_key, first, LANE, P, W)
        arrive_after_copies(full, increment_count=False)
    elif whole:
        if SCALED:
            arrive_after_copies(full)
            group_barrier()
        mbarrier.expect(full, _stage_bytes(parts.type))
        for part in gl.static_range(len(parts)):
            copy_boxes(
                parts[part],
                feed.boxes,
                full,
                stage,
                places,
                pages.kv_head,
                part * parts[0].shape[2],
            )
    else:
        _copy_keys(feed, stage, pages, by_key, first, LANE, P, W)
        arrive_after_copies(full)
        group_barrier()
        mbarrier.arrive(full)
