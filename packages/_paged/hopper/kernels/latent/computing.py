"""The two groups of warps that hold the sums, each of half of the latent's channels."""

from typing import Any

from ....kernels.masks import Span, keys_all_see, logits_of, masked
from ....kernels.order import multiply_add, segment_from, tile_totals, total_of
from ....kernels.queries import QuerySource, head_scale, scoring_of
from ....kernels.results import Output, Partials, normalised, out_pointers, store_partials
from ....kernels.schedule import key_tiles
from ....kernels.softmax import MINUS_INFINITY, finite_or_zero
from ....kernels.tasks import Task
from ..folds import fold_in, no_statistics, room_for_sums
from ..gluon import (
    await_dots,
    constexpr_function,
    gl,
    group_barrier,
    jit,
    publish_stores,
    start_dot,
)
from ..rings import GROUP_QUERIES, await_free, await_full, release, stage_of, task_in, unknown_zero
from .buffers import Buffers, announce_stores, registers


@jit
def _values(buffers: Buffers, stage: gl.tensor, HALF: gl.constexpr) -> Any:
    return buffers.key_rings[HALF].parts[0].index(stage)


@jit
def _start_scores(
    buffers: Buffers,
    tile: gl.tensor,
    SCORES: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    """And the tile's stage."""
    CHANNELS: gl.constexpr = P.heads.main_block // 2
    KEYS: gl.constexpr = W.tiling.keys
    queries, rings, only = buffers.query_ring.parts, buffers.key_rings, unknown_zero(tile)
    pending = gl.zeros([GROUP_QUERIES, KEYS], gl.float32, SCORES)
    for half in gl.static_range(2):
        stage = await_full(rings[half], tile)
        if P.key_format.element.bytes == 1:
            publish_stores()  # the copying group's
        pending = start_dot(
            queries[0].index(only).slice(half * CHANNELS, CHANNELS, 1),
            _values(buffers, stage, half).permute((1, 0)),
            pending, use_acc=half > 0, is_async=True,
        )  # fmt: skip
    if P.heads.tail_block:
        ropes = rings[0].parts[1].index(stage).permute((1, 0))
        pending = start_dot(queries[1].index(only), ropes, pending, is_async=True)
    return pending, stage


@jit
def _early_and_late(logits: gl.tensor) -> gl.tuple:
    """The two halves of the keys. No value changes its register."""
    KEYS: gl.constexpr = logits.shape[1] // 2
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    early, late = gl.split(logits.reshape(GROUP_QUERIES, 2, KEYS).permute(0, 2, 1))
    return (
        gl.convert_layout(early, LAYOUT, assert_trivial=True),
        gl.convert_layout(late, LAYOUT, assert_trivial=True),
    )


@jit
def _rejoined(early: gl.tensor, late: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    whole = gl.join(early, late).permute(0, 2, 1).reshape(GROUP_QUERIES, 2 * early.shape[1])
    return gl.convert_layout(whole, LAYOUT, assert_trivial=True)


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
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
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
        pending, stage = _start_scores(buffers, each, SCORES, P, W)
        biases = buffers.biases.index(stage).load(keys.type.layout)
        scores = await_dots(0, deps=[pending])
        logits = logits_of(scores, scoring, first, keys, 1, P) + biases[None, :]
        if P.several_tokens:  # noqa: SIM102  # Triton compiles both sides of an `and`
            if (first < clear_begin) | (first + KEYS > clear_end):
                logits = masked(logits, scoring, span, first, keys, 1, P)
        early, late = _early_and_late(logits)
        top = gl.convert_layout(gl.max(gl.maximum(early, late), 1), ROWS, assert_trivial=True)
        previous, maximum = maximum, gl.maximum(maximum, top)
        shift = finite_or_zero(maximum)
        decay = gl.exp2(previous - shift)
        shift = gl.convert_layout(shift, gl.SliceLayout(1, early.type.layout), assert_trivial=True)
        sums *= gl.convert_layout(decay, SUM_ROWS)[:, None]
        # The tensor cores idle until the first weights are there, so they start on half the keys.
        values = _values(buffers, stage, 0)
        early = gl.exp2(early - shift[:, None])
        early_operand = gl.convert_layout(early.to(values.dtype), OPERAND)
        pending_sums = start_dot(early_operand, values.slice(0, KEYS // 2), sums, is_async=True)
        await_free(buffers.weight_ring, each + spans)
        late = gl.exp2(late - shift[:, None])
        late_operand = gl.convert_layout(late.to(values.dtype), OPERAND)
        buffers.statistics.index(0).store(decay)
        rounded = _rejoined(early.to(values.dtype), late.to(values.dtype), SCORES)
        buffers.weight_ring.parts[0].index(0).store(rounded)
        announce_stores(buffers.weight_ring, each + spans)
        pending_sums = start_dot(
            late_operand, values.slice(KEYS // 2, KEYS // 2), pending_sums, is_async=True
        )
        if (each == end - 1) & (span.end == task.span.end):
            release(buffers.query_ring, served)
        weights = _rejoined(early, late, SCORES)
        if P.batch_invariant:
            decay = gl.convert_layout(decay, gl.SliceLayout(1, totals.type.layout))
            totals = multiply_add(totals, decay[:, None], tile_totals(weights, 1, P))
        else:
            totals = totals * decay + gl.sum(weights, 1)
        first += KEYS
        sums, _, _ = await_dots(0, deps=[pending_sums, early_operand, late_operand])
        release(buffers.key_rings[0], each)
    if P.batch_invariant:
        totals = gl.convert_layout(total_of(totals, 1), ROWS)
    totals = gl.where(task.row.valid, totals, float("nan"))
    await_free(buffers.weight_ring, end + spans)
    buffers.statistics.index(0).store(maximum)
    buffers.statistics.index(1).store(totals)
    announce_stores(buffers.weight_ring, end + spans)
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
    # From there the weights free their stage sooner, if they fit beside 128 sums.
    IN_REGISTERS: gl.constexpr = registers(P)[0] > 160
    messages, ring = buffers.weight_ring, buffers.key_rings[1]
    sums = gl.zeros([GROUP_QUERIES, P.heads.main_block // 2], gl.float32, SUMS)
    for each in range(tile, end):
        await_full(messages, each + spans)
        weights, decay = messages.parts[0].index(0), buffers.statistics.index(0).load(ROWS)
        if IN_REGISTERS:
            weights = weights.load(gl.DotOperandLayout(0, SUMS, 2))
            group_barrier()
            release(messages, each + spans)
        else:
            publish_stores()  # the leader's
        sums *= decay[:, None]
        sums = start_dot(weights, _values(buffers, stage_of(ring, each), 1), sums)
        group_barrier()
        if not IN_REGISTERS:
            release(messages, each + spans)
        release(ring, each)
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


@constexpr_function
def _in_runs_of_four(channels: int) -> Any:
    """The sums' layout, after a row's four threads have traded to hold four neighbours each."""
    own, lanes = [1 << bit for bit in range(channels.bit_length() - 1)], [8, 4]
    return gl.DistributedLinearLayout(
        [*([0, step] for step in own if step not in lanes), [8, 0]],
        [*([0, step] for step in lanes), [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]], [], [GROUP_QUERIES.value, channels],
    )  # fmt: skip


@jit
def _store_result(
    output: Output, result: gl.tensor, task: Task, HALF: gl.constexpr, P: gl.constexpr
) -> None:
    """A dot leaves a thread 4 bytes in a row, which would fill half a sector of memory at a time."""
    CHANNELS: gl.constexpr = result.shape[1]
    LAYOUT: gl.constexpr = _in_runs_of_four(CHANNELS)
    queries = task.first_query + gl.arange(0, GROUP_QUERIES, gl.SliceLayout(1, LAYOUT))
    channels = HALF * CHANNELS + gl.arange(0, CHANNELS, gl.SliceLayout(0, LAYOUT))
    live = queries < task.row.tokens * P.heads.group
    pointers, mask = out_pointers(output, task.row_index, task.row, 0, queries, live, channels, P)
    gl.store(pointers, gl.convert_layout(result, LAYOUT), mask)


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
            result = normalised(
                output, state, task.row_index, task.row, kv_head, queries, live, channels, P
            )
            _store_result(output, result.to(output.out.dtype.element_ty), task, HALF, P)
        tile, served = end, served + 1
        task = _next_task(buffers, served)
