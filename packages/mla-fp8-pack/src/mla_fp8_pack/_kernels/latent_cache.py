"""Write rows of the latent cache, and gather them back. `F` is a `formats.CacheFormat`."""

import triton
import triton.language as tl

from .._runtime.device import formats
from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .._runtime.device.fp8 import load_scale
from .._runtime.device.rows import load_rows, store_rows
from .._runtime.device.v4 import is_v4, load_v4, scale_rows, store_v4, with_rope

_SEARCH_WIDTH = tl.constexpr(32)


@triton.jit(do_not_specialize=["count", "capacity"], do_not_specialize_on_alignment=["slots"])
def write_rows(
    latent,
    k_pe,
    cache,
    slots,
    scale,
    factor: float,
    count: int,
    capacity: tl.tensor,
    latent_stride: tl.tensor,
    rope_stride: tl.tensor,
    F: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    live = tokens < count
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)
    slot = tl.load(slots + tokens, live, other=-1).to(tl.int64)
    latents = load_rows(latent + tokens * latent_stride, live, PARTS.main, PARTS.main_block)
    latents = latents.to(tl.float32)
    if PARTS.tail:
        ropes = load_rows(k_pe + tokens * rope_stride, live, PARTS.tail, PARTS.tail_block)
    elif F.channels > PARTS.main:  # a tiled row with room for a rope
        ropes = tl.zeros([BLOCK, F.channels - PARTS.main], tl.bfloat16)
    kept = (slot >= 0) & (slot < capacity)
    rows = cache + formats.slot_offsets(slot, F)
    if is_v4(F):
        if PARTS.tail:
            latents = with_rope(latents, ropes)
        store_v4(rows, slot % F.page_size, latents, kept, F)
    else:
        divisor = load_scale(scale, count, 0, factor)
        formats.store(rows, latents, kept, divisor, 0, PARTS.main, F)
        if F.channels > PARTS.main:
            formats.store(rows, ropes, kept, divisor, PARTS.main, F.channels, F)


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
    scale,
    out,
    factor: float,
    count: int,
    sequences: int,
    first_step: int,
    pages: tl.tensor,
    table_stride: tl.tensor,
    table_width: int,
    out_stride: tl.tensor,
    F: tl.constexpr,
    PARTS: tl.constexpr,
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
    column = position // F.page_size
    known = live & owned & (first >= 0) & (position >= 0) & (column < table_width)
    ids = block_table + sequence.to(tl.int64) * table_stride + column
    page = tl.load(ids, known, other=-1).to(tl.int64)
    known = (page >= 0) & (page < pages)
    rows = cache + formats.row_offsets(page, position % F.page_size, F)
    missing = tl.where(owned, float("nan"), 0.0)

    # The tail comes first, so that its load does not wait behind a tiled latent's scaling.
    if PARTS.tail:
        tail = formats.load(rows, known, PARTS.main, PARTS.tail_block, F)
    if is_v4(F):
        main = load_v4(rows, scale_rows(rows, position % F.page_size, F), known, F)
    else:
        main = formats.load(rows, known, 0, PARTS.main_block, F).to(tl.float32)
    multiplier = 1.0 if F.layout != "flat" else load_scale(scale, count, 0, factor)
    targets = out + tokens.to(tl.int64) * out_stride
    store_rows(targets, tl.where(known, main * multiplier, missing), live, PARTS.main)
    if PARTS.tail:
        tail = tail.to(tl.float32) * multiplier
        store_rows(targets + PARTS.main, tl.where(known, tail, missing), live, PARTS.tail)
