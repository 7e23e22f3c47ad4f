"""Rotary position embedding with eager's rounding points."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from ..._runtime.device.relocation import relocated
from ..pages import PAGE
from .exact import rounded
from .norm import inverse_rms, with_gains

_PAGE = tl.constexpr(PAGE)


@triton.jit
def _load_heads(
    heads, channels: tl.tensor, live: tl.tensor, wanted: tl.tensor, norm, STYLE: tl.constexpr
) -> tl.tensor:
    """With a `STYLE`, they pass a `norm`: each head's inverse RMS, and a pointer to the gains."""
    values = tl.load(heads + channels, live & wanted).to(tl.float32)
    if STYLE is not None:
        values = with_gains(values * norm[0], tl.load(norm[1] + channels, wanted), STYLE)
        values = rounded(values, norm[1].dtype.element_ty)
    return values


@triton.jit
def rotate(
    heads,
    live: tl.tensor,
    cos,
    sin,
    known: tl.tensor,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    norm=None,
    STYLE: tl.constexpr = None,
) -> tl.tensor:
    """The rotated rows at the column of pointers `heads`, or NaN if the position is not `known`."""
    PRODUCT: tl.constexpr = cos.dtype.element_ty  # fp32 tables keep fp32 products
    HALF: tl.constexpr = ROTATED // 2
    channels = tl.arange(0, BLOCK)[None, :]
    turning = channels < ROTATED
    values = _load_heads(heads, channels, live, channels < DIM, norm, STYLE)
    if INTERLEAVED:
        even, odd = values.reshape(values.shape[0], BLOCK // 2, 2).split()
        partners = tl.join(odd, even).reshape(values.shape)
        leads = channels % 2 == 0
    else:
        leads = channels < HALF
        later = _load_heads(heads, channels + HALF, live, leads, norm, STYLE)
        follows = (channels >= HALF) & turning
        earlier = _load_heads(heads, channels - HALF, live, follows, norm, STYLE)
        partners = tl.where(leads, later, earlier)
    partners *= tl.where(leads, -1.0, 1.0)  # Triton's negation is 0 - x, which loses -0
    cosines = tl.load(cos + channels, turning & known).to(tl.float32)
    sines = tl.load(sin + channels, turning & known).to(tl.float32)
    turned = rounded(values * cosines, PRODUCT) + rounded(partners * sines, PRODUCT)
    return tl.where(known, tl.where(turning, turned, values), float("nan"))


@triton.jit(
    do_not_specialize=["tokens", "positions", "position_row_stride", "position_token_stride"],
    do_not_specialize_on_alignment=["position"],
)
def rotary(
    query,
    key,
    position,
    cos,
    sin,
    query_out,
    key_out,
    tokens: int,
    positions: int,
    position_row_stride: tl.tensor,
    position_token_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program turns a block of query heads and a block of key heads, for one token."""
    row, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]).to(tl.int64)
    channels = tl.arange(0, BLOCK)[None, :]
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    index = tl.load(position + row * position_row_stride + token * position_token_stride).to(
        tl.int64
    )
    known = (index >= 0) & (index < positions)
    cos, sin = cos + index * cos_stride, sin + index * sin_stride

    sources = (query, key)
    outputs = (query_out, key_out)
    all_strides = (query_strides, key_strides)
    for part in tl.static_range(1 if key is None else 2):
        count = KEY_HEADS if part else QUERY_HEADS
        strides = all_strides[part]
        source = sources[part] + row * strides[0] + heads * strides[1] + token * strides[2]
        turned = rotate(source, heads < count, cos, sin, known, DIM, ROTATED, BLOCK, INTERLEAVED)
        target = outputs[part] + ((row * count + heads) * tokens + token) * DIM
        tl.store(target + channels, turned, (heads < count) & (channels < DIM))


@triton.jit
def _turned_heads(
    token,
    first: tl.tensor,
    norm: tl.tuple,
    tables: tl.tuple,
    HEADS: tl.constexpr,
    ORDER: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """A block of a token's heads, from head `first` on."""
    gains, eps, mean_factor = norm
    DIM: tl.constexpr = V.dim
    COUNT: tl.constexpr = V.head_block
    STYLE: tl.constexpr = V.norm_style
    THREADS: tl.constexpr = ORDER.width * ORDER.height
    heads, inverse = first + tl.arange(0, COUNT)[:, None], 1.0
    if STYLE is not None:
        owners = tl.minimum(first + tl.arange(0, COUNT * THREADS)[:, None] // THREADS, HEADS - 1)
        inverse = inverse_rms(token + owners * DIM, None, eps, mean_factor, COUNT, DIM, ORDER)
        inverse = inverse[:, None]
    return rotate(
        token + heads * DIM, heads < HEADS, tables[0], tables[1], first >= 0, DIM, V.rotated,
        V.block, False, (inverse, gains), STYLE,
    )  # fmt: skip


@triton.jit
def _in_pages(pages, strides: tl.tuple, slot: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return (
        pages + slot // _PAGE * strides[0] + heads[:, None] * strides[1] + slot % _PAGE * strides[2]
    )


@triton.jit(do_not_specialize=["tokens"])
def rotate_and_cache(
    query, key, value, cos, sin, slots, query_gains, key_gains, query_out, keys, values, address,
    query_eps: float, key_eps: float, query_factor: float, key_factor: float, tokens: int,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    table_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple,
    QUERY_ORDER: tl.constexpr, KEY_ORDER: tl.constexpr, V: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """For each token: norm and turn the query and the key, and store the key and the value.

    The grid's second axis holds the query's blocks of heads, then the key's.
    """
    QUERY_BLOCKS: tl.constexpr = (V.query_heads + V.head_block - 1) // V.head_block
    index, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    channels = tl.arange(0, V.block)[None, :]
    angles = row * table_strides[0] + token * table_strides[1]
    tables = cos + angles, sin + angles
    let_next_start(DEPENDENT)
    if DEPENDENT and V.norm_style is not None:
        prefetch(query_gains + channels, (channels < V.dim) & (index == 0))
        prefetch(key_gains + channels, (channels < V.dim) & (index == 0))
    wait_for_previous(DEPENDENT)
    if block < QUERY_BLOCKS:
        first = block * V.head_block
        heads = first + tl.arange(0, V.head_block)
        turned = _turned_heads(
            query + index * query_stride, first, (query_gains, query_eps, query_factor), tables,
            V.query_heads, QUERY_ORDER, V,
        )  # fmt: skip
        live = heads[:, None] < V.query_heads
        target = query_out + (index * V.query_heads + heads[:, None]) * V.dim
        tl.store(target + channels, turned, live & (channels < V.dim))
    else:
        first = (block - QUERY_BLOCKS) * V.head_block
        heads = first + tl.arange(0, V.head_block)
        live, slot = heads[:, None] < V.key_heads, tl.load(slots + index).to(tl.int64)
        has_value = live & (channels < V.value_dim)
        key_pages, value_pages = relocated(keys, values, address)
        source = value + index * value_stride + heads[:, None] * V.value_dim
        new = tl.load(source + channels, has_value)
        turned = _turned_heads(
            key + index * key_stride, first, (key_gains, key_eps, key_factor), tables, V.key_heads,
            KEY_ORDER, V,
        )  # fmt: skip
        target = _in_pages(key_pages, key_strides, slot, heads)
        tl.store(target + channels, turned, live & (channels < V.dim))
        tl.store(_in_pages(value_pages, value_strides, slot, heads) + channels, new, has_value)
