"""The group of warps that draws tasks and brings their queries, keys and values."""

from ...._runtime.device.formats import row_offsets
from ...._runtime.device.fp8 import decode_fp8
from ...kernels.masks import Span, in_span
from ...kernels.pool import Pool, page_ids, pool_of
from ...kernels.queries import QuerySource, query_rows
from ...kernels.schedule import key_tiles
from ...kernels.tasks import FIELDS, Task, TaskList, draw_ticket, place_of, read_task, task_counts
from .buffers import Buffers
from .gluon import arrive_after_copies, gl, group_barrier, jit, mbarrier, publish_stores, start_copy
from .rings import BY_ROWS, EVERYWHERE, GROUP_QUERIES, Ring, await_free, channels_of, even_then_odd


@jit
def _ids(table, first: gl.tensor, span: Span, P: gl.constexpr, W: gl.constexpr) -> gl.tensor:
    keys = gl.arange(0, W.tiling.keys, gl.SliceLayout(1, BY_ROWS))
    return page_ids(table, first + keys, span.end, P, "")


@jit
def _fetch(
    ring: Ring,
    cache,
    source: gl.tuple,
    ids: gl.tensor,
    first: gl.tensor,
    F: gl.constexpr,
    P: gl.constexpr,
) -> gl.tuple:
    """For each part of a tile: FP8 bytes, which must pass through registers, or where to copy from."""
    pool, poison, span = source
    keys = gl.arange(0, ids.shape[0], gl.SliceLayout(1, BY_ROWS))
    rows = cache + row_offsets(ids.to(gl.uint32), (first + keys).to(gl.uint32) % F.page_size, F)
    rows = gl.where(ids < pool.pages.to(ids.dtype), rows, poison.to(cache.dtype))
    live, parts = in_span(span, first, keys, P), ()
    for part in gl.static_range(len(ring.parts)):
        place = channels_of(
            rows, live, part * ring.parts[0].shape[2], ring.parts[part].shape[2], F.channels
        )
        parts += (gl.load(place[0], place[1], other=0),) if F.element.bytes == 1 else (place,)
    return parts


@jit
def _deliver(
    ring: Ring, tile: gl.tensor, parts: gl.tuple, F: gl.constexpr, EVEN_FIRST: gl.constexpr = False
) -> None:
    ELEMENT: gl.constexpr = F.element
    stage = await_free(ring, tile)
    for part in gl.static_range(len(parts)):
        if ELEMENT.bytes == 1:
            encoded = even_then_odd(parts[part]) if EVEN_FIRST and part == 0 else parts[part]
            ring.parts[part].index(stage).store(decode_fp8(encoded, ELEMENT))
        else:
            start_copy(ring.parts[part].index(stage), parts[part][0], parts[part][1])
    if ELEMENT.bytes == 1:
        publish_stores()
        group_barrier()
        mbarrier.arrive(ring.full.index(stage))
    else:
        arrive_after_copies(ring.full.index(stage), increment_count=False)


@jit
def _announce(buffers: Buffers, kv_head: gl.tensor) -> None:
    buffers.kv_head.store(gl.full([1], 0, gl.int32, EVERYWHERE) + kv_head)
    arrive_after_copies(buffers.query_ring.full.index(0), increment_count=False)
    group_barrier()
    mbarrier.arrive(buffers.query_ring.full.index(0))


@jit
def _hand_over(
    buffers: Buffers,
    served: gl.tensor,
    source: QuerySource,
    task: Task,
    fields,
    kv_head: gl.tensor,
    P: gl.constexpr,
) -> None:
    """The queries and the task's `fields`, once the task before has had its last scores."""
    ring, halves = buffers.query_ring, ()
    for half in gl.static_range(2):
        queries = task.first_query + half * GROUP_QUERIES
        queries += gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, BY_ROWS))
        # Beside an FP8 cache the buffer is fp16, and a computing group converts what it gets.
        rows = query_rows(source, task.row_index, task.row, kv_head, queries, P)[0]
        live = queries < task.row.tokens * P.heads.group
        halves += ((rows.to(gl.pointer_type(ring.parts[0].dtype)), live),)
    await_free(ring, served)
    for half in gl.static_range(2):
        for part in gl.static_range(len(ring.parts)):
            pointers, mask = channels_of(
                halves[half][0], halves[half][1], part * P.heads.main_block,
                ring.parts[part].shape[2], P.key_format.channels,
            )  # fmt: skip
            start_copy(ring.parts[part].index(half), pointers, mask)
    start_copy(buffers.task, fields + gl.arange(0, FIELDS, EVERYWHERE))
    _announce(buffers, kv_head)


@jit
def copy_tiles(
    buffers: Buffers,
    task_list: TaskList,
    source: QuerySource,
    caches: Pool,
    P: gl.constexpr,
    W: gl.constexpr,
) -> None:
    """Values follow their keys by a step, which is the order in which they are needed."""
    KEYS: gl.constexpr = W.tiling.keys
    KEY_FORMAT: gl.constexpr = P.key_format
    VALUE_FORMAT: gl.constexpr = P.value_format
    THROUGH_REGISTERS: gl.constexpr = KEY_FORMAT.element.bytes == 1
    counts, ticket = task_counts(task_list), gl.program_id(0)
    place = place_of(task_list, counts, ticket, P)
    task = read_task(task_list, gl.maximum(place, 0), "")
    tile, served = ticket * 0, ticket * 0
    while place >= 0:
        kv_head, span, first = ticket % P.heads.kv_heads, task.span, task.span.first
        pool = pool_of(caches, kv_head, P)
        table, where = pool.table + task.row.table_start, (pool, task_list.poison, span)
        ids = _ids(table, first, span, P, W)
        ahead = _ids(table, first + KEYS, span, P, W)
        keys = _fetch(buffers.key_ring, pool.key_cache, where, ids, first, KEY_FORMAT, P)
        if not THROUGH_REGISTERS:
            _deliver(buffers.key_ring, tile, keys, KEY_FORMAT)
        _hand_over(buffers, served, source, task, task_list.tasks + place * FIELDS, kv_head, P)
        if THROUGH_REGISTERS:  # the load is in flight meanwhile
            _deliver(buffers.key_ring, tile, keys, KEY_FORMAT, W.tiling.parts == 2)

        for _ in range(1, key_tiles(span, W)):
            keys = _fetch(
                buffers.key_ring, pool.key_cache, where, ahead, first + KEYS, KEY_FORMAT, P
            )
            if not THROUGH_REGISTERS:
                _deliver(buffers.key_ring, tile + 1, keys, KEY_FORMAT)
            values = _fetch(
                buffers.value_ring, pool.value_cache, where, ids, first, VALUE_FORMAT, P
            )
            ids, first = ahead, first + KEYS
            ahead = _ids(table, first + KEYS, span, P, W)
            if THROUGH_REGISTERS:  # both loads are now in flight
                _deliver(buffers.key_ring, tile + 1, keys, KEY_FORMAT, W.tiling.parts == 2)
            _deliver(buffers.value_ring, tile, values, VALUE_FORMAT)
            tile += 1

        # The last values must wait for their stage anyway. An earlier draw would spread tasks worse.
        ticket = draw_ticket(task_list)
        place = place_of(task_list, counts, ticket, P)
        task = read_task(task_list, gl.maximum(place, 0), "")
        values = _fetch(buffers.value_ring, pool.value_cache, where, ids, first, VALUE_FORMAT, P)
        _deliver(buffers.value_ring, tile, values, VALUE_FORMAT)
        tile, served = tile + 1, served + 1
    await_free(buffers.query_ring, served)
    _announce(buffers, place)
