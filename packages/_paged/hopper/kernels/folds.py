"""A batch-invariant task's fold so far. Registers cannot hold its sums twice.

They wait in shared memory, or in the L2 if the heads are wide. A thread reads back only its own.
"""

from typing import Any

from ...kernels.order import fold, fold_statistics, scaled
from ...kernels.results import Partials
from ...kernels.softmax import MINUS_INFINITY
from .gluon import gl, jit
from .rings import GROUP_QUERIES

_IN_ALL_BANKS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))


@jit
def room_for_sums(
    partials: Partials, HALF: gl.constexpr, SUMS: gl.constexpr, P: gl.constexpr, W: gl.constexpr
) -> Any:
    """In the scratch buffer it follows the pieces' states."""
    CHANNELS: gl.constexpr = SUMS.instr_shape[1]
    if W.fold_words:
        program = gl.program_id(1) + gl.num_programs(1) * gl.program_id(2)
        group = 2 * (gl.program_id(0) + gl.num_programs(0) * program) + HALF
        start = (partials.size * (P.value_format.channels + 2) + 15) // 16 * 16
        room = partials.buffer + start + group * (GROUP_QUERIES * CHANNELS)
    else:
        room = gl.allocate_shared_memory(gl.float32, [GROUP_QUERIES, CHANNELS], _IN_ALL_BANKS)
    return room


@jit
def no_statistics(SUMS: gl.constexpr) -> gl.tuple:
    total = gl.zeros([GROUP_QUERIES], gl.float32, gl.SliceLayout(1, SUMS))
    return total + MINUS_INFINITY, total


@jit
def _places(room, queries: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """And their mask. Each 8 channels lie together, so that a warp's accesses are contiguous."""
    rows = gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, LAYOUT))[:, None]
    channels = gl.arange(0, LAYOUT.instr_shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    return room + rows * 8 + channels % 8 + channels // 8 * (8 * GROUP_QUERIES), rows < queries


@jit
def _decay_in_place(room, queries: gl.tensor, decay: gl.tensor, CHANNELS: gl.constexpr) -> None:
    """It is seldom needed, so it trades time for registers."""
    SOME: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16])
    decay = gl.convert_layout(decay, gl.SliceLayout(1, SOME), assert_trivial=True)
    for first in range(0, gl.where(gl.min(decay, 0) < 1, CHANNELS, 0), 16):
        places, live = _places(room + first * GROUP_QUERIES, queries, SOME)
        gl.store(places, scaled(gl.load(places, live, cache_modifier=".cg"), decay[:, None]), live)


@jit
def _fold_in_scratch(
    statistics: gl.tuple,
    later: gl.tuple,
    room,
    has_earlier: gl.tensor,
    has_later: gl.tensor,
    queries: gl.tensor,
) -> gl.tuple:
    """The L2 does the addition. Beside the sums, registers would hold only a few loads at a time."""
    SUMS: gl.constexpr = later[0].type.layout
    sums = later[0]
    places, live = _places(room, queries, SUMS)
    maximum, total, decay, weight = fold_statistics((room, statistics[0], statistics[1]), later)
    if has_earlier:
        _decay_in_place(room, queries, decay, sums.shape[1])
        gl.atomic_add(places, scaled(sums, weight[:, None]), live, sem="relaxed")
    else:
        gl.store(places, sums, live, eviction_policy="evict_last")
    if has_later:
        sums = gl.zeros_like(sums)  # unused, so their registers are free
    else:
        sums = gl.load(places, live, cache_modifier=".cg")
    return sums, maximum, total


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
    if W.fold_words:
        if has_earlier | has_later:
            later = _fold_in_scratch(statistics, later, room, has_earlier, has_later, queries)
    else:
        SUMS: gl.constexpr = later[0].type.layout
        if has_earlier:
            later = fold((room.load(SUMS), statistics[0], statistics[1]), later)
        if has_later:
            room.store(later[0])
    return later
