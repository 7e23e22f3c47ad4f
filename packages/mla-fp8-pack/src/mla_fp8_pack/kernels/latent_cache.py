"""Write rows of the latent cache, and gather them back. `C` is a `latent_cache._RowFormat`."""

import triton
import triton.language as tl

from .. import layouts
from .._runtime.dependent_launch import let_next_start, wait_for_previous
from .._runtime.fp8 import decode_fp8, encode_fp8, load_scale
from .rows import load_rows, store_rows

_TILE = tl.constexpr(layouts.TILE)
_TILES = tl.constexpr(layouts.TILED_LATENT // layouts.TILE)
_TILED_ROPE = tl.constexpr(layouts.TILED_ROPE)
_SCALES_OFFSET = tl.constexpr(layouts.SCALES_OFFSET)
_ROPE_OFFSET = tl.constexpr(layouts.ROPE_OFFSET)
_SMALLEST_SCALE = tl.constexpr(layouts.SMALLEST_TILE_SCALE)
_SEARCH_WIDTH = tl.constexpr(32)


@triton.jit
def _field(rows, OFFSET: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return (rows + OFFSET).to(tl.pointer_type(DTYPE))


@triton.jit
def _write_tiled(rows, latents: tl.tensor, kept: tl.tensor, C: tl.constexpr) -> None:
    tiles = latents.reshape(latents.shape[0], _TILES, _TILE)
    # The maximum skips NaN, so that a NaN costs its own byte alone.
    wanted = tl.maximum(tl.div_rn(tl.max(tl.abs(tiles), 2), 448.0), _SMALLEST_SCALE)
    next_power = (wanted.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    scales = next_power.to(tl.float32, bitcast=True)
    scaled = (tiles * tl.div_rn(1.0, scales)[:, :, None]).reshape(latents.shape)
    store_rows(rows, encode_fp8(scaled, False, C.native_fp8), kept, C.main)
    store_rows(_field(rows, _SCALES_OFFSET, tl.float32), scales, kept, _TILES)


@triton.jit(do_not_specialize=["count", "capacity"], do_not_specialize_on_alignment=["slots"])
def write_rows(
    latent,
    rope,
    cache,
    slots,
    scales,
    scale: float,
    count: int,
    capacity: int,
    latent_stride: int,
    rope_stride: int,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    live = tokens < count
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    slot = tl.load(slots + tokens, live, other=-1).to(tl.int64)
    latents = load_rows(latent + tokens * latent_stride, live, C.main, C.main_block).to(tl.float32)
    if C.tail:
        ropes = load_rows(rope + tokens * rope_stride, live, C.tail, C.tail_block)
    kept = (slot >= 0) & (slot < capacity)
    rows = cache + (slot // C.page_size * C.page_stride + slot % C.page_size * C.row_stride)

    if C.tiled:
        _write_tiled(rows, latents, kept, C)
        if not C.tail:
            ropes = tl.zeros([BLOCK, _TILED_ROPE], tl.bfloat16)
        store_rows(
            _field(rows, _ROPE_OFFSET, tl.bfloat16), ropes.to(tl.bfloat16), kept, _TILED_ROPE
        )
    else:
        divisor = load_scale(scales, count * 0, scale)
        store_rows(
            rows, encode_fp8(tl.div_rn(latents, divisor), C.e5m2, C.native_fp8), kept, C.main
        )
        if C.tail:
            encoded = encode_fp8(tl.div_rn(ropes.to(tl.float32), divisor), C.e5m2, C.native_fp8)
            store_rows(rows + C.main, encoded, kept, C.tail)


@triton.jit
def _find_sequences(
    cu_seqlens, sequences: tl.tensor, tokens: tl.tensor, first_step: tl.tensor
) -> tl.tensor:
    """The last sequence that starts at or before each token, by a search with 32 branches."""
    found = tl.zeros(tokens.shape, tl.int32)
    step = first_step
    while step > 0:
        probes = found + tl.arange(0, _SEARCH_WIDTH)[None, :] * step
        starts = tl.load(cu_seqlens + probes, probes < sequences)
        passed = tl.where((probes < sequences) & (starts <= tokens), probes, found)
        found = tl.max(passed, 1, keep_dims=True)
        step //= _SEARCH_WIDTH
    return found


@triton.jit(
    do_not_specialize=["count", "sequences", "first_step", "pages", "table_stride", "table_width"],
    do_not_specialize_on_alignment=["block_table", "cu_seqlens", "starts"],
)
def gather_rows(
    cache,
    block_table,
    cu_seqlens,
    starts,
    scales,
    out,
    scale: float,
    count: int,
    sequences: int,
    first_step: int,
    pages: int,
    table_stride: int,
    table_width: int,
    out_stride: int,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A token of no sequence gives zeros; one with a bad position or page gives NaN."""
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    live = tokens < count
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    sequence = _find_sequences(cu_seqlens, sequences, tokens, first_step)
    first = tl.load(cu_seqlens + sequence).to(tl.int64)
    owned = (first <= tokens) & (tokens < tl.load(cu_seqlens + sequence + 1))
    position = tokens - first
    if starts is not None:
        position += tl.load(starts + sequence)
    column = position // C.page_size
    known = live & owned & (first >= 0) & (position >= 0) & (column < table_width)
    ids = block_table + sequence.to(tl.int64) * table_stride + column
    page = tl.load(ids, known, other=-1).to(tl.int64)
    known = (page >= 0) & (page < pages)
    rows = cache + (page * C.page_stride + position % C.page_size * C.row_stride)
    missing = tl.where(owned, float("nan"), 0.0)

    main = decode_fp8(load_rows(rows, known, C.main, C.main_block), C.e5m2, C.native_fp8).to(
        tl.float32
    )
    if C.tiled:
        tail = load_rows(_field(rows, _ROPE_OFFSET, tl.bfloat16), known, C.tail, C.tail_block).to(
            tl.float32
        )
        tile_scales = load_rows(_field(rows, _SCALES_OFFSET, tl.float32), known, _TILES, _TILES)
        main = (main.reshape(BLOCK, _TILES, _TILE) * tile_scales[:, :, None]).reshape(main.shape)
    else:
        factor = load_scale(scales, count * 0, scale)
        main *= factor
        if C.tail:
            encoded = load_rows(rows + C.main, known, C.tail, C.tail_block)
            tail = decode_fp8(encoded, C.e5m2, C.native_fp8).to(tl.float32) * factor
    targets = out + tokens.to(tl.int64) * out_stride
    store_rows(targets, tl.where(known, main, missing), live, C.main)
    if C.tail:
        store_rows(targets + C.main, tl.where(known, tail, missing), live, C.tail)
