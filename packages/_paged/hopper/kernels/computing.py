"""A group of warps that takes half of each task's queries. Its softmax runs beside its own dots."""

from ...kernels.masks import Scoring, keys_all_see, logits_of, masked
from ...kernels.order import multiply_add, next_edge, tile_totals, total_of
from ...kernels.queries import QuerySource, head_scale, into_fp16_range, scoring_of
from ...kernels.results import Output, Partials, normalised, out_pointers, store_partials
from ...kernels.schedule import key_tiles
from ...kernels.softmax import MINUS_INFINITY, above_zero, factor_and_shift, finite_or_zero
from ...kernels.tasks import Task, partial_index
from .buffers import Buffers
from .folds import fold_in, no_statistics, room_for_sums
from .gluon import await_dots, gl, group_barrier, jit, publish_stores, start_dot
from .rings import (
    BY_ROWS,
    EVERYWHERE,
    GROUP_QUERIES,
    Ring,
    await_full,
    even_then_odd,
    release,
    task_in,
)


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
    DTYPE: gl.constexpr = source.query.dtype.element_ty
    CONVERTS: gl.constexpr = ring.parts[0].dtype != DTYPE
    scale = head_scale(source, kv_head, P)
    scales = gl.zeros([GROUP_QUERIES], gl.float32, ROWS) + gl.abs(scale)
    if CONVERTS or W.tiling.parts == 2 or scale < 0:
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
                even_then_odd(queries) if W.tiling.parts == 2 and part == 0 else queries
            )
        publish_stores()
        group_barrier()
    return above_zero(scales)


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
def _in_columns(values: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """A thread has two of each 8 columns, so a reduction of the new axis stays in its registers."""
    return values.reshape(values.shape[0], values.shape[1] // COLUMNS, COLUMNS)


@jit
def _logits(
    scores: gl.tensor,
    top: gl.tensor,
    scoring: Scoring,
    bounds: gl.tuple,
    first: gl.tensor,
    P: gl.constexpr,
) -> gl.tuple:
    """The logits over their scale, that scale, and the new top: the largest of them so far."""
    span, clear_begin, clear_end = bounds
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    scale = scoring.scale  # which, without a cap or a bias, can join the subtraction
    if P.softcap or P.alibi:
        scores, scale = logits_of(scores, scoring, first, keys, 1, P), gl.full_like(scale, 1.0)
    if (first < clear_begin) | (first + scores.shape[1] > clear_end):
        scores = masked(scores, scoring, span, first, keys, 1, P)
    # One chain over a row would wait for each of its own steps.
    largest = gl.convert_layout(gl.max(gl.max(_in_columns(scores, 16), 1), 1), scale.type.layout)
    return scores, scale, gl.maximum(top, largest)


@jit
def _weights(logits: gl.tensor, factor: gl.tensor, shift: gl.tensor) -> gl.tensor:
    factors = gl.broadcast(factor[:, None], logits)[0]
    shifts = gl.broadcast(shift[:, None], logits)[0]
    return gl.exp2(gl.fma(logits, factors, shifts))


@jit
def _totals(weights: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """Threads add theirs together only at the end."""
    return tile_totals(weights, 1, P) if P.batch_invariant else gl.sum(_in_columns(weights, 8), 1)


@jit
def _beside_sums(sums: gl.tensor, maximum: gl.tensor, total: gl.tensor) -> gl.tuple:
    ROWS: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    return sums, gl.convert_layout(maximum, ROWS), gl.convert_layout(total, ROWS)


@jit
def _state_of(
    buffers: Buffers,
    partials: Partials,
    task: Task,
    scoring: Scoring,
    tile: gl.tensor,
    served: gl.tensor,
    HALF: gl.constexpr,
    SUMS: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    """The online softmax over the task's keys."""
    KEYS: gl.constexpr = W.tiling.keys
    CHANNELS: gl.constexpr = P.heads.value_block
    DTYPE: gl.constexpr = buffers.value_ring.parts[0].dtype
    ROWS: gl.constexpr = scoring.scale.type.layout
    SCORES: gl.constexpr = ROWS.parent
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    SUM_ROWS: gl.constexpr = gl.SliceLayout(1, SUMS)
    first_query, span, first = task.first_query + HALF * GROUP_QUERIES, task.span, task.span.first
    clear_begin, clear_end = keys_all_see(span, scoring, first_query, GROUP_QUERIES, P)
    bounds, last = (span, clear_begin, clear_end), tile + key_tiles(span, W) - 1

    pending = _start_scores(buffers, tile, HALF, SCORES)
    scores = await_dots(0, deps=[pending])
    release(buffers.key_ring, tile)
    maximum = gl.full([GROUP_QUERIES], MINUS_INFINITY, gl.float32, ROWS)
    logits, scale, top = _logits(scores, maximum, scoring, bounds, first, P)
    maximum = gl.maximum(maximum, top * scale)
    factor, shift = factor_and_shift(top, scale)
    weights = _weights(logits, factor, shift)
    totals = _totals(weights, P)
    TOTAL_ROWS: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
    sums = gl.zeros([GROUP_QUERIES, CHANNELS], gl.float32, SUMS)
    if P.batch_invariant:
        folded, edge = no_statistics(SUMS), next_edge(task.row, first, P)
        first_edge, count = edge, task.row.tokens * P.heads.group - first_query
        room = room_for_sums(partials, HALF, SUMS, P, W)
    for before in range(tile, last):
        first += KEYS
        if P.batch_invariant:  # a segment starts afresh, beside the last dot of the one before
            ended = maximum
            top = gl.where(first == edge, MINUS_INFINITY, top)
            maximum = gl.where(first == edge, MINUS_INFINITY, maximum)
        pending_scores = _start_scores(buffers, before + 1, HALF, SCORES)
        values = buffers.value_ring.parts[0].index(await_full(buffers.value_ring, before))
        pending_sums = start_dot(operand, values, sums, is_async=True)
        scores = await_dots(1, deps=[pending_scores])
        release(buffers.key_ring, before + 1)
        logits, scale, top = _logits(scores, top, scoring, bounds, first, P)
        higher = gl.maximum(maximum, top * scale)  # a bare product could fuse with the subtraction
        factor, shift = factor_and_shift(top, scale)
        decay, maximum = gl.exp2(maximum - finite_or_zero(higher)), higher
        # This passes at once. Its branch keeps the assembler from moving the maxima past the wait.
        await_full(buffers.value_ring, before)
        sums, decay = await_dots(0, deps=[pending_sums, decay])
        release(buffers.value_ring, before)
        if P.batch_invariant:  # noqa: SIM102  # Triton compiles both sides of an `and`
            if first == edge:
                later = _beside_sums(sums, ended, total_of(totals, 1))
                state = fold_in(folded, later, room, edge > first_edge, True, count, W)
                folded, edge = (state[1], state[2]), next_edge(task.row, edge, P)
                sums, totals = gl.zeros_like(sums), gl.zeros_like(totals)
        # In one block, the rescaling and the conversion fill the gaps between the exponentials.
        weights = _weights(logits, factor, shift)
        total_decay = gl.convert_layout(decay, TOTAL_ROWS)[:, None]
        if P.batch_invariant:
            totals = multiply_add(totals, total_decay, _totals(weights, P))
        else:
            totals = totals * total_decay + _totals(weights, P)
        sums *= gl.convert_layout(decay, SUM_ROWS)[:, None]
        operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
    release(buffers.query_ring, served)
    values = buffers.value_ring.parts[0].index(await_full(buffers.value_ring, last))
    sums = start_dot(operand, values, sums)
    release(buffers.value_ring, last)
    total = total_of(totals, 1) if P.batch_invariant else gl.sum(totals, 1)
    state = _beside_sums(sums, maximum, gl.where(task.row.valid, total, float("nan")))
    if P.batch_invariant:
        state = fold_in(folded, state, room, edge > first_edge, False, count, W)
    return state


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
    SUMS: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, W.tiling.keys, 16])
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    first_query = task.first_query + HALF * GROUP_QUERIES
    scales = _prepare_queries(buffers.query_ring, source, kv_head, HALF, ROWS, P, W)
    queries = first_query + gl.arange(0, GROUP_QUERIES, ROWS)
    scoring = scoring_of(source, task.row_index, task.row, kv_head, queries, scales, P)
    return _state_of(buffers, partials, task, scoring, tile, served, HALF, SUMS, P, W)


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
) -> None:
    CHANNELS: gl.constexpr = P.heads.value_block
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHANNELS, 16])
    tile, served = gl.to_tensor(0), gl.to_tensor(0)
    kv_head = _next_head(buffers, served)
    while kv_head >= 0:
        task = task_in(buffers.task)
        if task.first_query + HALF * GROUP_QUERIES < task.row.tokens * P.heads.group:
            state = _attend(
                buffers, source, partials, task, kv_head, tile, served, HALF, SUMS, P, W
            )
            _deliver(output, partials, state, task, kv_head, HALF, P)
        else:
            _sit_out(buffers, served, tile, key_tiles(task.span, W))
        tile, served = tile + key_tiles(task.span, W), served + 1
        kv_head = _next_head(buffers, served)
