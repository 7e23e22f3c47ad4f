"""A step's inputs from the rows' texts, its tokens into them, and drafts from their repeats."""

import triton
import triton.language as tl

from ..pages import PAGE
from ..seats import DOUBTFUL, FAILED, HEADER, SOURCES

_PAGE, _HEADER, _SOURCES = tl.constexpr(PAGE), tl.constexpr(HEADER), tl.constexpr(SOURCES)
_DOUBTFUL, _FAILED = tl.constexpr(DOUBTFUL), tl.constexpr(FAILED)
# A match's score has, from its top: its length, how early its source is, and the place that follows it.
_LENGTH, _SOURCE = tl.constexpr(1 << 27), tl.constexpr(1 << 24)


@triton.jit(
    do_not_specialize=[
        *("room", "width", "offset", "latest_width", "row_entries", "slot_stride", "row_stride")
    ]
)
def lay_out_step(
    texts, lengths, origins, plan, latest, table, tokens, counters, positions, slots, spans, states,
    room: int, width: int, offset: int, latest_width: int, row_entries: int,
    table_stride: tl.tensor, slot_stride: int, row_stride: int, POOLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row without a seat is idle: it has no keys, and writes to page 0."""
    row, rows, steps = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    seat = tl.load(plan + row)
    live, within, out = seat >= 0, steps < width, row * width + steps
    seat = tl.maximum(seat, 0)
    begin = tl.where(live, tl.load(lengths + seat) - 1 + offset, 0)
    places = begin + steps
    text = texts + seat.to(tl.int64) * room + places
    found = tl.load(text, live & within, 0)
    if latest is not None:
        last = tl.load(latest + (row + 1) * latest_width - 1, live, 0).to(tl.int32)
        found = tl.where(steps == width - 1, last, found)
        tl.store(text, found, live & (steps == width - 1))
    tl.store(tokens + out, found, within)
    tl.store(positions + out, places, within)
    tl.store(counters + 2 * out, tl.load(origins + 2 * seat), within)
    tl.store(counters + 2 * out + 1, places + 1 - tl.load(origins + 2 * seat + 1), within)
    entries = table + seat * row_entries + places // _PAGE
    for pool in tl.static_range(POOLS):
        pages = tl.load(entries + pool * table_stride, live & within, 0)
        tl.store(slots + pool * slot_stride + out, pages * _PAGE + places % _PAGE, within)
    tl.store(spans + row, seat * row_entries)
    tl.store(spans + row_stride + row, 0)
    tl.store(spans + 2 * row_stride + row, tl.where(live, begin + width, 0))
    tl.store(states + row, tl.load(plan + rows + row))
    tl.store(states + row_stride + row, tl.load(plan + 2 * rows + row))


@triton.jit
def _first(flags: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.min(tl.where(flags, tl.arange(0, flags.shape[0]), width)), width)


@triton.jit(do_not_specialize=["room", "width", "drafts"])
def keep_tokens(
    texts, lengths, plan, tokens, uncertain, failed, report, room: int, width: int, drafts: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, steps = tl.program_id(0), tl.arange(0, BLOCK)
    seat, within, places = tl.load(plan + row), steps < width, row * width + steps
    length = tl.load(lengths + seat)
    text = texts + seat.to(tl.int64) * room + length + steps
    chosen = tl.load(tokens + places, within, 0).to(tl.int32)
    right = _first(chosen != tl.load(text, steps < drafts, -1), width)
    kept, cause = tl.minimum(right + 1, width), right * 0
    if failed is not None:
        broken = _first(tl.load(failed + places, within, 0) != 0, width)
        kept, cause = tl.minimum(kept, broken), tl.where(broken < kept, _FAILED, cause)
    if uncertain is not None:
        doubtful = _first(tl.load(uncertain + places, within, 0) != 0, width)
        kept, cause = tl.minimum(kept, doubtful), tl.where(doubtful < kept, _DOUBTFUL, cause)
    tl.debug_barrier()
    if failed is not None:
        tl.store(failed + places, steps < 0, within)
    tl.store(text, chosen, steps < kept)
    tl.store(lengths + seat, length + kept)
    report += row * (_HEADER + width)
    tl.store(report, kept)
    tl.store(report + 1, right)
    tl.store(report + 2, cause)
    tl.store(report + _HEADER + steps, chosen, within)


@triton.jit(do_not_specialize=["room"])
def find_matches(
    texts, lengths, origins, sources, scratch, room: int, LONGEST: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The best score in a part of one source."""
    source, part, parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_source = tl.program_id(0) * tl.num_programs(1)
    seat, other = tl.load(sources + first_source), tl.load(sources + first_source + source)
    length = tl.load(lengths + seat)
    ending, text = texts + seat.to(tl.int64) * room + length, texts + other.to(tl.int64) * room
    first = tl.load(origins + 2 * other + 1, (other >= 0) & (source > 0), 0)
    end, best = tl.load(lengths + other, other >= 0, 0), tl.zeros([BLOCK], tl.int32)
    for begin in range(first + part * BLOCK, tl.minimum(end, _SOURCE), parts * BLOCK):
        places = begin + tl.arange(0, BLOCK)
        same, run = places < end, tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            found = tl.load(text + places - back, (places < end) & (places >= back), -1)
            same &= found == tl.load(ending - back, length >= back, -2)
            run += same.to(tl.int32)
        scores = run * _LENGTH + (_SOURCES - 1 - source) * _SOURCE + places
        best = tl.maximum(best, tl.where((run > 0) & (places < _SOURCE), scores, 0))
    tl.store(scratch + (first_source + source) * parts + part, tl.max(best))


@triton.jit(do_not_specialize=["room", "source_count", "parts", "drafts"])
def copy_drafts(
    texts, lengths, sources, scratch, room: int, source_count: int, parts: int, drafts: int,
    SCORES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """What follows a match near the text's end is repeated. With no match, the last token is."""
    row, numbers, count = tl.program_id(0), tl.arange(0, SCORES), source_count * parts
    best = tl.max(tl.load(scratch + row * count + numbers, numbers < count, 0))
    source = tl.where(best > 0, _SOURCES - 1 - best % _LENGTH // _SOURCE, 0)
    sources += row * source_count
    seat, other, steps = tl.load(sources), tl.load(sources + source), tl.arange(0, BLOCK)
    end = tl.load(lengths + other)
    begin = tl.where(best > 0, best % _SOURCE, end - 1)
    found = tl.load(texts + other.to(tl.int64) * room + begin + steps % (end - begin))
    behind = texts + seat.to(tl.int64) * room + tl.load(lengths + seat)
    tl.store(behind + steps, found, steps < drafts)
