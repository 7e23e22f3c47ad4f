"""A group of warps that takes half of each task's queries. Its softmax runs beside its own dots."""

from ...._kernels.softmax import MINUS_INFINITY, finite_or_zero
from ...kernels.masks import Scoring, keys_all_see, logits_of, masked
from ...kernels.queries import QuerySource, head_scale, into_fp16_range, scoring_of
from ...kernels.results import Output, Partials
from ...kernels.schedule import key_tiles
from ...kernels.tasks import Agenda, Task, deliver, read_task
from .buffers import BY_ROWS, EVERYWHERE, GROUP_QUERIES, Buffers, Ring, await_full, release
from .gluon import await_dots, gl, group_barrier, jit, mbarrier, publish_stores, start_dot

_TINY = gl.constexpr(1e-37)  # for a scale of 0, which would turn a masked score into NaN


@jit
def _prepare_queries(
    ring: Ring,
    source: QuerySource,
    kv_head: gl.tensor,
    HALF: gl.constexpr,
    ROWS: gl.constexpr,
    P: gl.constexpr,
) -> gl.tensor:
    """Each query's scale. It is made positive, so that the largest score is the largest logit."""
    DTYPE: gl.constexpr = source.query.dtype.element_ty
    CONVERTS: gl.constexpr = ring.parts[0].dtype != DTYPE
    scale = head_scale(source, kv_head, P)
    scales = gl.zeros([GROUP_QUERIES], gl.float32, ROWS) + gl.abs(scale)
    if CONVERTS or scale < 0:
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
            ring.parts[part].index(HALF).store(
                (parts[part] * factors[:, None]).to(ring.parts[0].dtype)
            )
        publish_stores()
        group_barrier()
    return gl.where(scales < _TINY, _TINY, scales)


@jit
def _start_scores(
    buffers: Buffers, tile: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    KEYS: gl.constexpr = buffers.key_ring.parts[0].shape[1]
    stage = await_full(buffers.key_ring, tile)
    scores = gl.zeros([GROUP_QUERIES, KEYS], gl.float32, LAYOUT)
    for part in gl.static_range(len(buffers.key_ring.parts)):
        keys = buffers.key_ring.parts[part].index(stage).permute((1, 0))
        queries = buffers.query_ring.parts[part].index(HALF)
        scores = start_dot(queries, keys, scores, use_acc=part > 0, is_async=True)
    return scores


@jit
def _softmax(
    scores: gl.tensor,
    maximum: gl.tensor,
    total: gl.tensor,
    scoring: Scoring,
    bounds: gl.tuple,
    first: gl.tensor,
    P: gl.constexpr,
) -> gl.tuple:
    """The weights, the new maximum and total, and the decay of the older sums."""
    span, clear_begin, clear_end = bounds
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    scale = scoring.scale  # which, without a cap or a bias, can join the subtraction
    if P.softcap or P.alibi:
        scores, scale = logits_of(scores, scoring, first, keys, 1, P), gl.full_like(scale, 1.0)
    if (first < clear_begin) | (first + scores.shape[1] > clear_end):
        scores = masked(scores, scoring, span, first, keys, 1, P)
    higher = gl.maximum(maximum, gl.max(scores, 1) * scale)
    shift = finite_or_zero(higher)
    factors, shifts = (
        gl.broadcast(scale[:, None], scores)[0],
        gl.broadcast(-shift[:, None], scores)[0],
    )
    weights, decay = gl.exp2(gl.fma(scores, factors, shifts)), gl.exp2(maximum - shift)
    return weights, higher, total * decay + gl.sum(weights, 1), decay


@jit
def _await_turn(buffers: Buffers, tile: gl.tensor, HALF: gl.constexpr, W: gl.constexpr) -> None:
    if W.tiling.parts == 2:
        mbarrier.wait(buffers.turns.index(HALF), (tile & 1) ^ (1 - HALF))


@jit
def _pass_turn(buffers: Buffers, HALF: gl.constexpr, W: gl.constexpr) -> None:
    if W.tiling.parts == 2:
        mbarrier.arrive(buffers.turns.index(1 - HALF))


@jit
def _attend(
    buffers: Buffers,
    source: QuerySource,
    task: Task,
    kv_head: gl.tensor,
    tile: gl.tensor,
    HALF: gl.constexpr,
    SUMS: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    KEYS: gl.constexpr = W.tiling.keys
    CHANNELS: gl.constexpr = P.heads.value_block
    DTYPE: gl.constexpr = buffers.value_ring.parts[0].dtype
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    SUM_ROWS: gl.constexpr = gl.SliceLayout(1, SUMS)
    first_query, first = task.first_query + HALF * GROUP_QUERIES, task.span.first
    scales = _prepare_queries(buffers.query_ring, source, kv_head, HALF, ROWS, P)
    queries = first_query + gl.arange(0, GROUP_QUERIES, ROWS)
    scoring = scoring_of(source, task.row_index, task.row, kv_head, queries, scales, P)
    clear_begin, clear_end = keys_all_see(task.span, scoring, first_query, GROUP_QUERIES, P)
    bounds, last = (task.span, clear_begin, clear_end), tile + key_tiles(task.span, W) - 1

    _await_turn(buffers, tile, HALF, W)
    pending = _start_scores(buffers, tile, HALF, SCORES)
    _pass_turn(buffers, HALF, W)
    scores = await_dots(0, deps=[pending])
    release(buffers.key_ring, tile)
    maximum = gl.full([GROUP_QUERIES], MINUS_INFINITY, gl.float32, ROWS)
    weights, maximum, total, _ = _softmax(
        scores, maximum, gl.zeros_like(maximum), scoring, bounds, first, P
    )
    operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
    sums = gl.zeros([GROUP_QUERIES, CHANNELS], gl.float32, SUMS)
    for before in range(tile, last):
        first += KEYS
        _await_turn(buffers, before + 1, HALF, W)
        pending_scores = _start_scores(buffers, before + 1, HALF, SCORES)
        values = buffers.value_ring.parts[0].index(await_full(buffers.value_ring, before))
        pending_sums = start_dot(operand, values, sums, is_async=True)
        _pass_turn(buffers, HALF, W)
        scores = await_dots(1, deps=[pending_scores])
        release(buffers.key_ring, before + 1)
        weights, maximum, total, decay = _softmax(scores, maximum, total, scoring, bounds, first, P)
        # This passes at once. Its branch keeps the assembler from moving the softmax past the wait.
        await_full(buffers.value_ring, before)
        sums, operand, weights = await_dots(0, deps=[pending_sums, operand, weights])
        release(buffers.value_ring, before)
        sums *= gl.convert_layout(decay, SUM_ROWS)[:, None]
        operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
    mbarrier.arrive(buffers.query_ring.free.index(0))
    values = buffers.value_ring.parts[0].index(await_full(buffers.value_ring, last))
    sums = start_dot(operand, values, sums)
    release(buffers.value_ring, last)
    total = gl.where(task.row.valid, total, float("nan"))
    return sums, gl.convert_layout(maximum, SUM_ROWS), gl.convert_layout(total, SUM_ROWS)


@jit
def _sit_out(
    buffers: Buffers, tile: gl.tensor, tiles: gl.tensor, HALF: gl.constexpr, W: gl.constexpr
) -> None:
    """A task with no queries for this group still needs its arrivals."""
    mbarrier.arrive(buffers.query_ring.free.index(0))
    for each in range(tile, tile + tiles):
        _await_turn(buffers, each, HALF, W)
        _pass_turn(buffers, HALF, W)
        await_full(buffers.key_ring, each)
        release(buffers.key_ring, each)
        await_full(buffers.value_ring, each)
        release(buffers.value_ring, each)


@jit
def _next_ticket(buffers: Buffers, served: gl.tensor) -> gl.tensor:
    await_full(buffers.query_ring, served)
    return gl.max(buffers.ticket.load(EVERYWHERE), 0)


@jit
def compute_half(
    buffers: Buffers,
    agenda: Agenda,
    source: QuerySource,
    output: Output,
    partials: Partials,
    HALF: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> None:
    CHANNELS: gl.constexpr = P.heads.value_block
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHANNELS, 16])
    tile, served = gl.to_tensor(0), gl.to_tensor(0)
    ticket = _next_ticket(buffers, served)
    while ticket >= 0:
        task, kv_head = read_task(agenda, ticket // P.heads.kv_heads, ""), ticket % P.heads.kv_heads
        if task.first_query + HALF * GROUP_QUERIES < task.row.tokens * P.heads.group:
            state = _attend(buffers, source, task, kv_head, tile, HALF, SUMS, P, W)
            in_tile = HALF * GROUP_QUERIES + gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, SUMS))
            channels = gl.arange(0, CHANNELS, gl.SliceLayout(0, SUMS))
            deliver(output, partials, state, task, kv_head, in_tile, channels, P)
        else:
            _sit_out(buffers, tile, key_tiles(task.span, W), HALF, W)
        tile, served = tile + key_tiles(task.span, W), served + 1
        ticket = _next_ticket(buffers, served)
