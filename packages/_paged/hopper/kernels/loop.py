"""The online softmax over a task's keys, which a group of warps runs beside its own dots."""

from ...kernels.masks import Scoring, keys_all_see, logits_of, masked
from ...kernels.order import multiply_add, next_edge, tile_totals, total_of
from ...kernels.results import Partials
from ...kernels.schedule import key_tiles
from ...kernels.softmax import MINUS_INFINITY, factor_and_shift, finite_or_zero
from ...kernels.tasks import Task
from .buffers import Buffers
from .folds import fold_in, no_statistics, room_for_sums
from .fp8_operands import COARSE, DEALT_CHANNELS, HEADROOM, rounded_weights, unpacked
from .gluon import await_dots, constexpr_function, gl, jit, start_dot
from .rings import GROUP_QUERIES, Ring, await_full, release
from .widening import gathered

_FP8_SEGMENT = gl.constexpr(1024)  # FP8 dots truncate their sums, so those must stay short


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
def _factor_and_shift(top: gl.tensor, scale: gl.tensor, H: gl.constexpr) -> gl.tuple:
    if H.fp8_dots:
        factor, shift = factor_and_shift(top, scale, COARSE)
        shift += HEADROOM
    else:
        factor, shift = factor_and_shift(top, scale)
    return factor, shift


@jit
def _operand(weights: gl.tensor, DTYPE: gl.constexpr, SUMS: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 32 // DTYPE.primitive_bitwidth)
    if DTYPE.is_fp8():
        operand = rounded_weights(weights, LAYOUT)
    else:
        operand = gl.convert_layout(weights.to(DTYPE), LAYOUT)
    return operand


@jit
def _values(ring: Ring, tile: gl.tensor, H: gl.constexpr) -> gl.shared_memory_descriptor:
    values = ring.parts[0].index(await_full(ring, tile))
    if H.fp8_dots:
        values = values.permute((1, 0))
    return values


@jit
def _next_edge(task: Task, key: gl.tensor, P: gl.constexpr, H: gl.constexpr) -> gl.tensor:
    return key + _FP8_SEGMENT if H.fp8_dots else next_edge(task.row, key, P)


@jit
def _total(totals: gl.tensor, P: gl.constexpr) -> gl.tensor:
    return total_of(totals, 1) if P.batch_invariant else gl.sum(totals, 1)


@constexpr_function
def _at_barrier(verb: str, half: int) -> str:
    """Triton's own barriers have the first few numbers."""
    return (
        f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p bar.{verb} {8 + half}, 256; mov.b32 $0, 0; }}"
    )


@jit
def await_turn(HALF: gl.constexpr, both: gl.tensor) -> None:
    """If `both` groups have queries."""
    TEXT: gl.constexpr = _at_barrier("sync", HALF)
    gl.inline_asm_elementwise(TEXT, "=r,r", [both.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@jit
def pass_turn(HALF: gl.constexpr, both: gl.tensor) -> None:
    TEXT: gl.constexpr = _at_barrier("arrive", 1 - HALF)
    gl.inline_asm_elementwise(TEXT, "=r,r", [both.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@jit
def state_of(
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
    H: gl.constexpr,
) -> gl.tuple:
    """The online softmax over the task's keys."""
    KEYS: gl.constexpr = W.tiling.keys
    CHANNELS: gl.constexpr = P.heads.value_block
    DTYPE: gl.constexpr = buffers.value_ring.parts[0].dtype
    ROWS: gl.constexpr = scoring.scale.type.layout
    SCORES: gl.constexpr = ROWS.parent
    FOLDS: gl.constexpr = P.batch_invariant or H.fp8_dots
    first_query, span, first = task.first_query + HALF * GROUP_QUERIES, task.span, task.span.first
    clear_begin, clear_end = keys_all_see(span, scoring, first_query, GROUP_QUERIES, P)
    bounds, last = (span, clear_begin, clear_end), tile + key_tiles(span, W) - 1
    both = task.first_query + GROUP_QUERIES < task.row.tokens * P.heads.group

    pending = _start_scores(buffers, tile, HALF, SCORES)
    scores = await_dots(0, deps=[pending])
    release(buffers.key_ring, tile)
    maximum = gl.full([GROUP_QUERIES], MINUS_INFINITY, gl.float32, ROWS)
    logits, scale, top = _logits(scores, maximum, scoring, bounds, first, P)
    maximum = gl.maximum(maximum, top * scale)
    factor, shift = _factor_and_shift(top, scale, H)
    weights = _weights(logits, factor, shift)
    totals = _totals(weights, P)
    TOTAL_ROWS: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    operand = _operand(weights, DTYPE, SUMS)
    sums = gl.zeros([GROUP_QUERIES, CHANNELS], gl.float32, SUMS)
    if FOLDS:
        folded, edge = no_statistics(SUMS), _next_edge(task, first, P, H)
        first_edge, count = edge, task.row.tokens * P.heads.group - first_query
        room = room_for_sums(partials, HALF, SUMS, P, W)
    for before in range(tile, last):
        first += KEYS
        if FOLDS:  # a segment starts afresh, beside the last dot of the one before
            ended = maximum
            top = gl.where(first == edge, MINUS_INFINITY, top)
            maximum = gl.where(first == edge, MINUS_INFINITY, maximum)
        if H.take_turns:
            await_turn(HALF, both)
        pending_scores = _start_scores(buffers, before + 1, HALF, SCORES)
        pending_sums = start_dot(
            unpacked(operand), _values(buffers.value_ring, before, H), sums, is_async=True
        )
        if H.take_turns:
            pass_turn(HALF, both)
        scores = await_dots(1, deps=[pending_scores])
        release(buffers.key_ring, before + 1)
        logits, scale, top = _logits(scores, top, scoring, bounds, first, P)
        higher = gl.maximum(maximum, top * scale)  # a bare product could fuse with the subtraction
        factor, shift = _factor_and_shift(top, scale, H)
        decay, maximum = gl.exp2(maximum - finite_or_zero(higher)), higher
        # This passes at once. Its branch keeps the assembler from moving the maxima past the wait.
        await_full(buffers.value_ring, before)
        sums, decay = await_dots(0, deps=[pending_sums, decay])
        release(buffers.value_ring, before)
        if FOLDS:  # noqa: SIM102  # Triton compiles both sides of an `and`
            if first == edge:
                later = _beside_sums(sums, ended, _total(totals, P))
                state = fold_in(folded, later, room, edge > first_edge, True, count, W)
                folded, edge = (state[1], state[2]), _next_edge(task, edge, P, H)
                sums, totals = gl.zeros_like(sums), gl.zeros_like(totals)
        # In one block, the rescaling and the conversion fill the gaps between the exponentials.
        weights = _weights(logits, factor, shift)
        total_decay = gl.convert_layout(decay, TOTAL_ROWS)[:, None]
        if P.batch_invariant:
            totals = multiply_add(totals, total_decay, _totals(weights, P))
        else:
            totals = totals * total_decay + _totals(weights, P)
        sums *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]
        operand = _operand(weights, DTYPE, SUMS)
    release(buffers.query_ring, served)
    sums = start_dot(unpacked(operand), _values(buffers.value_ring, last, H), sums)
    release(buffers.value_ring, last)
    state = _beside_sums(sums, maximum, gl.where(task.row.valid, _total(totals, P), float("nan")))
    if FOLDS:
        state = fold_in(folded, state, room, edge > first_edge, False, count, W)
    if H.fp8_dots:
        sums = gathered(state[0], 2, DEALT_CHANNELS)
        state = _beside_sums(sums, state[1] - HEADROOM, state[2])
    elif H.value_lane.parts > 1:
        state = _beside_sums(gathered(state[0], W.tiling.parts, CHANNELS), state[1], state[2])
    return state
