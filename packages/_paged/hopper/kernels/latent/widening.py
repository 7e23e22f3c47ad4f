"""Quantised keys wait in registers for a tile's time, and are widened from there into their stage.

A thread has 16 channels of each block of 64. It holds them as words, since bytes that a loop carries
would each take a register. Two blocks make a group, which mostly shares a word of scales.
"""

from typing import Any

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
from ..rings import await_free, channels_of
from .buffers import Buffers, announce_copies
from .keys import Keys

_TILE, _BLOCK, _GROUP = gl.constexpr(formats.TILE), gl.constexpr(64), gl.constexpr(128)
# Two rows of four threads fall into all banks of shared memory.
_BY_CHANNELS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_BY_PAIRS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_BY_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
FOR_WIDENING = gl.constexpr(gl.SliceLayout(1, _BY_WORDS.value))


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
def _columns() -> gl.tensor:
    """A block's words."""
    return gl.arange(0, _BLOCK // 4, gl.SliceLayout(0, _BY_WORDS))[None, :]


@jit
def _load_words(keys: Keys, FIRST: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    words, mask = FIRST // 4 + _columns(), keys.live[:, None]
    if _quantised(P) < FIRST + _BLOCK:
        mask &= words < _quantised(P) // 4
    if has_two_formats(P):  # two threads load the same 16 bytes of FP4, and each uses 8
        shared = FIRST // 8 + _columns() // 8 * 4 + _columns() % 4
        words = gl.where(keys.in_extra[:, None], shared, words)
    pointers = keys.rows.to(gl.pointer_type(gl.int32))[:, None] + words
    return gl.load(gl.max_contiguous(gl.multiple_of(pointers, [1, 16]), [1, 4]), mask, other=0)


@jit
def _copy_rope(target: gl.shared_memory_descriptor, ropes, live: gl.tensor) -> None:
    """One that is stored in bf16."""
    ropes = gl.convert_layout(ropes, gl.SliceLayout(1, _BY_PAIRS), assert_trivial=True)
    live = gl.convert_layout(live, ropes.type.layout, assert_trivial=True)
    pointers, mask = channels_of(ropes, live, 0, _BLOCK, _BLOCK)
    if target.dtype == gl.bfloat16:
        start_copy(target, pointers, mask)
    else:
        target.store(gl.load(pointers, mask, other=0).to(gl.float32).to(target.dtype))


@jit
def _load_scales(keys: Keys, FIRST: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """Each row's word that has the block's scales."""
    F: gl.constexpr = P.key_format
    if F.layout == "flat":
        scales = keys.live  # unused
    elif F.layout == "tiled":
        scales = gl.load(tile_scales(keys.rows) + FIRST // _TILE, keys.live, other=0)
    else:
        place = FIRST // v4_row(F).block // 4
        if has_two_formats(P):
            place = gl.where(keys.in_extra, FIRST // _BLOCK, place)
        scales = gl.load(keys.scales.to(gl.pointer_type(gl.int32)) + place, keys.live, other=0)
    return scales


@jit
def _fetch_group(keys: Keys, FIRST: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    """Each block's words and scales."""
    scales = _load_scales(keys, FIRST, P)
    blocks = ((_load_words(keys, FIRST, P), scales),)
    if _quantised(P) > FIRST + _BLOCK:
        if has_two_formats(P):
            scales = _load_scales(keys, FIRST + _BLOCK, P)
        blocks += ((_load_words(keys, FIRST + _BLOCK, P), scales),)
    return blocks


@constexpr_function
def _fp4_as_e4m3() -> str:
    """For a thread's four words, of which `$8` is 0 to keep all, or names the two with its FP4.

    One table of bytes has e2m1's magnitudes, and another the sign.
    """
    text = "{ .reg .pred fp4, later; .reg .b32 word, sizes, signs, size, sign, w<4>; "
    text += "setp.ne.b32 fp4, $8, 0; setp.gt.u32 later, $8, 1; "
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
def _all_in_fp8(words: gl.tensor, in_fp4: gl.tensor) -> gl.tensor:
    halves = gl.where(in_fp4[:, None], 1 + _columns() // 4 % 2, 0)
    OPERANDS: gl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r,r,r"
    return gl.inline_asm_elementwise(_fp4_as_e4m3(), OPERANDS, [words, halves], gl.int32, True, 4)


@jit
def _factors(scales: gl.tensor, in_extra: gl.tensor, FIRST: gl.constexpr, P: gl.constexpr) -> Any:
    """In fp32, for each of the block's words."""
    F: gl.constexpr = P.key_format
    factors = scales[:, None]
    if is_v4(F):
        words, channels = factors, FIRST + 4 * _columns()
        factors = decode_ue8m0((words >> channels // v4_row(F).block % 4 * 8) & 0xFF)
        if has_two_formats(P):
            ELEMENT: gl.constexpr = F.element
            of_fp4 = decode_fp8((words >> channels // 16 % 4 * 8).to(gl.uint8), ELEMENT)
            factors = gl.where(in_extra[:, None], of_fp4.to(gl.float32), factors)
    return factors


@constexpr_function
def _word_as_floats(e5m2: bool) -> str:
    text = "{ .reg .b16 pair<2>, low, high; .reg .b32 t; mov.b32 {pair0, pair1}, $4; "
    for pair in range(2):
        text += (
            f"cvt.rn.f16x2.{'e5m2' if e5m2 else 'e4m3'}x2 t, pair{pair}; mov.b32 {{low, high}}, t; "
        )
        text += f"cvt.f32.f16 ${2 * pair}, low; cvt.f32.f16 ${2 * pair + 1}, high; "
    return text + "}"


@jit
def _decoded(block: gl.tuple, in_extra: gl.tensor, FIRST: gl.constexpr, P: gl.constexpr) -> Any:
    words, scales = block
    if has_two_formats(P):
        words = _all_in_fp8(words, in_extra)
    TEXT: gl.constexpr = _word_as_floats(P.key_format.element.e5m2)
    a, b, c, d = gl.inline_asm_elementwise(
        TEXT, "=r,=r,=r,=r,r", [words], (gl.float32, gl.float32, gl.float32, gl.float32), True, 1
    )
    if P.key_format.layout != "flat":
        factors = _factors(scales, in_extra, FIRST, P)
        a, b, c, d = a * factors, b * factors, c * factors, d * factors
    values = gl.join(gl.join(a, c), gl.join(b, d)).reshape(words.shape[0], _BLOCK)
    return gl.convert_layout(values, _BY_CHANNELS, assert_trivial=True)


@constexpr_function
def _groups(half: int, P: Problem) -> tuple[int, ...]:
    """Their first channels. A flat rope is the first half's last group."""
    main = P.heads.main_block
    rope = (main,) if half == 0 and P.key_format.layout == "flat" and P.heads.tail_block else ()
    return (*range(half * main // 2, (half + 1) * main // 2, _GROUP.value), *rope)


@jit
def _fetch_groups(keys: Keys, FIRSTS: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    groups = ()
    for group in gl.static_range(len(FIRSTS)):
        groups += (_fetch_group(keys, FIRSTS[group], P),)
    return groups


@jit
def fetch_tile(keys: Keys, P: gl.constexpr) -> gl.tuple:
    return _fetch_groups(keys, _groups(0, P), P), _fetch_groups(keys, _groups(1, P), P)


@jit
def _widen_half(
    buffers: Buffers, tile: gl.tensor, keys: Keys, groups: gl.tuple, following: Keys,
    HALF: gl.constexpr, P: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    MAIN: gl.constexpr = P.heads.main_block
    FIRSTS: gl.constexpr = _groups(HALF, P)
    ring, fetched = buffers.key_rings[HALF], ()
    stage = await_free(ring, tile)
    if HALF == 0:
        if P.heads.tail_block and P.key_format.layout == "tiled":
            _copy_rope(_block(buffers, stage, MAIN), tiled_rope(keys.rows), keys.live)
        buffers.biases.index(stage).store(keys.biases)
    elif _quantised(P) < MAIN:
        _copy_rope(_block(buffers, stage, MAIN - _BLOCK), rope_rows(keys.rows), keys.live)
    for group in gl.static_range(len(FIRSTS)):
        for block in gl.static_range(len(groups[group])):
            if group + block > 0:  # a branch keeps the assembler from widening all, and spilling
                await_free(ring, tile)
            values = _decoded(
                groups[group][block], keys.in_extra, FIRSTS[group] + block * _BLOCK, P
            )
            target = _block(buffers, stage, FIRSTS[group] + block * _BLOCK)
            target.store(values.to(target.dtype))
        fetched += (_fetch_group(following, FIRSTS[group], P),)
    announce_copies(ring, tile)
    return fetched


@jit
def widen_tile(
    buffers: Buffers,
    tile: gl.tensor,
    keys: Keys,
    stored: gl.tuple,
    following: Keys,
    P: gl.constexpr,
) -> gl.tuple:
    """As each group leaves the registers, the same group of the `following` keys is fetched.

    The leader publishes these stores, since a fence here would wait for those loads.
    """
    first = _widen_half(buffers, tile, keys, stored[0], following, 0, P)
    return first, _widen_half(buffers, tile, keys, stored[1], following, 1, P)
