"""Quantised keys are copied into their stage as they are, and widened there.

Loads into registers would be slower, as a wait for one of those is a wait for all. A thread has 16
channels of each block of 64. Its bytes of two blocks land where its values of the first will lie.
"""

from typing import Any, NamedTuple

from ....._runtime import formats
from ....._runtime.device.formats import tile_scales, tiled_rope
from ....._runtime.device.fp8 import decode_fp8
from ....._runtime.device.v4 import decode_ue8m0, is_v4, rope_rows, v4_row
from ....._runtime.v4_formats import V4_ROWS
from ....kernels.selection import has_two_formats
from ....problem import Problem
from ..gluon import (
    constexpr_function,
    gl,
    jit,
    start_copy,
)
from ..rings import await_free, channels_of, stage_of
from .buffers import Buffers, announce_stores
from .keys import Keys

_TILE, _BLOCK = gl.constexpr(formats.TILE), gl.constexpr(64)
# Two rows of four threads fall into all banks of shared memory.
_BY_CHANNELS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_BY_PAIRS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
FOR_WIDENING = gl.constexpr(gl.SliceLayout(1, _BY_CHANNELS.value))


class Scales(NamedTuple):
    """What a tile's widening needs beside its bytes."""

    words: Any  # for each block, each row's word that has its scales
    in_extra: Any


@constexpr_function
def _quantised(P: Problem) -> int:
    """The channels of a row that have a byte or less."""
    if P.key_format.layout in V4_ROWS:
        return V4_ROWS[P.key_format.layout].quantised
    return formats.TILED_LATENT if P.key_format.layout == "tiled" else P.key_format.channels


@jit
def _block(buffers: Buffers, stage: gl.tensor, FIRST: gl.constexpr) -> Any:
    CHANNELS: gl.constexpr = buffers.key_rings[0].parts[0].shape[2]
    if FIRST == 2 * CHANNELS:
        block = buffers.key_rings[0].parts[1].index(stage)
    else:
        half = buffers.key_rings[FIRST // CHANNELS].parts[0].index(stage)
        block = half.slice(FIRST % CHANNELS, _BLOCK, 1)
    return block


@jit
def _request_blocks(
    target: gl.shared_memory_descriptor, keys: Keys, FIRST: gl.constexpr, P: gl.constexpr
) -> None:
    """Two of them, as pairs of bytes."""
    columns = gl.arange(0, _BLOCK, gl.SliceLayout(0, _BY_CHANNELS))[None, :]
    second, thread = columns // 8 % 2, columns // 16
    pairs = FIRST // 2 + 32 * second + 8 * thread + columns % 8
    mask = keys.live[:, None]
    if _quantised(P) < FIRST + 2 * _BLOCK:
        mask &= pairs < _quantised(P) // 2
    if has_two_formats(P):  # two threads copy the same 16 bytes of FP4, and each uses 8
        shared = FIRST // 4 + 16 * second + 8 * (thread // 2) + columns % 8
        pairs = gl.where(keys.in_extra[:, None], shared, pairs)
    pointers = keys.rows.to(gl.pointer_type(target.dtype))[:, None] + pairs
    pointers = gl.max_contiguous(gl.multiple_of(pointers, [1, 16]), [1, 8])
    start_copy(target, pointers, gl.max_constancy(mask, [1, 8 if _quantised(P) % 16 == 0 else 4]))


@jit
def _request_rope(target: gl.shared_memory_descriptor, ropes, live: gl.tensor) -> None:
    """One that is stored in bf16."""
    ropes = gl.convert_layout(ropes, gl.SliceLayout(1, _BY_PAIRS), assert_trivial=True)
    live = gl.convert_layout(live, ropes.type.layout, assert_trivial=True)
    pointers, mask = channels_of(ropes, live, 0, _BLOCK, _BLOCK)
    if target.dtype == gl.bfloat16:
        start_copy(target, pointers, mask)
    else:
        target.store(gl.load(pointers, mask, other=0).to(gl.float32).to(target.dtype))


@jit
def load_scales(keys: Keys, P: gl.constexpr) -> Scales:
    F: gl.constexpr = P.key_format
    words = ()
    for first in gl.static_range(0, 0 if F.layout == "flat" else _quantised(P), _BLOCK):
        if F.layout == "tiled":
            pointers = tile_scales(keys.rows) + first // _TILE
        else:
            place = first // v4_row(F).block // 4
            if has_two_formats(P):
                place = gl.where(keys.in_extra, first // _BLOCK, place)
            pointers = keys.scales.to(gl.pointer_type(gl.int32)) + place
        words += (gl.load(pointers, keys.live, other=0),)
    return Scales(words, keys.in_extra)


@jit
def request_half(
    buffers: Buffers, tile: gl.tensor, keys: Keys, HALF: gl.constexpr, P: gl.constexpr
) -> None:
    MAIN: gl.constexpr = P.heads.main_block
    stage = await_free(buffers.key_rings[HALF], tile)
    for first in gl.static_range(HALF * MAIN // 2, (HALF + 1) * MAIN // 2, 2 * _BLOCK):
        _request_blocks(_block(buffers, stage, first), keys, first, P)
    if HALF == 0:
        if P.heads.tail_block and P.key_format.layout == "flat":
            _request_blocks(_block(buffers, stage, MAIN), keys, MAIN, P)
        elif P.heads.tail_block:
            _request_rope(_block(buffers, stage, MAIN), tiled_rope(keys.rows), keys.live)
        buffers.biases.index(stage).store(keys.biases)
    elif _quantised(P) < MAIN:
        _request_rope(_block(buffers, stage, MAIN - _BLOCK), rope_rows(keys.rows), keys.live)


@jit
def _halves(pairs: gl.tensor) -> gl.tuple:
    """The first and the second half of each thread's columns."""
    ROWS: gl.constexpr = pairs.shape[0]
    COLUMNS: gl.constexpr = pairs.shape[1] // 2
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, COLUMNS // 4], [8, 4], [4, 1], [1, 0])
    first, second = gl.split(pairs.reshape(ROWS, 4, 2, COLUMNS // 4).permute(0, 1, 3, 2))
    return (
        gl.convert_layout(first.reshape(ROWS, COLUMNS), LAYOUT, assert_trivial=True),
        gl.convert_layout(second.reshape(ROWS, COLUMNS), LAYOUT, assert_trivial=True),
    )


@jit
def _interleaved(even: gl.tensor, odd: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    joined = gl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])
    return gl.convert_layout(joined, LAYOUT, assert_trivial=True)


@jit
def _column(rows: gl.tensor) -> gl.tensor:
    return gl.convert_layout(rows, gl.SliceLayout(1, _BY_PAIRS), assert_trivial=True)[:, None]


@constexpr_function
def _fp4_as_e4m3() -> str:
    """For a thread's four words, of which `$8` is 0 to keep all, or names the two with its FP4.

    One table of bytes has e2m1's magnitudes, and another the sign.
    """
    text = "{ .reg .pred fp4, later; .reg .b32 word, sizes, signs, size, sign, w<4>; "
    text += "setp.ne.b32 fp4, $8, 0; setp.gt.u32 later, $8, 0x10001; "
    for word in range(2):
        text += f"selp.b32 word, ${6 + word}, ${4 + word}, later; and.b32 sizes, word, 0x77777777; "
        text += "shr.u32 signs, word, 3; and.b32 signs, signs, 0x11111111; "
        for half in range(2):
            text += "shr.u32 sizes, sizes, 16; shr.u32 signs, signs, 16; " * half
            text += (
                "prmt.b32 size, 0x3C383000, 0x4C484440, sizes; prmt.b32 sign, 0x8000, 0, signs; "
            )
            text += f"or.b32 w{2 * word + half}, size, sign; "
    for word in range(4):
        text += f"selp.b32 w{word}, w{word}, ${4 + word}, fp4; "
    return text + "".join(f"mov.b32 ${word}, w{word}; " for word in range(4)) + "}"


@jit
def _all_in_fp8(pairs: gl.tensor, in_fp4: gl.tensor) -> gl.tensor:
    threads = gl.arange(0, _BLOCK // 2, gl.SliceLayout(0, _BY_PAIRS))[None, :] // 8
    halves = gl.where(_column(in_fp4), 1 + threads % 2, 0).to(gl.uint16)
    OPERANDS: gl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r,r,r"
    return gl.inline_asm_elementwise(_fp4_as_e4m3(), OPERANDS, [pairs, halves], gl.uint16, True, 8)


@jit
def _factors(scales: Scales, FIRST: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """In fp32, for each pair of the block's channels."""
    F: gl.constexpr = P.key_format
    words = _column(scales.words[FIRST // _BLOCK])
    factors = words
    if is_v4(F):
        channels = FIRST + 2 * gl.arange(0, _BLOCK // 2, gl.SliceLayout(0, _BY_PAIRS))[None, :]
        factors = decode_ue8m0((words >> channels // v4_row(F).block % 4 * 8) & 0xFF)
        if has_two_formats(P):
            ELEMENT: gl.constexpr = F.element
            of_fp4 = decode_fp8((words >> channels // 16 % 4 * 8).to(gl.uint8), ELEMENT)
            factors = gl.where(_column(scales.in_extra), of_fp4.to(gl.float32), factors)
    return factors


@jit
def _decoded(pairs: gl.tensor, scales: Scales, FIRST: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = (
        "{ .reg .b16 a, b; .reg .b32 t; cvt.rn.f16x2."
        + ("e5m2" if P.key_format.element.e5m2 else "e4m3")
        + "x2 t, $2; mov.b32 {a, b}, t; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    )
    if has_two_formats(P):
        pairs = _all_in_fp8(pairs, scales.in_extra)
    even, odd = gl.inline_asm_elementwise(
        TEXT, "=r,=r,h", [pairs], (gl.float32, gl.float32), True, 1
    )
    if P.key_format.layout != "flat":
        factors = _factors(scales, FIRST, P)
        even, odd = even * factors, odd * factors
    return _interleaved(even, odd, _BY_CHANNELS)


@jit
def _widen(
    buffers: Buffers, stage: gl.tensor, scales: Scales, FIRSTS: gl.constexpr, P: gl.constexpr
) -> None:
    """The pairs of blocks that start at those channels."""
    DTYPE: gl.constexpr = buffers.key_rings[0].parts[0].dtype
    landed = ()
    for place in gl.static_range(len(FIRSTS)):
        pairs = _block(buffers, stage, FIRSTS[place]).load(_BY_CHANNELS)
        landed += (_halves(pairs.to(gl.uint16, bitcast=True)),)
    for place in gl.static_range(len(FIRSTS)):
        for block in gl.static_range(2):
            if FIRSTS[place] + block * _BLOCK < _quantised(P):
                values = _decoded(landed[place][block], scales, FIRSTS[place] + block * _BLOCK, P)
                _block(buffers, stage, FIRSTS[place] + block * _BLOCK).store(values.to(DTYPE))


@constexpr_function
def _firsts(half: int, P: Problem) -> tuple[int, ...]:
    """A flat rope is the first half's last."""
    main = P.heads.main_block
    rope = (main,) if half == 0 and P.key_format.layout == "flat" and P.heads.tail_block else ()
    return (*range(half * main // 2, (half + 1) * main // 2, 2 * _BLOCK.value), *rope)


@jit
def widen_half(
    buffers: Buffers, tile: gl.tensor, scales: Scales, HALF: gl.constexpr, P: gl.constexpr
) -> None:
    """The leader publishes these stores, since a fence here would wait for the loads in flight."""
    _widen(buffers, stage_of(buffers.key_rings[HALF], tile), scales, _firsts(HALF, P), P)
    announce_stores(buffers.key_rings[HALF], tile)
