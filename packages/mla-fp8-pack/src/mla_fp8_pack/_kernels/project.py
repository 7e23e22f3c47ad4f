"""The `kv_b_proj` matmul with the pack as its epilogue."""

import triton
import triton.language as tl

from .._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .._runtime.device.fp8 import load_scale
from .._runtime.device.rows import load_rows, store_rows
from .pack import quantize


@triton.jit
def _load_tile(
    source,
    stride: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    LATENT: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    if T.descriptors:
        tile = source.load([first_row, first_column])
    else:
        indices = tl.minimum(first_row + tl.arange(0, ROWS), rows - 1).to(tl.int64)[:, None]
        columns = first_column + tl.arange(0, T.depth)[None, :]
        tile = tl.load(source + indices * stride + columns, columns < LATENT, other=0)
    return tile


@triton.jit
def _place(
    tile: tl.tensor, token_tiles: tl.tensor, COLUMN_TILES: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """A tile's first token and column."""
    GROUP: tl.constexpr = 8  # tiles of tokens that run together and share weights in the L2
    first = tile // (GROUP * COLUMN_TILES) * GROUP
    height = tl.minimum(token_tiles - first, GROUP)
    within = tile % (GROUP * COLUMN_TILES)
    return (first + within % height) * T.tokens, within // height * T.columns


@triton.jit(do_not_specialize=["token_count"])
def project_pack(
    latent,
    kv_b_weight,
    k_pe,
    k_out,
    v_out,
    k_scale_inv,
    v_scale_inv,
    k_factor: float,
    v_factor: float,
    token_count: int,
    latent_stride: tl.tensor,
    weight_stride: tl.tensor,
    rope_stride: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    LATENT: tl.constexpr,
    BF16: tl.constexpr,
    H: tl.constexpr,
    T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A persistent grid over `[tokens, heads * (nope + Dv)]`. Each sum runs in order, unsplit."""
    DTYPE: tl.constexpr = tl.bfloat16 if BF16 else tl.float16
    WIDTH: tl.constexpr = H.nope + H.value_dim
    COLUMNS: tl.constexpr = H.heads * WIDTH
    COLUMN_TILES: tl.constexpr = (COLUMNS + T.columns - 1) // T.columns
    TILE_TOKENS: tl.constexpr = T.tokens
    TILE_COLUMNS: tl.constexpr = T.columns
    token_tiles = tl.cdiv(token_count, T.tokens)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)

    programs = tl.num_programs(0)
    # One pipeline spans all tiles. The epilogue counts them for itself, so that the next tile's
    # loads may run ahead of it.
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), token_tiles * COLUMN_TILES, programs, flatten=True):
        first_token, first_column = _place(tile, token_tiles, COLUMN_TILES, T)
        sums = tl.zeros([TILE_TOKENS, TILE_COLUMNS], tl.float32)
        for depth in range(0, LATENT, T.depth):
            inputs = _load_tile(
                latent, latent_stride, first_token, token_count, depth, T.tokens, LATENT, T
            )
            weights = _load_tile(
                kv_b_weight, weight_stride, first_column, COLUMNS, depth, T.columns, LATENT, T
            )
            sums = tl.dot(inputs, tl.trans(weights), sums)

        finished += programs
        first_token, first_column = _place(finished, token_tiles, COLUMN_TILES, T)
        tokens = (first_token + tl.arange(0, T.tokens)[:, None]).to(tl.int64)
        live = tokens < token_count
        if H.rope:
            rope_rows = load_rows(k_pe + tokens * rope_stride, live, H.rope, H.rope_block)
        columns = first_column + tl.arange(0, T.columns)[None, :]
        heads, channels = tl.minimum(columns // WIDTH, H.heads - 1).to(tl.int64), columns % WIDTH
        is_key = channels < H.nope
        factors = tl.where(
            is_key,
            load_scale(k_scale_inv, heads, H.k_scale_stride, k_factor),
            load_scale(v_scale_inv, heads, H.v_scale_stride, v_factor),
        )
        keys, values = k_out + tokens * k_strides[0], v_out + tokens * v_strides[0]
        targets = tl.where(
            is_key,
            keys + (heads * k_strides[1] + channels),
            values + (heads * v_strides[1] + channels - H.nope),
        )
        tl.store(targets, quantize(sums.to(DTYPE), factors, H), live & (columns < COLUMNS))

        if H.rope:
            # The tile in which a head starts writes that head's rope.
            for later in tl.static_range((T.columns + WIDTH - 1) // WIDTH):
                head = tl.cdiv(first_column, WIDTH) + later
                starts_here = head * WIDTH < tl.minimum(first_column + T.columns, COLUMNS)
                head = tl.minimum(head, H.heads - 1).to(tl.int64)
                packed = quantize(
                    rope_rows, load_scale(k_scale_inv, head, H.k_scale_stride, k_factor), H
                )
                store_rows(keys + head * k_strides[1] + H.nope, packed, live & starts_here, H.rope)
