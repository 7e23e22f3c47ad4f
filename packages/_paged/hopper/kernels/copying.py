"""The group of warps that draws tasks and brings their queries, keys and values."""

from ...._runtime.device.fp8 import decode_fp8
from ...kernels.masks import Span
from ...kernels.pool import Pool, pool_of
from ...kernels.queries import QuerySource, query_rows
from ...kernels.schedule import key_tiles
from ...kernels.tasks import FIELDS, Task, TaskList, draw_ticket, place_of, read_task, task_counts
from .buffers import Buffers
from .fp8_operands import read_pairs, transposed
from .gluon import arrive_after_copies, gl, group_barrier, jit, mbarrier, publish_stores, start_copy
from .requests import Feed, Pages, in_lines, look_up, request
from .rings import EVERYWHERE, GROUP_QUERIES, await_free, await_full, channels_of, stage_of
from .widening import read_stored, store_widened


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
    H: gl.constexpr,
) -> None:
    """The queries and the task's `fields`, once the task before has done with its own."""
    LAYOUT: gl.constexpr = in_lines(H.key_lane.line_bytes, 1) if H.fp8_dots else in_lines(128, 2)
    KEY_FORMAT: gl.constexpr = P.key_format
    ELEMENT: gl.constexpr = KEY_FORMAT.element
    ring = buffers.query_ring
    await_free(ring, served)
    for half in range(2):
        queries = task.first_query + half * GROUP_QUERIES
        queries += gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, LAYOUT))
        rows = query_rows(source, task.row_index, task.row, kv_head, queries, P)[0]
        for part in gl.static_range(len(ring.parts)):
            pointers, mask = channels_of(
                rows, queries < task.row.tokens * P.heads.group, part * P.heads.main_block,
                ring.parts[part].shape[2], KEY_FORMAT.channels,
            )  # fmt: skip
            if P.fp8_query and not H.fp8_dots:
                ring.parts[part].index(half).store(decode_fp8(gl.load(pointers, mask, 0), ELEMENT))
            else:  # a computing group converts bf16 that arrives in a buffer of fp16
                pointers = gl.multiple_of(
                    pointers.to(gl.pointer_type(ring.parts[0].dtype)), [1, 16]
                )
                start_copy(ring.parts[part].index(half), pointers, mask)
    start_copy(buffers.task, fields + gl.arange(0, FIELDS, EVERYWHERE))
    _announce(buffers, kv_head)


@jit
def _request(
    feed: Feed, pages: Pages, ids: gl.tuple, tile: gl.tensor, number: gl.tensor,
    LANE: gl.constexpr, P: gl.constexpr, W: gl.constexpr,
) -> None:  # fmt: skip
    """Of a task that starts with the program's `tile`, the tile of that `number`."""
    if LANE.landings:
        stage = stage_of(feed.landing, tile + number)  # this group has emptied it itself
    else:
        stage = await_free(feed.ring, tile + number)
    request(feed, stage, pages, ids, pages.span.first + number * W.tiling.keys, LANE, P, W)


@jit
def _advance(
    feed: Feed, pages: Pages, ids: gl.tuple, tile: gl.tensor, step: gl.tensor, tiles: gl.tensor,
    LAST: gl.constexpr, LANE: gl.constexpr, P: gl.constexpr, W: gl.constexpr,
) -> None:  # fmt: skip
    """Request the tile that leads this `step`'s, and convert that one if it has a landing.

    It waits in registers meanwhile, which frees its landing for the request.
    """
    if LANE.transposed:
        stored = read_pairs(feed.landing, await_full(feed.landing, tile + step))
    elif LANE.landings:
        stored = read_stored(feed.landing, await_full(feed.landing, tile + step), LANE)
    if not (LAST and LANE.lead):  # noqa: SIM102  # Triton compiles both sides of an `and`
        if step + LANE.lead < tiles:
            if LANE.landings:
                group_barrier()  # all have read it
            _request(feed, pages, ids, tile, step + LANE.lead, LANE, P, W)
    if LANE.landings:
        stage = await_free(feed.ring, tile + step)
        if LANE.transposed:
            feed.ring.parts[0].index(stage).store(transposed(stored))
        else:
            store_widened(feed.ring.parts, stage, stored, LANE)
        publish_stores()
        group_barrier()
        mbarrier.arrive(feed.ring.full.index(stage))


@jit
def copy_tiles(
    buffers: Buffers,
    landings: gl.tuple,
    task_list: TaskList,
    source: QuerySource,
    caches: Pool,
    key_boxes,
    value_boxes,
    P: gl.constexpr,
    W: gl.constexpr,
    H: gl.constexpr,
) -> None:
    """Page ids are loaded a step before they are needed."""
    KEYS: gl.constexpr = W.tiling.keys
    KEY_LANE: gl.constexpr = H.key_lane
    VALUE_LANE: gl.constexpr = H.value_lane
    BOX_ROWS: gl.constexpr = KEY_LANE.box_rows
    LEAD: gl.constexpr = KEY_LANE.lead
    counts, ticket = task_counts(task_list), gl.program_id(0)
    place = place_of(task_list, counts, ticket, P)
    task = read_task(task_list, gl.maximum(place, 0), "")
    tile, served = ticket * 0, ticket * 0
    while place >= 0:
        kv_head, span, tiles = ticket % P.heads.kv_heads, task.span, key_tiles(task.span, W)
        if BOX_ROWS:  # the row's later keys are masked anyway, and make the last tile whole
            span = Span(span.first, span.begin, gl.where(span.first < span.end, task.row.length, 0))
        pool = pool_of(caches, kv_head, P)
        pages = Pages(
            pool.table + task.row.table_start, pool.pages, task_list.poison, kv_head, span
        )
        keys = Feed(buffers.key_ring, landings[0], pool.key_cache, pool.key_scales, key_boxes)
        values = Feed(
            buffers.value_ring, landings[1], pool.value_cache, pool.value_scales, value_boxes
        )

        ahead = look_up(pages, span.first, BOX_ROWS, P, W)
        for number in gl.static_range(LEAD):
            ids, ahead = ahead, look_up(pages, span.first + (number + 1) * KEYS, BOX_ROWS, P, W)
            if number < tiles:
                _request(keys, pages, ids, tile, number, KEY_LANE, P, W)
                if VALUE_LANE.lead:
                    _request(values, pages, ids, tile, number, VALUE_LANE, P, W)
        _hand_over(buffers, served, source, task, task_list.tasks + place * FIELDS, kv_head, P, H)
        for step in range(tiles - 1):
            behind, ids = ids, ahead
            ahead = look_up(pages, span.first + (step + LEAD + 1) * KEYS, BOX_ROWS, P, W)
            _advance(keys, pages, ids, tile, step, tiles, False, KEY_LANE, P, W)
            value_ids = ids if VALUE_LANE.lead else behind
            _advance(values, pages, value_ids, tile, step, tiles, False, VALUE_LANE, P, W)

        # The last values must wait for their stage anyway. An earlier draw would spread tasks worse.
        _advance(keys, pages, ids, tile, tiles - 1, tiles, True, KEY_LANE, P, W)
        ticket = draw_ticket(task_list)
        place = place_of(task_list, counts, ticket, P)
        task = read_task(task_list, gl.maximum(place, 0), "")
        _advance(values, pages, ids, tile, tiles - 1, tiles, True, VALUE_LANE, P, W)
        tile, served = tile + tiles, served + 1
    await_free(buffers.query_ring, served)
    _announce(buffers, place)
