"""The online softmax with both dots in e4m3.

Such a dot truncates its sums to about 14 bits, and e4m3 has a narrow range. So each tile's weights
are scaled to its own largest, and its dot starts from zero. The tiles are then added in fp32.
"""

from ...kernels.masks import Scoring, keys_all_see
from ...kernels.order import multiply_add
from ...kernels.schedule import key_tiles
from ...kernels.softmax import MINUS_INFINITY, factor_and_shift, finite_or_zero
from ...kernels.tasks import Task
from .buffers import Buffers
from .fp8_operands import DEALT_CHANNELS, rounded_weights
from .gluon import await_dots, gl, jit, start_dot
from .rings import GROUP_QUERIES, await_full, release
from .scores import beside_sums, logits_and_top, start_scores, thread_totals, weights_of
from .widening import gathered

# In powers of two: a tile's largest weight, near the top of e4m3's range, and how far below the
# heaviest tile's its scale may lie. The sums are kept in that scale, and must not overflow.
_LARGEST, _DEEPEST = gl.constexpr(8.0), gl.constexpr(16.0)
# From here on, a logit's rounding could lift a weight out of that range.
_COARSE = gl.constexpr(2.0**21)
_WIDTH = gl.constexpr(64)  # of a block of channels


@jit
def _weigh(
    scores: gl.tensor, statistics: gl.tuple, scoring: Scoring, bounds: gl.tuple, first: gl.tensor,
    depth: gl.tensor, SUMS: gl.constexpr, P: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The tile's weights, the factor that brings earlier sums to their scale, and new statistics.

    Those are the best score so far, the logit that the scale stands for, and the totals.
    """
    best, earlier, totals = statistics
    logits, scale, top = logits_and_top(scores, best - depth, scoring, bounds, first, P)
    maximum = gl.fma(top, scale, gl.zeros_like(top))  # rounded for good
    factor, shift = factor_and_shift(top, scale, _COARSE)
    weights = weights_of(logits, factor, shift + _LARGEST)
    decay = gl.exp2(earlier - finite_or_zero(maximum))
    totals *= gl.convert_layout(decay, gl.SliceLayout(1, totals.type.layout))[:, None]
    return (
        rounded_weights(weights, gl.DotOperandLayout(0, SUMS, 4)),
        gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None],
        (gl.maximum(best, top), maximum, totals + thread_totals(weights)),
    )


@jit
def _start_block(weights: gl.tensor, values, like: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    block = values.slice(BLOCK * _WIDTH, _WIDTH).permute((1, 0))
    return start_dot(weights, block, gl.zeros_like(like), use_acc=False, is_async=True)


@jit
def _add_but_last(weights: gl.tensor, values, decay: gl.tensor, sums: gl.tuple) -> gl.tuple:
    """The new sums of each block of channels, but for the last, whose dot is still pending.

    Registers cannot hold all sums twice, so a block is added while the next one's dot runs.
    """
    pending, added = _start_block(weights, values, sums[0], 0), ()
    for block in gl.static_range(1, len(sums)):
        earlier, pending = pending, _start_block(weights, values, sums[block], block)
        added += (multiply_add(sums[block - 1], decay, await_dots(1, deps=[earlier])),)
    return added, pending


@jit
def _side_by_side(blocks: gl.tuple) -> gl.tensor:
    if len(blocks) == 1:
        whole = blocks[0]
    else:
        halves = gl.join(
            _side_by_side(blocks[: len(blocks) // 2]), _side_by_side(blocks[len(blocks) // 2 :])
        )
        whole = halves.permute(0, 2, 1).reshape(halves.shape[0], 2 * halves.shape[1])
    return whole


@jit
def fp8_state_of(
    buffers: Buffers,
    task: Task,
    scoring: Scoring,
    tile: gl.tensor,
    served: gl.tensor,
    HALF: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    ROWS: gl.constexpr = scoring.scale.type.layout
    SCORES: gl.constexpr = ROWS.parent
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _WIDTH, 32])
    first_query, span, first = task.first_query + HALF * GROUP_QUERIES, task.span, task.span.first
    clear_begin, clear_end = keys_all_see(span, scoring, first_query, GROUP_QUERIES, P)
    bounds, last = (span, clear_begin, clear_end), tile + key_tiles(span, W) - 1
    depth = _DEEPEST if P.softcap or P.alibi else _DEEPEST / scoring.scale  # as a score

    key_ring, value_ring = buffers.key_ring, buffers.value_ring
    pending_scores = start_scores(buffers, await_full(key_ring, tile), HALF, SCORES)
    scores = await_dots(0, deps=[pending_scores])
    nothing = gl.full([GROUP_QUERIES], MINUS_INFINITY, gl.float32, ROWS)
    statistics = nothing, nothing, gl.zeros_like(thread_totals(scores))
    sums = (gl.zeros([GROUP_QUERIES, _WIDTH], gl.float32, SUMS),) * (P.heads.value_block // _WIDTH)
    for each in range(tile, last):
        release(key_ring, each)
        # A wait is a branch. With none after these, the assembler can overlap all that follows.
        values = value_ring.parts[0].index(await_full(value_ring, each))
        following = await_full(key_ring, each + 1)
        weights, decay, statistics = _weigh(
            scores, statistics, scoring, bounds, first, depth, SUMS, P
        )
        added, pending = _add_but_last(weights, values, decay, sums)
        next_scores = start_scores(buffers, following, HALF, SCORES)
        added += (multiply_add(sums[-1], decay, await_dots(1, deps=[pending])),)
        release(value_ring, each)
        ready = await_dots(0, deps=added + (next_scores,))  # noqa: RUF005  # Triton cannot unpack
        sums, scores, first = ready[:-1], ready[-1], first + W.tiling.keys
    release(key_ring, last)
    release(buffers.query_ring, served)
    values = value_ring.parts[0].index(await_full(value_ring, last))
    weights, decay, statistics = _weigh(scores, statistics, scoring, bounds, first, depth, SUMS, P)
    added, pending = _add_but_last(weights, values, decay, sums)
    added += (multiply_add(sums[-1], decay, await_dots(0, deps=[pending])),)
    release(value_ring, last)
    total = gl.where(task.row.valid, gl.sum(statistics[2], 1), float("nan"))
    whole = gathered(_side_by_side(added), 2, DEALT_CHANNELS)
    return beside_sums(whole, statistics[1] - _LARGEST, total)
