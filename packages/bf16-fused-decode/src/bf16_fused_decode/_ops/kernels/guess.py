"""The token that transformers will choose, and whether a rounding could make it choose another.

Sampling is a race: the token with the largest `logit / temperature - log(noise)` wins. Top-k and top-p
admit the tokens down to an edge, which a histogram finds, since bf16 logits take few values.
"""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ..guess import BINS, EDGES, FIELDS
from .softmax import MINUS_INFINITY

_BINS, _EDGES, _FIELDS = tl.constexpr(BINS), tl.constexpr(EDGES), tl.constexpr(FIELDS)
_OCTAVE = tl.constexpr(128)  # values of bf16
_LEAST = tl.constexpr(105 * 128)  # the bits of 2 ** -22
_LARGEST = tl.constexpr(3.4e38)  # above any finite logit of 16 bits


@triton.jit
def _bin_of(logits: tl.tensor) -> tl.tensor:
    """The largest logits come first. The two end bins and the two middle ones hold several values."""
    magnitude = (logits.to(tl.int32, bitcast=True) >> 16) & 0x7FFF
    steps = tl.minimum(tl.maximum(magnitude - _LEAST, 0), _BINS // 2 - 1)
    return tl.where(logits < 0, steps + _BINS // 2, -steps + (_BINS // 2 - 1))


@triton.jit
def _margin(score: tl.tensor) -> tl.tensor:
    """Over ten times what fp32 loses in a score of this size, or in a sum of probabilities."""
    return (tl.abs(score) + 64) * 2.0**-18


@triton.jit
def _load_block(
    values, sources, vocabulary: tl.tensor, other: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.program_id(1) if sources is None else tl.load(sources + tl.program_id(1))
    row = values + source.to(tl.int64) * vocabulary
    return tl.load(row + tokens, tokens < vocabulary, other).to(tl.float32), tokens < vocabulary


@triton.jit
def _is_running(running, row: tl.tensor) -> tl.tensor:
    return row >= 0 if running is None else tl.load(running + row) != 0


@triton.jit
def _keyed_noise(key, counters, BLOCK: tl.constexpr) -> tl.tensor:
    """From the seed, the row, how many tokens it has generated, and the token."""
    fours = (tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)).to(tl.uint32)
    zeros = tl.zeros_like(fours)
    if counters is None:
        row, count = tl.program_id(1), tl.load(key + 1)
    else:
        own = counters + 2 * tl.program_id(1)
        row, count = tl.load(own), tl.load(own + 1)
    row, count = zeros + row.to(tl.uint32), zeros + count.to(tl.uint32)
    words = tl.philox(tl.load(key), fours, row, count, zeros)
    bits = tl.join(tl.join(words[0], words[1]), tl.join(words[2], words[3])).reshape(BLOCK)
    uniform = (bits.to(tl.float32) + 0.5) * (2.0**-32 - 2.0**-55)
    # The smallest noise wins, so there 1 - uniform must not be rounded.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return tl.where(uniform < 2.0**-7, series, -tl.log(1 - uniform))


@triton.jit
def count_logits(
    logits, sources, running, counts, vocabulary: int, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    if ~_is_running(running, tl.program_id(1)):
        return
    values, live = _load_block(logits, sources, vocabulary, 0.0, BLOCK)
    bins = _bin_of(values)
    # Neighbouring bins are busy together, so they lie in different lines.
    places = bins % _OCTAVE * (_BINS // _OCTAVE) + bins // _OCTAVE
    tl.atomic_add(counts + tl.program_id(1) * _BINS + places, 1, live, sem="relaxed")


@triton.jit(do_not_specialize=["top_k"])
def find_edges(
    counts, edges, inverse_temperature: float, top_p: float, top_k: int, DEPENDENT: tl.constexpr
) -> None:
    """A row's last bin of surely admitted tokens, its last possible one, and how many between get in.

    It leaves the counts zero, for the next guess.
    """
    bins, row = tl.arange(0, _BINS), tl.program_id(0)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    found = tl.load(counts + row * _BINS + bins)
    found = found.reshape(_OCTAVE, _BINS // _OCTAVE).trans().reshape(_BINS)
    steps, through = tl.maximum(bins - _BINS // 2, -bins + (_BINS // 2 - 1)), tl.cumsum(found)
    values = ((steps + _LEAST) << 16).to(tl.float32, bitcast=True)
    values *= tl.where(bins < _BINS // 2, inverse_temperature, -inverse_temperature)
    admitted = (found > 0) & (through - found < top_k)  # top-k keeps all that tie with its last
    largest = tl.max(tl.where(admitted, values, MINUS_INFINITY))
    each = tl.exp(tl.minimum(values - largest, 0.0))
    masses = tl.where(admitted, found * each, 0.0)
    total, above = tl.sum(masses), tl.cumsum(masses) - masses
    margin = _margin(tl.abs(largest) + inverse_temperature)
    possible = admitted & (above < (top_p + margin) * total)
    certain = admitted & (above + masses - each < (top_p - margin) * total)
    blurred = (found > 0) & (steps == _BINS // 2 - 1)
    blurred |= admitted & (steps == 0) & (through > top_k)
    inner = tl.where(tl.max(blurred.to(tl.int32)) > 0, -1, tl.max(tl.where(certain, bins, -1)))
    spare = tl.maximum(top_p * total - tl.sum(tl.where(certain, masses, 0.0)), 0.0)
    seats = tl.ceil(spare / (tl.min(tl.where(possible, each, 1.0)) + 2.0**-30))
    tl.store(edges + _EDGES * row, inner)
    tl.store(edges + _EDGES * row + 1, tl.max(tl.where(possible, bins, 0)))
    tl.store(edges + _EDGES * row + 2, tl.minimum(seats, 2.0**30))
    tl.store(counts + row * _BINS + bins, 0)


@triton.jit
def _first_two(scores: tl.tensor) -> tl.tuple:
    """The best score, a mask of the first place that has it, and the best of the others."""
    best, places = tl.max(scores), tl.arange(0, scores.shape[0])
    winner = places == tl.min(tl.where(scores == best, places, scores.shape[0]))
    return best, winner, tl.max(tl.where(winner, MINUS_INFINITY, scores))


@triton.jit
def race_blocks(
    logits, sources, running, noise, key, counters, edges, scratch, inverse_temperature: float,
    vocabulary: int, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """For each block: its winner's score and place, its closest rival's score, its unsure tokens."""
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    if ~_is_running(running, tl.program_id(1)):
        return
    values, live = _load_block(logits, sources, vocabulary, float("-inf"), BLOCK)
    scores = tl.where(values > _LARGEST, _LARGEST, values)  # as in `argmax`, NaN beats infinity
    if key is not None:
        scores = values * inverse_temperature - tl.log(_keyed_noise(key, counters, BLOCK))
    elif noise is not None:
        drawn = _load_block(noise, None, vocabulary, 1.0, BLOCK)[0]
        scores = values * inverse_temperature - tl.log(drawn)
    scores = tl.where(scores == scores, scores, float("inf"))
    entry = scratch + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * _FIELDS
    if edges is not None:
        edges, bins = edges + _EDGES * tl.program_id(1), _bin_of(values)
        inner, outer = tl.load(edges), tl.load(edges + 1)
        scores = tl.where(bins <= outer, scores, MINUS_INFINITY)
        tl.store(entry + 3, tl.sum((live & (inner < bins) & (bins <= outer)).to(tl.int32)))
    best, winner, rival = _first_two(scores)
    if edges is not None:  # a winner that may not be admitted is its own rival
        rival = tl.where(tl.max(tl.where(winner, bins, 0)) > inner, best, rival)
    tl.store(entry, best)
    tl.store(entry + 1, tl.max(tl.where(winner, tl.arange(0, BLOCK), 0)))
    tl.store(entry + 2, rival)


@triton.jit(do_not_specialize=["padding"])
def choose_winner(
    scratch, edges, running, tokens, uncertain, failed, blocks: int, padding: int,
    SAMPLED: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    row, numbers = tl.program_id(0), tl.arange(0, BLOCKS)
    entries, live = scratch + (row * blocks + numbers) * _FIELDS, numbers < blocks
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    places, rivals = tl.load(entries + 1, live, other=0), tl.load(entries + 2, live, other=0)
    scores = tl.load(entries, live, other=MINUS_INFINITY)
    best, winner, rival = _first_two(scores)
    sure, runs = row >= 0, _is_running(running, row)
    if SAMPLED:
        finite = tl.abs(best) < float("inf")
        rival = tl.maximum(rival, tl.max(tl.where(winner, rivals, MINUS_INFINITY)))
        sure = finite & (best > rival + _margin(best))
        if failed is not None:
            tl.store(failed + row, ~finite, runs & ~finite)
    if edges is not None:
        # Top-p's sort tends to keep the last of equal tokens. This only betters a doubtful guess.
        unsure, seats = tl.load(entries + 3, live, other=0), tl.load(edges + _EDGES * row + 2)
        left_out = (rivals == scores) & (tl.sum(unsure) - tl.cumsum(unsure) >= seats)
        winner = _first_two(tl.where(left_out, MINUS_INFINITY, scores))[1]
    token = tl.max(tl.where(winner, numbers * BLOCK + places.to(tl.int32), 0))
    tl.store(tokens + row, tl.where(runs, token, padding))
    tl.store(uncertain + row, runs & ~sure)
