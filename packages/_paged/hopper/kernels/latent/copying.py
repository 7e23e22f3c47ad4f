"""The group of warps that finds tasks and brings their queries and keys, widening FP8 on the way."""

from ....._runtime import formats
from ....._runtime.device.dependent_launch import prefetch
from ....._runtime.device.formats import tile_scales, tiled_rope
from ....kernels.masks import Span, in_span
from ....kernels.pool import Pool, is_listed, key_offsets, page_ids
from ....kernels.queries import QuerySource, query_rows
from ....kernels.runs import next_piece, own_run
from ....kernels.schedule import FEW_ROWS, ROW_BLOCK, key_tiles
from ....kernels.softmax import MINUS_INFINITY
from ....kernels.tasks import (
    FIELDS,
    Task,
    draw_ticket,
    fields_of,
    place_of,
    read_task,
    task_counts,
)
from ..gluon import arrive_after_copies, gl, group_barrier, jit, mbarrier, start_copy
from ..rings import BY_ROWS, EVERYWHERE, GROUP_QUERIES, Ring, await_free, channels_of, stage_of
from .buffers import Buffers

_TILE, _TILED_LATENT = gl.constexpr(formats.TILE), gl.constexpr(formats.TILED_LATENT)
_ROPE_OFFSET = gl.constexpr(formats.ROPE_OFFSET)
_LINE_BYTES = gl.constexpr(128)
# 16 bytes a thread. Widened, two rows of four threads then fall into all banks of shared memory.
_BY_BYTES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_BY_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))


@jit
def _announce(ring: Ring, tile: gl.tensor) -> None:
    full = ring.full.index(stage_of(ring, tile))
    arrive_after_copies(full, increment_count=False)
    group_barrier()
    mbarrier.arrive(full)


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
    queries = task.first_query + gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, BY_ROWS))
    rows = query_rows(source, task.row_index, task.row, 0, queries, P)
    live = queries < task.row.tokens * P.heads.group
    await_free(ring, served)
    for part in gl.static_range(len(ring.parts)):
        pointers, mask = channels_of(
            rows[part], live, part * P.heads.main_block, ring.parts[part].shape[2],
            P.key_format.channels,
        )  # fmt: skip
        start_copy(ring.parts[part].index(0), pointers, mask)
    buffers.task.store(words)
    _announce(ring, served)


@jit
def _locate(pool: Pool, span: Span, first: gl.tensor, ids: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """A tile's rows, which of them to read, and their biases."""
    FORMAT: gl.constexpr = P.key_format
    keys = gl.arange(0, ids.shape[0], ids.type.layout)
    wanted, known = in_span(span, first, keys, P), ids < pool.pages.to(ids.dtype)
    if P.sparse:
        wanted &= is_listed(ids)
    biases = gl.where(wanted, gl.where(known, 0.0, float("nan")), MINUS_INFINITY)
    return pool.key_cache + key_offsets(pool, ids, first + keys, FORMAT, P), wanted & known, biases


@jit
def _prefetch(rows, live: gl.tensor, F: gl.constexpr) -> None:
    """Into the L2. A row's threads share its lines."""
    LAYOUT: gl.constexpr = rows.type.layout.parent
    THREADS: gl.constexpr = LAYOUT.threads_per_warp[1]
    SPREAD: gl.constexpr = gl.BlockedLayout([1, 1], LAYOUT.threads_per_warp, [4, 1], [1, 0])
    ROPE: gl.constexpr = F.channels - _TILED_LATENT
    ROW: gl.constexpr = (
        _ROPE_OFFSET + 2 * ROPE if F.layout == "tiled" else F.channels * F.element.bytes
    )
    starts = gl.convert_layout(rows.to(gl.pointer_type(gl.uint8)), gl.SliceLayout(1, SPREAD))
    live = gl.convert_layout(live, gl.SliceLayout(1, SPREAD))
    for first in gl.static_range(0, ROW + _LINE_BYTES - 16, THREADS * _LINE_BYTES):
        steps = first + gl.arange(0, THREADS, gl.SliceLayout(0, SPREAD))[None, :] * _LINE_BYTES
        inside = live[:, None] & (steps < ROW + _LINE_BYTES - 16)
        prefetch(starts[:, None] + gl.minimum(steps, ROW - 16), inside)


@jit
def _fetch(ring: Ring, rows, live: gl.tensor, BLOCK: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """The FP8 bytes of a block of channels, with a tiled row's scales. A flat rope is the last."""
    FIRST: gl.constexpr = BLOCK * _TILE
    WIDTH: gl.constexpr = _TILE if ring.parts[0].shape[2] > FIRST else ring.parts[-1].shape[2]
    # As words, since bytes that a loop carries would each take a register.
    starts = gl.convert_layout(rows.to(gl.pointer_type(gl.int32)), gl.SliceLayout(1, _BY_WORDS))
    wanted = gl.convert_layout(live, starts.type.layout)
    pointers, mask = channels_of(starts, wanted, FIRST // 4, WIDTH // 4, F.channels // 4)
    block = (gl.load(pointers, mask, other=0),)
    if F.layout == "tiled":
        block += (gl.load(tile_scales(rows) + BLOCK, live, other=0),)
    return block


@jit
def _copy_tiled_rope(target: gl.shared_memory_descriptor, rows, live: gl.tensor) -> None:
    pointers, mask = channels_of(tiled_rope(rows), live, 0, target.shape[1], target.shape[1])
    if target.dtype == gl.bfloat16:
        start_copy(target, pointers, mask)
    else:
        target.store(gl.load(pointers, mask, other=0).to(gl.float32).to(target.dtype))


@jit
def _decoded(words: gl.tensor, E5M2: gl.constexpr) -> gl.tensor:
    WIDEN: gl.constexpr = "cvt.rn.f16x2." + ("e5m2" if E5M2 else "e4m3") + "x2 t, "
    TEXT: gl.constexpr = (
        "{ .reg .b16 low, high, a, b; .reg .b32 t; mov.b32 {low, high}, $4; "
        + WIDEN + "low; mov.b32 {a, b}, t; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; "
        + WIDEN + "high; mov.b32 {a, b}, t; cvt.f32.f16 $2, a; cvt.f32.f16 $3, b; }"
    )  # fmt: skip
    a, b, c, d = gl.inline_asm_elementwise(
        TEXT, "=r,=r,=r,=r,r", [words], (gl.float32, gl.float32, gl.float32, gl.float32), True, 1
    )
    values = gl.join(gl.join(a, c), gl.join(b, d)).reshape(words.shape[0], 4 * words.shape[1])
    return gl.convert_layout(values, _BY_BYTES, assert_trivial=True)


@jit
def _widen(
    ring: Ring, tile: gl.tensor, blocks: gl.tuple, following: gl.tuple, F: gl.constexpr
) -> gl.tuple:
    """As each block leaves the registers, the same block of the `following` rows is fetched.

    The leader publishes these stores, since a fence here would wait for those loads.
    """
    fetched = ()
    for block in gl.static_range(len(blocks)):
        # Its branch keeps the assembler from widening all blocks at once, which would spill.
        stage = await_free(ring, tile)
        values = _decoded(blocks[block][0], F.element.e5m2)
        if F.layout == "tiled":
            values *= blocks[block][1][:, None]
        if block * _TILE < ring.parts[0].shape[2]:
            ring.parts[0].index(stage).slice(block * _TILE, _TILE, 1).store(
                values.to(ring.parts[0].dtype)
            )
        else:
            ring.parts[1].index(stage).store(values.to(ring.parts[0].dtype))
        fetched += (_fetch(ring, following[0], following[1], block, F),)
    return fetched


@jit
def _copy_task(
    buffers: Buffers,
    source: QuerySource,
    pool: Pool,
    task: Task,
    tile: gl.tensor,
    served: gl.tensor,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tensor:
    """Returns the number of the program's next tile."""
    KEYS: gl.constexpr = W.tiling.keys
    FORMAT: gl.constexpr = P.key_format
    FP8: gl.constexpr = FORMAT.element.bytes == 1
    ring, span, first = buffers.key_ring, task.span, task.span.first
    table = pool.table + task.row.table_start
    keys = gl.arange(0, KEYS, gl.SliceLayout(1, _BY_BYTES if FP8 else BY_ROWS))
    ids = page_ids(table, first + keys, span.end, P, "")
    ahead = page_ids(table, first + KEYS + keys, span.end, P, "")
    rows, live, biases = _locate(pool, span, first, ids, P)
    blocks = ()
    if FP8:
        FLAT_ROPE: gl.constexpr = len(ring.parts) > 1 and FORMAT.layout != "tiled"
        for block in gl.static_range(P.heads.main_block // _TILE + FLAT_ROPE):
            blocks += (_fetch(ring, rows, live, block, FORMAT),)
    elif served > 0:
        _prefetch(rows, live, FORMAT)
    _hand_over(buffers, served, source, task, P)
    for each in range(tile, tile + key_tiles(span, W)):
        first += KEYS
        following = _locate(pool, span, first, ahead, P)
        ahead = page_ids(table, first + KEYS + keys, span.end, P, "")
        if FP8:  # for 16 bits, whose loads wait in two stages, this costs time
            _prefetch(following[0], following[1], FORMAT)
        stage = await_free(ring, each)
        if FP8:
            if FORMAT.layout == "tiled" and len(ring.parts) > 1:
                _copy_tiled_rope(ring.parts[1].index(stage), rows, live)
            blocks = _widen(ring, each, blocks, following, FORMAT)
        else:
            for part in gl.static_range(len(ring.parts)):
                pointers, mask = channels_of(
                    rows,
                    live,
                    part * P.heads.main_block,
                    ring.parts[part].shape[2],
                    FORMAT.channels,
                )
                start_copy(ring.parts[part].index(stage), pointers, mask)
        buffers.biases.index(stage).store(biases)
        _announce(ring, each)
        rows, live, biases = following
    return tile + key_tiles(span, W)


@jit
def copy_tiles(
    buffers: Buffers,
    source: QuerySource,
    pool: Pool,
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
            tile, served = _copy_task(buffers, source, pool, task, tile, served, P, W), served + 1
            place = place_of(schedule, counts, draw_ticket(schedule), P)
    else:
        batch, sums, room = schedule
        places = gl.arange(0, FEW_ROWS, EVERYWHERE), gl.arange(0, ROW_BLOCK, EVERYWHERE)
        run = own_run(batch, sums, places, P, W, "")
        while run.position < run.stop:
            task, exists, run = next_piece(batch, run, room, P, W)
            if exists:
                tile = _copy_task(buffers, source, pool, task, tile, served, P, W)
                served += 1
    await_free(buffers.query_ring, served)
    buffers.task.store(gl.full([FIELDS], -1, gl.int64, EVERYWHERE))
    _announce(buffers.query_ring, served)
