"""A batch-invariant task's fold so far. Registers cannot hold its sums twice, so they wait in the L2.

Each thread reads back only what it wrote.
"""

from ...._kernels.softmax import MINUS_INFINITY
from ...kernels.masks import Span
from ...kernels.order import fold
from ...kernels.results import Partials
from .gluon import gl, jit
from .rings import GROUP_QUERIES


@jit
def _pointers(
    partials: Partials, HALF: gl.constexpr, SUMS: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """This group's room, after the pieces' states. A warp's part of an access is contiguous."""
    CHANNELS: gl.constexpr = SUMS.instr_shape[1]
    program = gl.program_id(1) + gl.num_programs(1) * gl.program_id(2)
    group = 2 * (gl.program_id(0) + gl.num_programs(0) * program) + HALF
    start = (partials.size * (P.value_format.channels + 2) + 15) // 16 * 16
    queries = gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, SUMS))[:, None]
    channels = gl.arange(0, CHANNELS, gl.SliceLayout(0, SUMS))[None, :]
    rows = partials.buffer + start + group * (GROUP_QUERIES * CHANNELS) + queries * 8
    return rows + channels % 8 + channels // 8 * (8 * GROUP_QUERIES)


@jit
def no_state(SUMS: gl.constexpr) -> gl.tuple:
    CHANNELS: gl.constexpr = SUMS.instr_shape[1]
    sums = gl.zeros([GROUP_QUERIES, CHANNELS], gl.float32, SUMS)
    total = gl.zeros([GROUP_QUERIES], gl.float32, gl.SliceLayout(1, SUMS))
    return sums, total + MINUS_INFINITY, total


@jit
def fold_in(
    state: gl.tuple,
    later: gl.tuple,
    partials: Partials,
    span: Span,
    segment: Span,
    HALF: gl.constexpr,
    P: gl.constexpr,
) -> gl.tuple:
    """The span's state up to this segment, whose own is `later`. Of `state`, the sums are not used."""
    SUMS: gl.constexpr = later[0].type.layout
    pointers = _pointers(partials, HALF, SUMS, P)
    if segment.first > span.first:
        later = fold((gl.load(pointers, cache_modifier=".cg"), state[1], state[2]), later)
    if segment.end < span.end:
        gl.store(pointers, later[0], cache_modifier=".cg")
    return later
