"""The online softmax over a task's keys, which a group of warps runs beside its own dots."""

from ...kernels.masks import Scoring, keys_all_see
from ...kernels.order import multiply_add, next_edge, tile_totals, total_of
from ...kernels.results import Partials
from ...kernels.schedule import key_tiles
from ...kernels.softmax import MINUS_INFINITY, factor_and_shift, finite_or_zero
from ...kernels.tasks import Task
from .buffers import Buffers
from .folds import fold_in, no_statistics, room_for_sums
from .gluon import await_dots, gl, jit, start_dot
from .rings import GROUP_QUERIES, await_full, release, unknown_zero
from .scores import beside_sums, logits_and_top, start_scores, thread_totals, weights_of
from .turns import await_turn, pass_turn
from .widening import gathered


@jit
def _totals(weights: gl.tensor, P: gl.constexpr) -> gl.tensor:
    return tile_totals(weights, 1, P) if P.batch_invariant else thread_totals(weights)


@jit
def state_of(
    buffers: Buffers,
    partials: Partials,
    task: Task,
    scoring: Scoring,
    tile: gl.tensor,
    served: gl.tensor,
    HALF: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
    H: gl.constexpr,
) -> gl.tuple:
    KEYS: gl.constexpr = W.tiling.keys
    CHANNELS: gl.constexpr = P.heads.value_block
    WIDE: gl.constexpr = P.key_format.channels > 128
    DTYPE: gl.constexpr = buffers.value_ring.parts[0].dtype
    ROWS: gl.constexpr = scoring.scale.type.layout
    SCORES: gl.constexpr = ROWS.parent
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHANNELS, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    first_query, span, first = task.first_query + HALF * GROUP_QUERIES, task.span, task.span.first
    clear_begin, clear_end = keys_all_see(span, scoring, first_query, GROUP_QUERIES, P)
    bounds, last = (span, clear_begin, clear_end), tile + key_tiles(span, W) - 1
    both = task.first_query + GROUP_QUERIES < task.row.tokens * P.heads.group

    half = HALF + unknown_zero(tile) if WIDE else HALF
    pending = start_scores(buffers, await_full(buffers.key_ring, tile), half, SCORES)
    scores = await_dots(0, deps=[pending])
    release(buffers.key_ring, tile)
    maximum = gl.full([GROUP_QUERIES], MINUS_INFINITY, gl.float32, ROWS)
    logits, scale, top = logits_and_top(scores, maximum, scoring, bounds, first, P)
    maximum = gl.maximum(maximum, top * scale)
    factor, shift = factor_and_shift(top, scale)
    weights = weights_of(logits, factor, shift)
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
        if H.take_turns:
            await_turn(HALF, both)
        half = HALF + unknown_zero(before) if WIDE else HALF
        pending_scores = start_scores(
            buffers, await_full(buffers.key_ring, before + 1), half, SCORES
        )
        values = buffers.value_ring.parts[0].index(await_full(buffers.value_ring, before))
        pending_sums = start_dot(operand, values, sums, is_async=True)
        if H.take_turns:
            pass_turn(HALF, both)
        scores = await_dots(1, deps=[pending_scores])
        release(buffers.key_ring, before + 1)
        logits, scale, top = logits_and_top(scores, top, scoring, bounds, first, P)
        higher = gl.maximum(maximum, top * scale)  # a bare product could fuse with the subtraction
        factor, shift = factor_and_shift(top, scale)
        decay, maximum = gl.exp2(maximum - finite_or_zero(higher)), higher
        # This passes at once. Its branch keeps the assembler from moving the maxima past the wait.
        await_full(buffers.value_ring, before)
        sums, decay = await_dots(0, deps=[pending_sums, decay])
        release(buffers.value_ring, before)
        if P.batch_invariant:  # noqa: SIM102  # Triton compiles both sides of an `and`
            if first == edge:
                later = beside_sums(sums, ended, total_of(totals, 1))
                state = fold_in(folded, later, room, edge > first_edge, True, count, W)
                folded, edge = (state[1], state[2]), next_edge(task.row, edge, P)
                sums, totals = gl.zeros_like(sums), gl.zeros_like(totals)
        # In one block, the rescaling and the conversion fill the gaps between the exponentials.
        weights = weights_of(logits, factor, shift)
        total_decay = gl.convert_layout(decay, TOTAL_ROWS)[:, None]
        if P.batch_invariant:
            totals = multiply_add(totals, total_decay, _totals(weights, P))
        else:
            totals = totals * total_decay + _totals(weights, P)
        sums *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]
        operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
    release(buffers.query_ring, served)
    values = buffers.value_ring.parts[0].index(await_full(buffers.value_ring, last))
    sums = start_dot(operand, values, sums)
    release(buffers.value_ring, last)
    total = total_of(totals, 1) if P.batch_invariant else gl.sum(totals, 1)
    state = beside_sums(sums, maximum, gl.where(task.row.valid, total, float("nan")))
    if P.batch_invariant:
        state = fold_in(folded, state, room, edge > first_edge, False, count, W)
    if H.value_lane.parts > 1:
        state = beside_sums(gathered(state[0], W.tiling.parts, CHANNELS), state[1], state[2])
    return state
