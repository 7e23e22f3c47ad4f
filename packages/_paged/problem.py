"""What a call asks for, apart from its sizes. Kernels are compiled for one `Problem`."""

from typing import NamedTuple

from .._runtime.formats import SCALED_LAYOUTS, CacheFormat, Element, cache_format
from .._runtime.hardware import Hardware
from .._runtime.integers import power_of_two_above, power_of_two_below
from .._runtime.spec import Spec, last_stride
from .._runtime.v4_formats import data_rows
from .call import Attention, most_tokens_of, value_channels, value_layout


class Heads(NamedTuple):
    kv_heads: int
    group: int
    values_in_keys: bool  # MLA: the values are the keys' main block, and are read once
    main_block: int  # a key is read as one power of two of channels, or as two where that pads less
    tail_block: int
    value_block: int


class Order(NamedTuple):
    """How a batch-invariant call sums."""

    keys: int  # of a tile
    parts: (
        int  # a score sums the main block's channels 0, parts, 2 parts ..., then 1, parts + 1 ...
    )
    totals: int  # a query's running sums of weights, which meet at a segment's end
    late_scale: bool  # the scale joins the subtraction of the maximum, in one fma
    segment_keys: int  # of the first segments
    doublings: tuple[int, ...]  # the positions from which segments are twice as long as before


class Problem(NamedTuple):
    heads: Heads
    key_format: CacheFormat
    value_format: CacheFormat
    ragged: bool = False
    several_tokens: bool = False
    flat_table: bool = False
    new_tokens_cached: bool = True
    window: bool = False
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    lse: bool = False
    batch_invariant: bool = False
    table_rows: bool = False
    tree: bool = False
    first_keys: bool = False
    shared_lse: bool = False
    sparse: bool = False
    has_lengths: bool = True
    rope_apart: bool = False
    fp8_query: bool = False
    q_scale_stride: int = 0  # between the KV heads
    aligned: bool = False  # all rows of queries and caches start at multiples of 16 bytes
    extra_format: CacheFormat | None = None  # of a sparse call's second cache
    keys_lse: bool = False
    largest_logits: bool = False
    order: Order | None = None  # if batch-invariant


def describe(card: Hardware, call: Attention[Spec]) -> Problem:
    keys, values, ragged = call.key_cache, call.value_cache, call.cu_seqlens_q is not None
    key_format = cache_format(card, keys, call.k_scale, call.layout, call.key_scales)
    extra = call.extra_cache and data_rows(call.extra_cache, call.extra_layout)
    rows = call.query, call.rope_query, data_rows(keys, call.layout), data_rows(values, call.layout)
    return Problem(
        heads=_describe_heads(call, key_format.channels),
        key_format=key_format,
        value_format=cache_format(
            card, values, call.v_scale, value_layout(call), call.value_scales
        ),
        ragged=ragged,
        several_tokens=most_tokens_of(call) != 1,
        flat_table=call.page_indptr is not None,
        new_tokens_cached=call.new_tokens_cached,
        window=call.window > 0,
        softcap=call.capped,
        alibi=call.alibi_slopes is not None,
        sinks=call.sinks is not None,
        lse=call.lse is not None,
        batch_invariant=call.batch_invariant,
        table_rows=call.table_rows is not None,
        tree=call.tree is not None,
        first_keys=call.first_keys is not None,
        shared_lse=call.shared_lse is not None,
        sparse=call.sparse,
        has_lengths=call.seq_lens is not None,
        rope_apart=call.rope_query is not None,
        extra_format=extra and cache_format(card, extra, None, call.extra_layout),
        keys_lse=call.keys_lse,
        largest_logits=call.largest_logits,
        fp8_query=call.query.dtype.itemsize == 1,
        q_scale_stride=last_stride(call.q_scale),
        aligned=all(x.rows_aligned(16) for x in (*rows, extra) if x)
        and all(x.rows_aligned(4) for x in (call.key_scales, call.value_scales) if x),
    )


def rows_alone(problem: Problem) -> Problem:
    """Without all that reading the rows does not depend on, so that such kernels compile seldom."""
    pages = CacheFormat(
        Element(0, False, False), "flat", 0, 0, problem.key_format.page_size, 0, 0, 0, False
    )
    return problem._replace(
        heads=Heads(problem.heads.kv_heads, problem.heads.group, False, 0, 0, 0),
        key_format=pages,
        value_format=pages,
        softcap=False, alibi=False, sinks=False, lse=False,
        shared_lse=False, rope_apart=False, fp8_query=False, q_scale_stride=0, aligned=False,
        extra_format=problem.extra_format and pages, keys_lse=False, largest_logits=False,
    )  # fmt: skip


def _describe_heads(call: Attention[Spec], head_dim: int) -> Heads:
    keys, values = call.key_cache, call.value_cache
    query_heads, kv_heads, value_dim = call.query.shape[-2], keys.shape[2], value_channels(call)
    if call.layout == "nvfp4":  # each of a word's four channels has a dot of its own
        main, value = (max(_block(channels), 64) for channels in (head_dim, value_dim))
        return Heads(kv_heads, query_heads // kv_heads, False, main, 0, value)
    main = power_of_two_below(head_dim)
    if main <= 16 or head_dim - main > main // 2:
        main = _block(head_dim)
    # A compiled program may pass copies for views, but such a row has no values apart.
    values_in_keys = call.layout in SCALED_LAYOUTS or (
        values.origin == keys.origin
        and call.query.dtype.itemsize == 2
        and value_dim == main <= head_dim
        and all(keys.stride(axis) == values.stride(axis) for axis in range(3))
    )
    tail = _block(head_dim - main) if head_dim > main else 0
    return Heads(kv_heads, query_heads // kv_heads, values_in_keys, main, tail, _block(value_dim))


def _block(channels: int) -> int:
    return max(power_of_two_above(channels), 16)  # a dot's least depth
