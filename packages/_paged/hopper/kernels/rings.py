"""Stages of shared memory that one group of warps fills and others read, with their barriers."""

from typing import Any, NamedTuple

from ...kernels.tasks import FIELDS, Task, task_of
from ..pipeline import LINE_BYTES
from .gluon import constexpr_function, gl, jit, mbarrier

GROUP_THREADS, GROUP_QUERIES = gl.constexpr(128), gl.constexpr(64)
# Eight threads move 128 bytes of a row, so that each needs the addresses of few rows.
BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
EVERYWHERE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
WHOLE_TASK = gl.constexpr(gl.BlockedLayout([FIELDS.value], [32], [4], [0]))  # in every thread
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """Stages of a tile. The n-th tile of a program has stage n % stages, in its n // stages-th use."""

    parts: Any  # a tuple: the tile's main block of channels, and perhaps its tail
    full: Any
    free: Any


@jit
def barriers_for(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    """Each must stay in use. The compiler lends out an unused one's memory, which the card still
    takes for a barrier, and overwrites when it switches between processes.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@constexpr_function
def swizzled(dtype: Any, row_elements: int) -> Any:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(row_elements * bits // 8, LINE_BYTES), bits)


@jit
def parts_for(
    DTYPE: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    MAIN: gl.constexpr,
    TAIL: gl.constexpr,
) -> gl.tuple:
    """Both have the narrower one's lines, so that one descriptor fills them."""
    LAYOUT: gl.constexpr = swizzled(DTYPE, TAIL if TAIL else MAIN)
    parts = (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, MAIN], LAYOUT),)
    if TAIL:
        parts += (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, TAIL], LAYOUT),)
    return parts


@jit
def stage_of(ring: Ring, tile: gl.tensor) -> gl.tensor:
    return (tile.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@jit
def _use_of(ring: Ring, tile: gl.tensor) -> gl.tensor:
    return (tile.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@jit
def await_full(ring: Ring, tile: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.full.index(stage_of(ring, tile)), _use_of(ring, tile))
    return stage_of(ring, tile)


@jit
def await_free(ring: Ring, tile: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.free.index(stage_of(ring, tile)), _use_of(ring, tile) ^ 1)
    return stage_of(ring, tile)


@jit
def release(ring: Ring, tile: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(stage_of(ring, tile)))


@jit
def unknown_zero(tile: gl.tensor) -> gl.tensor:
    """0, which the assembler cannot foresee. Added to the queries' stage, it has their descriptors
    built anew at each tile. Kept across the loop, those of wide heads would spill registers.
    """
    return tile >> 31


@jit
def task_in(buffer: gl.shared_memory_descriptor) -> Task:
    words = buffer.load(WHOLE_TASK)
    places, fields = gl.arange(0, words.shape[0], WHOLE_TASK), ()
    for place in gl.static_range(words.shape[0]):
        fields += (gl.sum(gl.where(places == place, words, 0), 0),)
    return task_of(fields)


@jit
def channels_of(
    rows, live: gl.tensor, FIRST: gl.constexpr, BLOCK: gl.constexpr, END: gl.constexpr
) -> gl.tuple:
    """Pointers to a block of the rows' channels, and which may be read."""
    channels = FIRST + gl.arange(0, BLOCK, gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    mask = live[:, None]
    if FIRST + BLOCK > END:
        mask &= channels < END
    return gl.multiple_of(rows[:, None] + channels, [1, 16]), mask
