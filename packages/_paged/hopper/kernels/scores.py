"""From a tile of keys to its weights, in either loop."""

from ...kernels.masks import Scoring, logits_of, masked
from .buffers import Buffers
from .gluon import gl, jit, start_dot
from .rings import GROUP_QUERIES


@jit
def start_scores(
    buffers: Buffers, stage: gl.tensor, half: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tensor:
    KEYS: gl.constexpr = buffers.key_ring.parts[0].shape[1]
    scores = gl.zeros([GROUP_QUERIES, KEYS], gl.float32, LAYOUT)
    for part in gl.static_range(len(buffers.key_ring.parts)):
        keys = buffers.key_ring.parts[part].index(stage).permute((1, 0))
        queries = buffers.query_ring.parts[part].index(half)
        scores = start_dot(queries, keys, scores, use_acc=part > 0, is_async=True)
    return scores


@jit
def _in_columns(values: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """A thread has two of each 8 columns, so a reduction of the new axis stays in its registers."""
    return values.reshape(values.shape[0], values.shape[1] // COLUMNS, COLUMNS)


@jit
def logits_and_top(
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
def weights_of(logits: gl.tensor, factor: gl.tensor, shift: gl.tensor) -> gl.tensor:
    factors = gl.broadcast(factor[:, None], logits)[0]
    shifts = gl.broadcast(shift[:, None], logits)[0]
    return gl.exp2(gl.fma(logits, factors, shifts))


@jit
def thread_totals(weights: gl.tensor) -> gl.tensor:
    """Threads add theirs together only at the end."""
    return gl.sum(_in_columns(weights, 8), 1)


@jit
def beside_sums(sums: gl.tensor, maximum: gl.tensor, total: gl.tensor) -> gl.tuple:
    ROWS: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    return sums, gl.convert_layout(maximum, ROWS), gl.convert_layout(total, ROWS)
