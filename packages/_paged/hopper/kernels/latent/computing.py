"""The two groups of warps that hold the sums, each of half of the latent's channels."""

from typing import Any

from ....kernels.masks import Span, keys_all_see, logits_of, masked
from ....kernels.order import multiply_add, segment_from, tile_totals, total_of
from ....kernels.queries import QuerySource, head_scale, scoring_of
from ....kernels.results import Output, Partials, finish, store_partials
from ....kernels.schedule import key_tiles
from ....kernels.softmax import MINUS_INFINITY, finite_or_zero
from ....kernels.tasks import Task
from ..folds import fold_in, no_statistics, room_for_sums
from ..gluon import await_dots, gl, group_barrier, jit, mbarrier, publish_stores, start_dot
from ..rings import GROUP_QUERIES, await_free, await_full, release, task_in
from .buffers import Buffers


@jit
def _values(buffers: Buffers, stage: gl.tensor, HALF: gl.constexpr) -> Any:
    CHANNELS: gl.constexpr = buffers.key_ring.parts[0].shape[2] // 2
    return buffers.key_ring.parts[0].index(stage).slice(HALF * CHANNELS, CHANNELS, 1)


@jit
def _send(buffers: Buffers) -> None:
    group_barrier()
    mbarrier.arrive(buffers.weight_ring.full.index(0))


@jit
def _lead(
    buffers: Buffers,
    source: QuerySource,
    task: Task,
    span: Span,
    counts: gl.tuple,
    SUMS: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    """The follower gets a message for each tile, and one more for each span."""
    KEYS: gl.constexpr = W.tiling.keys
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    SUM_ROWS: gl.constexpr = gl.SliceLayout(1, SUMS)
    tile, spans, served = counts
    kv_head, first, end = gl.to_tensor(0), span.first, tile + key_tiles(span, W)
    queries = task.first_query + gl.arange(0, GROUP_QUERIES, ROWS)
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    totals = gl.zeros([GROUP_QUERIES], gl.float32, ROWS)
    scales = totals + head_scale(source, kv_head, P)
    scoring = scoring_of(source, task.row_index, task.row, kv_head, queries, scales, P)
    clear_begin, clear_end = keys_all_see(span, scoring, task.first_query, GROUP_QUERIES, P)
    maximum = gl.full([GROUP_QUERIES], MINUS_INFINITY, gl.float32, ROWS)
    sums = gl.zeros([GROUP_QUERIES, P.heads.main_block // 2], gl.float32, SUMS)
    if P.batch_invariant:
        totals = tile_totals(gl.zeros([GROUP_QUERIES, KEYS], gl.float32, SCORES), 1, P)
    for each in range(tile, end):
        stage = await_full(buffers.key_ring, each)
        if P.key_format.element.bytes == 1:
            publish_stores()  # the copying group's
        pending = gl.zeros([GROUP_QUERIES, KEYS], gl.float32, SCORES)
        for part in gl.static_range(len(buffers.key_ring.parts)):
            pending = start_dot(
                buffers.query_ring.parts[part].index(0),
                buffers.key_ring.parts[part].index(stage).permute((1, 0)),
                pending, use_acc=part > 0, is_async=True,
            )  # fmt: skip
        biases = buffers.biases.index(stage).load(keys.type.layout)
        await_free(buffers.weight_ring, each + spans)
        scores = await_dots(0, deps=[pending])
        if (each == end - 1) & (span.end == task.span.end):
            release(buffers.query_ring, served)
        logits = logits_of(scores, scoring, first, keys, 1, P) + biases[None, :]
        if P.several_tokens:  # noqa: SIM102  # Triton compiles both sides of an `and`
            if (first < clear_begin) | (first + KEYS > clear_end):
                logits = masked(logits, scoring, span, first, keys, 1, P)
        previous, maximum = maximum, gl.maximum(maximum, gl.max(logits, 1))
        shift = finite_or_zero(maximum)
        decay, weights = gl.exp2(previous - shift), gl.exp2(logits - shift[:, None])
        rounded = weights.to(buffers.weight_ring.parts[0].dtype)
        buffers.statistics.index(0).store(decay)
        buffers.weight_ring.parts[0].index(0).store(rounded)
        publish_stores()
        _send(buffers)
        sums *= gl.convert_layout(decay, SUM_ROWS)[:, None]
        operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, SUMS, 2))
        pending_sums = start_dot(operand, _values(buffers, stage, 0), sums, is_async=True)
        if P.batch_invariant:
            decay = gl.convert_layout(decay, gl.SliceLayout(1, totals.type.layout))
            totals = multiply_add(totals, decay[:, None], tile_totals(weights, 1, P))
        else:
            totals = totals * decay + gl.sum(weights, 1)
        first += KEYS
        sums, operand = await_dots(0, deps=[pending_sums, operand])
        release(buffers.key_ring, each)
    if P.batch_invariant:
        totals = gl.convert_layout(total_of(totals, 1), ROWS)
    totals = gl.where(task.row.valid, totals, float("nan"))
    await_free(buffers.weight_ring, end + spans)
    buffers.statistics.index(0).store(maximum)
    buffers.statistics.index(1).store(totals)
    _send(buffers)
    return sums, gl.convert_layout(maximum, SUM_ROWS), gl.convert_layout(totals, SUM_ROWS)


@jit
def _follow(
    buffers: Buffers,
    tile: gl.tensor,
    end: gl.tensor,
    spans: gl.tensor,
    SUMS: gl.constexpr,
    P: gl.constexpr,
) -> gl.tuple:
    ROWS: gl.constexpr = gl.SliceLayout(1, SUMS)
    messages = buffers.weight_ring
    sums = gl.zeros([GROUP_QUERIES, P.heads.main_block // 2], gl.float32, SUMS)
    for each in range(tile, end):
        stage = await_full(buffers.key_ring, each)
        await_full(messages, each + spans)
        sums *= buffers.statistics.index(0).load(ROWS)[:, None]
        sums = start_dot(messages.parts[0].index(0), _values(buffers, stage, 1), sums)
        group_barrier()
        release(buffers.key_ring, each)
        release(messages, each + spans)
    await_full(messages, end + spans)
    state = sums, buffers.statistics.index(0).load(ROWS), buffers.statistics.index(1).load(ROWS)
    group_barrier()
    release(messages, end + spans)
    return state


@jit
def _state_of(
    buffers: Buffers,
    source: QuerySource,
    task: Task,
    span: Span,
    counts: gl.tuple,
    HALF: gl.constexpr,
    SUMS: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    """Of a span of the task's keys. `counts` has the tiles, the spans and the tasks before it."""
    if HALF == 0:
        state = _lead(buffers, source, task, span, counts, SUMS, P, W)
    else:
        state = _follow(buffers, counts[0], counts[0] + key_tiles(span, W), counts[1], SUMS, P)
    return state


@jit
def _next_task(buffers: Buffers, served: gl.tensor) -> Task:
    await_full(buffers.query_ring, served)
    return task_in(buffers.task)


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
    CHANNELS: gl.constexpr = P.heads.main_block // 2
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHANNELS, 16])
    tile, served, kv_head = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    task, segments = _next_task(buffers, served), gl.to_tensor(0)
    while task.row_index >= 0:
        span, end = task.span, tile + key_tiles(task.span, W)
        if HALF == 1:
            release(buffers.query_ring, served)
        if P.batch_invariant:
            folded, first = no_statistics(SUMS), span.first
            state = gl.zeros([GROUP_QUERIES, CHANNELS], gl.float32, SUMS), folded[0], folded[1]
            room, more = room_for_sums(partials, HALF, SUMS, P, W), gl.to_tensor(True)
            count = task.row.tokens * P.heads.group - task.first_query
            while more:
                segment, counts = segment_from(task.row, span, first, P), (tile, segments, served)
                later = _state_of(buffers, source, task, segment, counts, HALF, SUMS, P, W)
                more = segment.end < span.end
                state = fold_in(
                    (state[1], state[2]), later, room, first > span.first, more, count, W
                )
                tile, first, segments = tile + key_tiles(segment, W), segment.end, segments + 1
        else:
            state = _state_of(buffers, source, task, span, (tile, served, served), HALF, SUMS, P, W)
        in_tile = gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, SUMS))
        channels = HALF * CHANNELS + gl.arange(0, CHANNELS, gl.SliceLayout(0, SUMS))
        queries = task.first_query + in_tile
        live = queries < task.row.tokens * P.heads.group
        if task.partial >= 0:
            store_partials(partials, state, task.partial + in_tile, live, channels, P)
        else:
            finish(output, state, task.row_index, task.row, kv_head, queries, live, channels, P)
        tile, served = end, served + 1
        task = _next_task(buffers, served)
