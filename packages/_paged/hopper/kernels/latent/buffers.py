"""What the three groups of warps share: the registers, and the memory between them."""

from typing import Any, NamedTuple

from ....kernels.tasks import FIELDS
from ....problem import Problem
from ..gluon import arrive_after_copies, constexpr_function, gl, group_barrier, jit, mbarrier
from ..rings import GROUP_QUERIES, GROUP_THREADS, PLAIN, Ring, barriers_for, parts_for, stage_of


class Buffers(NamedTuple):
    query_ring: Ring  # one stage, which also guards `task`
    # A ring for each computing group's half of the channels. The first has the rope and `biases` too.
    key_rings: Any
    weight_ring: Ring  # one stage, which also guards `statistics`
    task: Any  # its row's index is -1 at the end
    biases: Any  # for each key of a stage: 0, or -inf to skip it, or NaN for a bad id
    statistics: Any  # a tile's decays; after a task's last tile, its maxima and totals


@constexpr_function
def registers(P: Problem) -> tuple[int, int]:
    """For a thread of the follower and of the copier, of 504. The leader has the rest.

    Quantised keys wait in the copier's, so it then gets all that the others can spare: with fewer
    than 192 and 160 they would spill. A leader that masks or folds needs 8 more.
    """
    if P.key_format.element.bytes == 2:
        return 176, 88
    return 160, 144 if P.several_tokens or P.batch_invariant else 152


@jit
def _ring(parts: gl.tuple, FILLERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    STAGES: gl.constexpr = parts[0].shape[0]
    return Ring(parts, barriers_for(STAGES, FILLERS), barriers_for(STAGES, READERS))


@jit
def allocate(DTYPE: gl.constexpr, P: gl.constexpr, W: gl.constexpr) -> Buffers:
    STAGES: gl.constexpr = W.tiling.stages
    KEYS: gl.constexpr = W.tiling.keys
    MAIN: gl.constexpr = P.heads.main_block
    TAIL: gl.constexpr = P.heads.tail_block
    COPIERS: gl.constexpr = GROUP_THREADS + 1  # each thread's copies, and the group's stores
    FILLERS: gl.constexpr = 1 if W.run > 1 else COPIERS
    return Buffers(
        _ring(parts_for(DTYPE, 1, GROUP_QUERIES, MAIN, TAIL), COPIERS, 2),
        (
            _ring(parts_for(DTYPE, STAGES, KEYS, MAIN // 2, TAIL), FILLERS, 1),
            _ring(parts_for(DTYPE, STAGES, KEYS, MAIN // 2, 0), FILLERS, 1),
        ),
        _ring(parts_for(DTYPE, 1, GROUP_QUERIES, KEYS, 0), 1, 1),
        gl.allocate_shared_memory(gl.int64, [FIELDS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [2, GROUP_QUERIES], PLAIN),
    )


@jit
def announce_stores(ring: Ring, tile: gl.tensor) -> None:
    group_barrier()
    mbarrier.arrive(ring.full.index(stage_of(ring, tile)))


@jit
def announce_copies(ring: Ring, tile: gl.tensor, EXPECTED: gl.constexpr = True) -> None:
    """And the stores. `EXPECTED` says that the ring's barriers count each thread from the start."""
    arrive_after_copies(ring.full.index(stage_of(ring, tile)), increment_count=not EXPECTED)
    announce_stores(ring, tile)
