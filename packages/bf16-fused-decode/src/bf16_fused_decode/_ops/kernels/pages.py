"""A row of a cache, dense or paged. A key's position is its place in eager's static cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ..._runtime.device.relocation import relocated
from ..pages import NO_PAGE, PAGE

_PAGE, _NO_PAGE = tl.constexpr(PAGE), tl.constexpr(NO_PAGE)


class Span(NamedTuple):
    """Keys outside it are masked and would add exact zeros, so they are left out."""

    begin: tl.tensor  # a multiple of 32, which keeps each key's place in a warp and in a dot's step
    end: tl.tensor
    skipped: tl.tensor  # the slots that a full window has rolled out
    entry: tl.tensor  # the row's first, in the table
    size: tl.tensor  # of eager's row


@triton.jit
def paged_span(spans, stride: tl.tensor, row: tl.tensor, window: tl.tensor) -> Span:
    fields = spans + row
    entry, first = tl.load(fields), tl.load(fields + stride)
    slots, size = tl.load(fields + 2 * stride), tl.minimum(tl.load(fields + 3 * stride), window)
    skipped = tl.maximum(slots - size, 0)
    return Span(tl.maximum(first - skipped, 0) // 32 * 32, slots - skipped, skipped, entry, size)


@triton.jit
def wait_for_span(
    spans, stride: tl.tensor, row: tl.tensor, filled, length: tl.tensor, DEPENDENT: tl.constexpr
) -> Span:
    """It waits for the previous kernel. `length` is that of a dense row, or a paged one's window."""
    if spans is None:
        wait_for_previous(DEPENDENT)
        end = length if filled is None else tl.minimum(tl.load(filled), length).to(tl.int32)
        span = Span(end * 0, end, end * 0, end * 0, length)
    else:
        span = paged_span(spans, stride, row, length)
        wait_for_previous(DEPENDENT)
    return span


@triton.jit
def padded_end(span: Span) -> tl.tensor:
    return tl.cdiv(span.end, 32) * 32


@triton.jit
def look_up(table, holes, span: Span, positions: tl.tensor) -> tl.tuple:
    """The entries of these keys. A loop carries them, so that they cost its pipeline no stage."""
    entries = positions, positions
    if table is not None:
        places = span.entry + (positions + span.skipped).to(tl.uint32) // _PAGE
        inside = positions < span.end
        entries = tl.load(table + places, inside, 0), tl.load(holes + places, inside, _NO_PAGE)
    return entries


@triton.jit
def is_key(table, entries: tl.tuple, span: Span, positions: tl.tensor) -> tl.tensor:
    found = positions < span.end
    if table is not None:
        found &= (entries[1] >> ((positions + span.skipped) & (_PAGE - 1))) & 1 == 0
    return found


@triton.jit
def key_rows(
    cache, strides: tl.tuple, place: tl.tuple, table, entries: tl.tuple, span: Span,
    positions: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`place` starts with the batch's row and the KV head."""
    cache += place[1] * strides[1]
    if table is None:
        rows = cache + place[0] * strides[0] + positions.to(tl.int64) * strides[2]
    else:
        within = (positions + span.skipped) & (_PAGE - 1)
        rows = cache + entries[0].to(tl.int64) * strides[0] + within * strides[2]
    return rows


@triton.jit
def load_rows(rows, live: tl.tensor, channels: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(rows[:, None] + channels[None, :], live[:, None] & (channels < end), other=0)


@triton.jit(do_not_specialize=["length", "skipped", "span_stride"])
def read_pages(
    keys, values, address, table, holes, spans, keys_out, values_out, is_token,
    length: int, skipped: int, span_stride: int, key_strides: tl.tuple, value_strides: tl.tuple,
    HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
    SLOTS: tl.constexpr, WITH_PADDING: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(length, SLOTS)
    owner = (tl.program_id(0) // tiles).to(tl.int64)
    place = owner // HEADS, owner % HEADS
    positions, channels = (
        tl.program_id(0) % tiles * SLOTS + tl.arange(0, SLOTS),
        tl.arange(0, BLOCK),
    )
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    keys, values = relocated(keys, values, address)
    slots = tl.load(spans + place[0] + 2 * span_stride)
    skipped = tl.maximum(slots - length, skipped)
    span = Span(0, slots - skipped, skipped, tl.load(spans + place[0]), length)
    entries = look_up(table, holes, span, positions)
    visible, inside = is_key(table, entries, span, positions), positions < length
    live = entries[1] != _NO_PAGE if WITH_PADDING else visible
    tl.store(
        is_token + place[0] * length + positions, visible.to(tl.int32), inside & (place[1] == 0)
    )
    caches, outs, strides = (keys, values), (keys_out, values_out), (key_strides, value_strides)
    for part in tl.static_range(2):
        width = VALUE_DIM if part else DIM
        rows = key_rows(caches[part], strides[part], place, table, entries, span, positions)
        targets = (outs[part] + (owner * length + positions) * width)[:, None] + channels
        tl.store(
            targets, load_rows(rows, live, channels, width), inside[:, None] & (channels < width)
        )
