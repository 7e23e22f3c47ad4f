"""What a call asks for, apart from its sizes. Kernels are compiled for one `Problem`."""

from typing import NamedTuple

from .._runtime.formats import CacheFormat, Element, cache_format
from .._runtime.hardware import Hardware
from .._runtime.integers import power_of_two_above, power_of_two_below
from .._runtime.spec import Spec
from .call import Attention, most_tokens_of


class Heads(NamedTuple):
    kv_heads: int
    group: int
    values_in_keys: bool  # MLA: the values are the keys' main block, and are read once
    main_block: int  # a key is read as one power of two of channels, or as two where that pads less
    tail_block: int
    value_block: int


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
    shared_keys: bool = False
    aligned: bool = (
        False  # each row of the query and of the caches starts at a multiple of 16 bytes
    )


def describe(card: Hardware, call: Attention[Spec]) -> Problem:
    keys, values, ragged = call.key_cache, call.value_cache, call.cu_seqlens_q is not None
    return Problem(
        heads=describe_heads(call.query.shape[-2], keys, values),
        key_format=cache_format(card, keys, call.k_scale),
        value_format=cache_format(card, values, call.v_scale),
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
        shared_keys=call.shared_keys is not None,
        aligned=all(spec.rows_aligned(16) for spec in (call.query, keys, values)),
    )


def rows_alone(problem: Problem) -> Problem:
    """Without all that reading the rows does not depend on, so that such kernels compile seldom."""
    pages = CacheFormat(
        Element(0, False, False), False, 0, 0, problem.key_format.page_size, 0, 0, 0, False
    )
    return problem._replace(
        heads=Heads(problem.heads.kv_heads, problem.heads.group, False, 0, 0, 0),
        key_format=pages,
        value_format=pages,
        **dict.fromkeys(("softcap", "alibi", "sinks", "lse", "batch_invariant", "aligned"), False),
    )


def describe_heads(query_heads: int, keys: Spec, values: Spec) -> Heads:
    (_, _, kv_heads, head_dim), value_dim = keys.shape, values.shape[3]
    main = power_of_two_below(head_dim)
    if main <= 16 or head_dim - main > main // 2:
        main = _block(head_dim)
    values_in_keys = (
        values.origin == keys.origin
        and value_dim == main < head_dim
        and all(keys.stride(axis) == values.stride(axis) for axis in range(3))
    )
    tail = _block(head_dim - main) if head_dim > main else 0
    return Heads(kv_heads, query_heads // kv_heads, values_in_keys, main, tail, _block(value_dim))


def _block(channels: int) -> int:
    return max(power_of_two_above(channels), 16)  # a dot's least depth
