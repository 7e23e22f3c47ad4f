"""A batch-invariant task's fold so far. Registers cannot hold its sums twice.

They wait in shared memory, or in the L2 if the heads are wide. A thread reads back only its own.
"""

from typing import Any

from ...kernels.order import fold
from ...kernels.results import Partials
from ...kernels.softmax import MINUS_INFINITY
from .gluon import gl, jit
from .rings import GROUP_QUERIES

_IN_ALL_BANKS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))


@jit
def room_for_sums(
    partials: Partials, HALF: gl.constexpr, SUMS: gl.constexpr, P: gl.constexpr, W: gl.constexpr
) -> Any:
    """In the scratch buffer it follows the pieces' states, and a warp's accesses are contiguous."""
    CHANNELS: gl.constexpr = SUMS.instr_shape[1]
    if W.fold_words:
        program = gl.program_id(1) + gl.num_programs(1) * gl.program_id(2)
        group = 2 * (gl.program_id(0) + gl.num_programs(0) * program) + HALF
        start = (partials.size * (P.value_format.channels + 2) + 15) // 16 * 16
        queries = gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, SUMS))[:, None]
        channels = gl.arange(0, CHANNELS, gl.SliceLayout(0, SUMS))[None, :]
        rows = partials.buffer + start + group * (GROUP_QUERIES * CHANNELS) + queries * 8
        room = rows + channels % 8 + channels // 8 * (8 * GROUP_QUERIES)
    else:
        room = gl.allocate_shared_memory(gl.float32, [GROUP_QUERIES, CHANNELS], _IN_ALL_BANKS)
    return room


@jit
def no_statistics(SUMS: gl.constexpr) -> gl.tuple:
    total = gl.zeros([GROUP_QUERIES], gl.float32, gl.SliceLayout(1, SUMS))
    return total + MINUS_INFINITY, total


@jit
def fold_in(
    statistics: gl.tuple,
    later: gl.tuple,
    room,
    has_earlier: gl.tensor,
    has_later: gl.tensor,
    queries: gl.tensor,
    W: gl.constexpr,
) -> gl.tuple:
    """The task's state up to this segment, whose own is `later`, for the group's first `queries`.

    The segments before it left their maximum and total in `statistics`, and their sums in `room`.
    """
    SUMS: gl.constexpr = later[0].type.layout
    live = (gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, SUMS)) < queries)[:, None]
    if has_earlier:
        if W.fold_words:
            sums = gl.load(room, live, eviction_policy="evict_last")
        else:
            sums = room.load(SUMS)
        later = fold((sums, statistics[0], statistics[1]), later)
    if has_later:
        if W.fold_words:
            gl.store(room, later[0], live, eviction_policy="evict_last")
        else:
            room.store(later[0])
    return later
