"""The shared memory through which one group of warps feeds two others."""

from typing import Any, NamedTuple

from ...._runtime.formats import NVFP4_BLOCK
from ...kernels.tasks import FIELDS
from .gluon import gl, jit, reinterpret
from .rings import GROUP_QUERIES, GROUP_THREADS, PLAIN, Ring, barriers_for, parts_for, swizzled

_BLOCK = gl.constexpr(NVFP4_BLOCK)
IN_ROWS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Landing(NamedTuple):
    """Where copies of stored rows arrive. It is a ring's own memory, if the dots can read those."""

    parts: Any
    full: Any
    scales: Any  # of NVFP4's blocks, in words: a tuple of one buffer, or of none


class Buffers(NamedTuple):
    query_ring: Ring  # one stage, whose parts hold each computing group's half
    key_ring: Ring
    value_ring: Ring
    kv_head: Any  # the KV head of the queries, or -1 at the end
    task: Any


@jit
def in_words(part: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Stages of bytes, as 16-bit words."""
    SHAPE: gl.constexpr = [part.shape[0], part.shape[1], part.shape[2] // 2]
    return reinterpret(part, gl.uint16, SHAPE, swizzled(gl.uint16, part.shape[2] // 2))


@jit
def _lane(
    parts: gl.tuple,
    MAIN: gl.constexpr,
    TAIL: gl.constexpr,
    LANE: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    """The ring of those `parts`, and the landing of rows with so many channels."""
    KEYS: gl.constexpr = W.tiling.keys
    # Without boxes, each thread's copies arrive by themselves. All else arrives once for the group.
    COPIERS: gl.constexpr = 1 if LANE.box_rows else GROUP_THREADS
    full = barriers_for(LANE.stages, 1 if LANE.landings else COPIERS)
    ring = Ring(parts, full, barriers_for(LANE.stages, 2))
    if LANE.stored.layout == "nvfp4":
        WORDS: gl.constexpr = MAIN // (4 * _BLOCK)
        scales = gl.allocate_shared_memory(gl.int32, [LANE.landings, KEYS, WORDS], IN_ROWS)
        stored = parts_for(gl.uint8, LANE.landings, KEYS, MAIN // 2, 0)
        landing = Landing(stored, barriers_for(LANE.landings, COPIERS), (scales,))
    elif LANE.landings:
        stored = parts_for(gl.uint8, LANE.landings, KEYS, MAIN, TAIL)
        landing = Landing(stored, barriers_for(LANE.landings, COPIERS), ())
    else:
        landing = Landing(parts, full, ())
    return ring, landing


@jit
def allocate(STORED: gl.constexpr, P: gl.constexpr, W: gl.constexpr, H: gl.constexpr) -> gl.tuple:
    """The buffers, and the landings of keys and values, which only the copying group knows."""
    KEYS: gl.constexpr = W.tiling.keys
    MAIN: gl.constexpr = P.heads.main_block
    TAIL: gl.constexpr = P.heads.tail_block
    CHANNELS: gl.constexpr = P.heads.value_block
    KEY_LANE: gl.constexpr = H.key_lane
    VALUE_LANE: gl.constexpr = H.value_lane
    WIDE: gl.constexpr = gl.float16 if P.key_format.element.bytes == 1 else STORED
    DTYPE: gl.constexpr = gl.float8e4nv if H.fp8_dots else WIDE
    queries = Ring(
        parts_for(DTYPE, 2, GROUP_QUERIES, MAIN, TAIL),
        barriers_for(1, GROUP_THREADS + 1),
        barriers_for(1, 2),
    )
    keys = parts_for(DTYPE, KEY_LANE.stages, KEYS, MAIN, TAIL)
    if VALUE_LANE.transposed:
        values = parts_for(DTYPE, VALUE_LANE.stages, CHANNELS, KEYS, 0)
    else:
        values = parts_for(DTYPE, VALUE_LANE.stages, KEYS, CHANNELS, 0)
    key_ring, key_landing = _lane(keys, MAIN, TAIL, KEY_LANE, W)
    value_ring, value_landing = _lane(values, CHANNELS, 0, VALUE_LANE, W)
    kv_head = gl.allocate_shared_memory(gl.int32, [1], PLAIN)
    task = gl.allocate_shared_memory(gl.int64, [FIELDS], PLAIN)
    return Buffers(queries, key_ring, value_ring, kv_head, task), (key_landing, value_landing)
