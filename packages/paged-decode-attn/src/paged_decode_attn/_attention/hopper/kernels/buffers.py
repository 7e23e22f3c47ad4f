"""The shared memory through which one group of warps feeds two others, and its barriers."""

from typing import Any, NamedTuple

from ...kernels.tasks import FIELDS
from .gluon import gl, jit, mbarrier

GROUP_THREADS, GROUP_QUERIES = gl.constexpr(128), gl.constexpr(64)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
# Eight threads move 128 bytes of a row, so that each needs the addresses of few rows.
BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
EVERYWHERE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
WHOLE_TASK = gl.constexpr(gl.BlockedLayout([FIELDS.value], [32], [4], [0]))  # in every thread


class Ring(NamedTuple):
    """Stages of a tile. The n-th tile of a program has stage n % stages, in its n // stages-th use."""

    parts: Any  # a tuple: the tile's main block of channels, and perhaps its tail
    full: Any
    free: Any


class Buffers(NamedTuple):
    query_ring: Ring  # one stage, whose parts hold each computing group's half
    key_ring: Ring
    value_ring: Ring
    kv_head: Any  # the KV head of the queries, or -1 at the end
    task: Any


@jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    """Each must stay in use. The compiler lends out an unused one's memory, which the card still
    takes for a barrier, and overwrites when it switches between processes.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@jit
def _parts(
    DTYPE: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    MAIN: gl.constexpr,
    TAIL: gl.constexpr,
) -> gl.tuple:
    parts = (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, MAIN], SWIZZLED),)
    if TAIL:
        parts += (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, TAIL], SWIZZLED),)
    return parts


@jit
def allocate(DTYPE: gl.constexpr, P: gl.constexpr, W: gl.constexpr) -> Buffers:
    STAGES: gl.constexpr = W.tiling.stages
    KEYS: gl.constexpr = W.tiling.keys
    MAIN: gl.constexpr = P.heads.main_block
    TAIL: gl.constexpr = P.heads.tail_block
    # Each thread's copies arrive by themselves. Stores arrive once, for the whole group.
    FILLERS: gl.constexpr = 1 if P.key_format.element.bytes == 1 else GROUP_THREADS
    return Buffers(
        Ring(
            _parts(DTYPE, 2, GROUP_QUERIES, MAIN, TAIL),
            _barriers(1, GROUP_THREADS + 1),
            _barriers(1, 2),
        ),
        Ring(
            _parts(DTYPE, STAGES, KEYS, MAIN, TAIL),
            _barriers(STAGES, FILLERS),
            _barriers(STAGES, 2),
        ),
        Ring(
            _parts(DTYPE, STAGES, KEYS, P.heads.value_block, 0),
            _barriers(STAGES, FILLERS),
            _barriers(STAGES, 2),
        ),
        gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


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
