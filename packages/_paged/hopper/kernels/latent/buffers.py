"""The shared memory between the three groups of warps."""

from typing import Any, NamedTuple

from ....kernels.tasks import FIELDS
from ..gluon import gl, jit
from ..rings import GROUP_QUERIES, GROUP_THREADS, PLAIN, Ring, barriers_for, parts_for


class Buffers(NamedTuple):
    query_ring: Ring  # one stage, which also guards `task`
    key_ring: Ring
    weight_ring: Ring  # one stage, which also guards `statistics`
    task: Any  # its row's index is -1 at the end
    biases: Any  # for each key of a stage: 0, or -inf to skip it, or NaN for a bad id
    statistics: Any  # a tile's decays; after a task's last tile, its maxima and totals


@jit
def allocate(DTYPE: gl.constexpr, P: gl.constexpr, W: gl.constexpr) -> Buffers:
    STAGES: gl.constexpr = W.tiling.stages
    KEYS: gl.constexpr = W.tiling.keys
    MAIN: gl.constexpr = P.heads.main_block
    TAIL: gl.constexpr = P.heads.tail_block
    FILLERS: gl.constexpr = GROUP_THREADS + 1  # each thread's copies, and the group's stores
    queries = parts_for(DTYPE, 1, GROUP_QUERIES, MAIN, TAIL)
    keys = parts_for(DTYPE, STAGES, KEYS, MAIN, TAIL)
    weights = parts_for(DTYPE, 1, GROUP_QUERIES, KEYS, 0)
    return Buffers(
        Ring(queries, barriers_for(1, FILLERS), barriers_for(1, 2)),
        Ring(keys, barriers_for(STAGES, FILLERS), barriers_for(STAGES, 2)),
        Ring(weights, barriers_for(1, 1), barriers_for(1, 1)),
        gl.allocate_shared_memory(gl.int64, [FIELDS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [2, GROUP_QUERIES], PLAIN),
    )
