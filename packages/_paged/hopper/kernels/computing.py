"""A group of warps that takes half of each task's queries."""

from ...kernels.queries import QuerySource, head_scale, into_fp16_range, scoring_of
from ...kernels.results import Output, Partials, normalised, out_pointers, store_partials
from ...kernels.schedule import key_tiles
from ...kernels.softmax import above_zero
from ...kernels.tasks import Task, partial_index
from .buffers import Buffers
from .fp8_loop import fp8_state_of
from .gluon import gl, group_barrier, jit, publish_stores
from .loop import state_of
from .rings import BY_ROWS, EVERYWHERE, GROUP_QUERIES, Ring, await_full, release, task_in
from .turns import await_turn, pass_turn
from .widening import dealt_out


@jit
def _prepare_queries(
    ring: Ring,
    source: QuerySource,
    kv_head: gl.tensor,
    HALF: gl.constexpr,
    ROWS: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tensor:
    """Each query's scale. It is made positive, so that the largest score is the largest logit."""
    DTYPE: gl.constexpr = ring.parts[0].dtype if P.fp8_query else source.query.dtype.element_ty
    CONVERTS: gl.constexpr = ring.parts[0].dtype != DTYPE
    scale = head_scale(source, kv_head, P)
    scales = gl.zeros([GROUP_QUERIES], gl.float32, ROWS) + gl.abs(scale)
    if CONVERTS or W.tiling.parts > 1 or scale < 0:
        factors = gl.zeros([GROUP_QUERIES], gl.float32, gl.SliceLayout(1, BY_ROWS))
        parts = ()
        for part in gl.static_range(len(ring.parts)):
            parts += (
                ring.parts[part].index(HALF).load(BY_ROWS).to(DTYPE, bitcast=True).to(gl.float32),
            )
            factors = gl.maximum(factors, gl.max(gl.abs(parts[part]), 1))
        if CONVERTS:
            factors, down = into_fp16_range(factors)
            scales *= gl.convert_layout(down, ROWS)
        else:
            factors = gl.full_like(factors, 1.0)
        factors *= gl.where(scale < 0, -1.0, 1.0)
        for part in gl.static_range(len(ring.parts)):
            queries = (parts[part] * factors[:, None]).to(ring.parts[0].dtype)
            ring.parts[part].index(HALF).store(
                dealt_out(queries, W.tiling.parts if part == 0 else 1)
            )
        publish_stores()
        group_barrier()
    return above_zero(scales)


@jit
def _attend(
    buffers: Buffers,
    source: QuerySource,
    partials: Partials,
    task: Task,
    kv_head: gl.tensor,
    tile: gl.tensor,
    served: gl.tensor,
    HALF: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
    H: gl.constexpr,
) -> gl.tuple:
    DEPTH: gl.constexpr = 32 if H.fp8_dots else 16
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, W.tiling.keys, DEPTH])
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    first_query = task.first_query + HALF * GROUP_QUERIES
    scales = _prepare_queries(buffers.query_ring, source, kv_head, HALF, ROWS, P, W)
    queries = first_query + gl.arange(0, GROUP_QUERIES, ROWS)
    scoring = scoring_of(source, task.row_index, task.row, kv_head, queries, scales, P)
    if H.fp8_dots:
        state = fp8_state_of(buffers, task, scoring, tile, served, HALF, P, W)
    else:
        state = state_of(buffers, partials, task, scoring, tile, served, HALF, P, W, H)
    return state


@jit
def _sit_out(buffers: Buffers, served: gl.tensor, tile: gl.tensor, tiles: gl.tensor) -> None:
    """A task with no queries for this group still needs its arrivals."""
    release(buffers.query_ring, served)
    for each in range(tile, tile + tiles):
        await_full(buffers.key_ring, each)
        release(buffers.key_ring, each)
        await_full(buffers.value_ring, each)
        release(buffers.value_ring, each)


@jit
def _deliver(
    output: Output,
    partials: Partials,
    state: gl.tuple,
    task: Task,
    kv_head: gl.tensor,
    HALF: gl.constexpr,
    P: gl.constexpr,
) -> None:
    SUMS: gl.constexpr = state[0].type.layout
    CHANNELS: gl.constexpr = P.heads.value_block
    first, count = task.first_query + HALF * GROUP_QUERIES, task.row.tokens * P.heads.group
    queries = first + gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, SUMS))
    channels = gl.arange(0, CHANNELS, gl.SliceLayout(0, SUMS))
    if task.partial >= 0:
        index = partial_index(task, kv_head, queries, P)
        store_partials(partials, state, index, queries < count, channels, P)
    else:
        result = normalised(
            output, state, task.row_index, task.row, kv_head, queries, queries < count, channels, P
        )
        # As the tensor cores leave it, each store would fill half a sector.
        result = gl.convert_layout(result.to(output.out.dtype.element_ty), BY_ROWS)
        rows = first + gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, BY_ROWS))
        columns = gl.arange(0, CHANNELS, gl.SliceLayout(0, BY_ROWS))
        pointers, mask = out_pointers(
            output, task.row_index, task.row, kv_head, rows, rows < count, columns, P
        )
        gl.store(pointers, result, mask)


@jit
def _next_head(buffers: Buffers, served: gl.tensor) -> gl.tensor:
    await_full(buffers.query_ring, served)
    return gl.max(buffers.kv_head.load(EVERYWHERE), 0)


@jit
def compute_half(
    buffers: Buffers,
    source: QuerySource,
    output: Output,
    partials: Partials,
    HALF: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
    H: gl.constexpr,
) -> None:
    tile, served = gl.to_tensor(0), gl.to_tensor(0)
    if H.take_turns and HALF == 1:
        pass_turn(HALF, gl.to_tensor(True))
    kv_head = _next_head(buffers, served)
    while kv_head >= 0:
        task = task_in(buffers.task)
        if task.first_query + HALF * GROUP_QUERIES < task.row.tokens * P.heads.group:
            state = _attend(buffers, source, partials, task, kv_head, tile, served, HALF, P, W, H)
            _deliver(output, partials, state, task, kv_head, HALF, P)
        else:
            _sit_out(buffers, served, tile, key_tiles(task.span, W))
        tile, served = tile + key_tiles(task.span, W), served + 1
        kv_head = _next_head(buffers, served)
    if H.take_turns and HALF == 0:
        await_turn(HALF, gl.to_tensor(True))  # which leaves the barrier as it was found
