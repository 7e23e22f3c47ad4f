"""The group of warps that finds tasks, and brings their queries and keys."""

from ....kernels.pool import Pool, page_ids
from ....kernels.queries import QuerySource, query_rows
from ....kernels.runs import next_piece, own_run
from ....kernels.schedule import FEW_ROWS, ROW_BLOCK, key_tiles
from ....kernels.selection import Extra, extra_of, is_known
from ....kernels.tasks import (
    FIELDS,
    Task,
    draw_ticket,
    fields_of,
    place_of,
    read_task,
    task_counts,
)
from ..boxes import copy_boxes
from ..gluon import gl, group_barrier, jit, mbarrier, start_copy
from ..rings import BY_ROWS, EVERYWHERE, GROUP_QUERIES, await_free, channels_of
from .buffers import Buffers, announce_copies
from .keys import Keys, KeySource, locate, prefetch_bytes, prefetch_tile, tile_ids
from .widening import FOR_WIDENING, fetch_tile, widen_tile

_FOR_COPYING = gl.constexpr(gl.SliceLayout(1, BY_ROWS.value))


@jit
def _copy_block(
    target: gl.shared_memory_descriptor, rows, live: gl.tensor, FIRST: gl.constexpr, P: gl.constexpr
) -> None:
    pointers, mask = channels_of(rows, live, FIRST, target.shape[1], P.key_format.channels)
    start_copy(target, pointers, mask)


@jit
def _hand_over(
    buffers: Buffers, served: gl.tensor, source: QuerySource, task: Task, P: gl.constexpr
) -> None:
    """The task and its queries, once the task before has had its last scores."""
    ring, fields = buffers.query_ring, fields_of(task)
    places = gl.arange(0, FIELDS, EVERYWHERE)
    words = gl.zeros([FIELDS], gl.int64, EVERYWHERE)
    for field in gl.static_range(len(fields)):
        words = gl.where(places == field, fields[field].to(gl.int64), words)
    queries = task.first_query + gl.arange(0, GROUP_QUERIES, _FOR_COPYING)
    rows = query_rows(source, task.row_index, task.row, 0, queries, P)
    live = queries < task.row.tokens * P.heads.group
    if served > 0:
        CHANNELS: gl.constexpr = P.heads.main_block if P.rope_apart else P.key_format.channels
        prefetch_bytes(rows[0], live, 2 * CHANNELS)
    await_free(ring, served)
    for part in gl.static_range(len(ring.parts)):
        _copy_block(ring.parts[part].index(0), rows[part], live, part * P.heads.main_block, P)
    buffers.task.store(words)
    announce_copies(ring, served)


@jit
def _copy_rows(
    buffers: Buffers, tile: gl.tensor, keys: Keys, P: gl.constexpr, W: gl.constexpr
) -> None:
    """A tile in 16 bits, key by key."""
    MAIN: gl.constexpr = P.heads.main_block
    for half in gl.static_range(2):
        stage = await_free(buffers.key_rings[half], tile)
        for part in gl.static_range(len(buffers.key_rings[half].parts)):
            target = buffers.key_rings[half].parts[part].index(stage)
            _copy_block(target, keys.rows, keys.live, MAIN if part else half * MAIN // 2, P)
        if half == 0:
            buffers.biases.index(stage).store(keys.biases)
        announce_copies(buffers.key_rings[half], tile, W.run == 1)


@jit
def _copy_whole(buffers: Buffers, tile: gl.tensor, boxes, place: gl.tuple, P: gl.constexpr) -> None:
    """A tile in 16 bits that is a run of one page."""
    MAIN: gl.constexpr = P.heads.main_block
    KEYS: gl.constexpr = buffers.biases.shape[1]
    for half in gl.static_range(2):
        stage = await_free(buffers.key_rings[half], tile)
        full = buffers.key_rings[half].full.index(stage)
        if half == 0:
            buffers.biases.index(stage).store(gl.zeros([KEYS], gl.float32, EVERYWHERE))
            group_barrier()
        mbarrier.expect(full, 2 * KEYS * (MAIN // 2 + (0 if half else P.heads.tail_block)))
        for part in gl.static_range(len(buffers.key_rings[half].parts)):
            target = buffers.key_rings[half].parts[part]
            copy_boxes(target, boxes, full, stage, (place,), 0, MAIN if part else half * MAIN // 2)


@jit
def _copy_task(
    buffers: Buffers,
    source: QuerySource,
    pool: Pool,
    extra: Extra,
    boxes,
    task: Task,
    tile: gl.tensor,
    served: gl.tensor,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tensor:
    """Returns the number of the program's next tile. Ids are loaded a tile ahead."""
    KEYS: gl.constexpr = W.tiling.keys
    span, first, end = task.span, task.span.first, tile + key_tiles(task.span, W)
    table = pool.table + task.row.table_start
    cached = KeySource(Pool(pool.key_cache, pool.key_cache, table, pool.pages), extra, span)
    if P.key_format.element.bytes == 1:
        ids = tile_ids(cached, first, FOR_WIDENING, P, W)
        ahead = tile_ids(cached, first + KEYS, FOR_WIDENING, P, W)
        keys = locate(cached, first, ids, P)
        stored = fetch_tile(keys, P)
        _hand_over(buffers, served, source, task, P)
        for each in range(tile, end):
            first += KEYS
            following = locate(cached, first, ahead, P)
            ahead = tile_ids(cached, first + KEYS, FOR_WIDENING, P, W)
            prefetch_tile(following, P)
            stored, keys = widen_tile(buffers, each, keys, stored, following, P), following
    elif W.run > 1:
        page = page_ids(table, first, span.end, P, "")
        _hand_over(buffers, served, source, task, P)
        for each in range(tile, end):
            following = page_ids(table, first + KEYS, span.end, P, "")
            if (first >= span.begin) & (first + KEYS <= span.end) & is_known(pool, page, P):
                place = page.to(gl.int32), first % P.key_format.page_size
                _copy_whole(buffers, each, boxes, place, P)
            else:
                ids = gl.zeros([KEYS], page.dtype, _FOR_COPYING) + page
                _copy_rows(buffers, each, locate(cached, first, ids, P), P, W)
            first, page = first + KEYS, following
    else:
        ids = tile_ids(cached, first, _FOR_COPYING, P, W)
        if served > 0:
            prefetch_tile(locate(cached, first, ids, P), P)
        _hand_over(buffers, served, source, task, P)
        for each in range(tile, end):
            keys = locate(cached, first, ids, P)
            first += KEYS
            ids = tile_ids(cached, first, _FOR_COPYING, P, W)
            _copy_rows(buffers, each, keys, P, W)
    return end


@jit
def copy_tiles(
    buffers: Buffers,
    source: QuerySource,
    pool: Pool,
    boxes,
    schedule: gl.tuple,
    P: gl.constexpr,
    W: gl.constexpr,
) -> None:
    """`schedule` is a task list, or what `kernels.runs` needs."""
    tile, served = gl.to_tensor(0), gl.to_tensor(0)
    if W.has_task_list:
        counts = task_counts(schedule)
        place = place_of(schedule, counts, gl.program_id(0), P)
        while place >= 0:
            task = read_task(schedule, place, "")
            tile, served = (
                _copy_task(buffers, source, pool, None, boxes, task, tile, served, P, W),
                served + 1,
            )
            place = place_of(schedule, counts, draw_ticket(schedule), P)
    else:
        batch, sums, room, of_extra = schedule
        places = gl.arange(0, FEW_ROWS, EVERYWHERE), gl.arange(0, ROW_BLOCK, EVERYWHERE)
        run = own_run(batch, sums, places, P, W, "")
        while run.position < run.stop:
            task, exists, run = next_piece(batch, run, room, P, W)
            if exists:
                extra = (
                    None if P.extra_format is None else extra_of(of_extra, batch, task.row_index)
                )
                tile = _copy_task(buffers, source, pool, extra, boxes, task, tile, served, P, W)
                served += 1
    await_free(buffers.query_ring, served)
    buffers.task.store(gl.full([FIELDS], -1, gl.int64, EVERYWHERE))
    announce_copies(buffers.query_ring, served)
