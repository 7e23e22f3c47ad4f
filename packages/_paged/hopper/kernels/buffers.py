"""The shared memory through which one group of warps feeds two others."""

from typing import Any, NamedTuple

from ...kernels.tasks import FIELDS
from .gluon import gl, jit
from .rings import GROUP_QUERIES, GROUP_THREADS, PLAIN, Ring, barriers_for, parts_for


class Buffers(NamedTuple):
    query_ring: Ring  # one stage, whose parts hold each computing group's half
    key_ring: Ring
    value_ring: Ring
    kv_head: Any  # the KV head of the queries, or -1 at the end
    task: Any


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
            parts_for(DTYPE, 2, GROUP_QUERIES, MAIN, TAIL),
            barriers_for(1, GROUP_THREADS + 1),
            barriers_for(1, 2),
        ),
        Ring(
            parts_for(DTYPE, STAGES, KEYS, MAIN, TAIL),
            barriers_for(STAGES, FILLERS),
            barriers_for(STAGES, 2),
        ),
        Ring(
            parts_for(DTYPE, STAGES, KEYS, P.heads.value_block, 0),
            barriers_for(STAGES, FILLERS),
            barriers_for(STAGES, 2),
        ),
        gl.allocate_shared_memory(gl.int32, [1], PLAIN),
        gl.allocate_shared_memory(gl.int64, [FIELDS], PLAIN),
    )
