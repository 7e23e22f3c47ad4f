"""The arguments of attention, and the checks that need no data."""

import dataclasses

import torch

from .._runtime.arguments import require_scale
from .._runtime.call import Call, T, Written
from .._runtime.formats import require_tiled, row_channels
from .._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec
from .._runtime.v4_formats import V4_ROWS, require_v4
from .checks import require_caches, require_head_sizes

MOST_TREE_TOKENS = 64
_QUERY_DTYPES = (*HALF_DTYPES, torch.float8_e4m3fn)
_BIAS_DTYPES = (torch.float32, *HALF_DTYPES)


@dataclasses.dataclass(slots=True)
class Attention(Call[T]):
    query: T
    key_cache: T
    value_cache: T
    block_table: T
    seq_lens: T | None  # None if every row uses its whole table
    out: Written[T]
    scale: float
    cu_seqlens_q: T | None = None
    page_indptr: T | None = None
    table_rows: T | None = None
    first_keys: T | None = None
    rope_query: T | None = None  # MLA: the channels past the latent, if they are not in `query`
    tree_mask: T | None = None
    group_bounds: T | None = None
    prefix_lens: T | None = None
    sinks: T | None = None
    alibi_slopes: T | None = None
    lse: Written[T] | None = None
    k_scale: T | None = None
    v_scale: T | None = None
    k_factor: float = 1.0
    v_factor: float = 1.0
    softcap: float = 0.0
    capped: bool = False
    window: int = 0  # for none
    lookahead: int = 0
    new_tokens_cached: bool = True
    batch_invariant: bool = False
    validate: bool = False
    max_query_len: int = 0  # for unknown
    # Of `key_cache`'s rows. With a latent's layout, `value_cache` is only their start.
    layout: str = "flat"
    key_scales: T | None = None  # of NVFP4's blocks
    value_scales: T | None = None
    q_scale: T | None = None  # of an e4m3 query; a float is part of `scale`
    sparse: bool = False  # the table lists slots, not pages
    # A second cache of V4's rows with its own lists, whose keys follow the table's.
    extra_cache: T | None = None
    extra_slots: T | None = None
    extra_counts: T | None = None
    extra_layout: str = "flat"
    # FlashMLA's statistics. Its LSE leaves the sinks out, and is +inf for no key.
    keys_lse: bool = False
    largest_logits: bool = False  # `lse` has a last axis of two: the LSE, and the largest logit
    # What `pre-passes` makes of a tree's mask and of shared prefixes.
    tree: T | None = None
    tree_width: int = 0
    shared_lse: T | None = None
    # For a graph that outlives its pool: the address of `key_cache` and its pages. Not for MLA.
    pool_address: T | None = None


def tokens_of(call: Attention[Spec] | Attention[torch.Tensor]) -> int:
    """The new tokens of each row, or of the whole batch if it is ragged."""
    shape = call.query.shape
    return shape[-3] if call.cu_seqlens_q is not None or len(shape) == 4 else 1


def rows_of(call: Attention[Spec]) -> int:
    return (call.seq_lens or call.block_table).shape[0]


def extra_width(call: Attention[Spec]) -> int:
    return call.extra_slots.shape[1] if call.extra_slots else 0


def most_tokens_of(call: Attention[Spec]) -> int | None:
    """The most new tokens of a row, if the host knows."""
    if call.cu_seqlens_q is None:
        return tokens_of(call)
    limits = [limit for limit in (call.max_query_len, call.tree_width) if limit]
    return min(tokens_of(call), *limits) if limits else None


def value_channels(call: Attention[Spec]) -> int:
    return row_channels(call.value_cache.shape[3], value_layout(call))


def value_layout(call: Attention[Spec]) -> str:
    return "nvfp4" if call.value_scales else "flat"


def check(call: Attention[Spec]) -> None:
    query, ragged = call.query, call.cu_seqlens_q is not None
    query.require_dtype(*_QUERY_DTYPES)
    keys, values = call.key_cache, call.value_cache
    require_caches(keys, values, query.dtype, call.key_scales, call.value_scales)
    if call.layout == "tiled":
        require_tiled(keys._replace(name="cache"), "pages", "page_size", 1)
    elif call.layout in V4_ROWS:
        require_v4(keys._replace(name="cache"), call.layout, "pages", "page_size", 1)
    else:
        require_head_sizes(keys, values)
    kv_heads, head_dim = keys.shape[2], row_channels(keys.shape[3], call.layout)
    if call.rope_query:
        call.rope_query.require_rows(
            (query.dtype,), (*query.shape[:-1], head_dim - values.shape[3])
        )
        head_dim = values.shape[3]
    if ragged:
        query.require_rows(_QUERY_DTYPES, ("tokens", "Hq", head_dim))
    else:
        query.require_rows(_QUERY_DTYPES, ("B", "Hq", head_dim), ("B", "T", "Hq", head_dim))
    heads = query.shape[-2]
    if heads % kv_heads:
        raise ValueError(f"query has {heads} heads; expected a multiple of key_cache's {kv_heads}")
    if call.sparse:
        _check_selection(call)
    else:
        _check_rows(call)
    rows = rows_of(call)
    if call.tree_mask:
        _check_tree(call, call.tree_mask, rows)
    if call.sinks:
        call.sinks.require_rows(_BIAS_DTYPES, (heads,))
    if call.alibi_slopes:
        call.alibi_slopes.require_rows(_BIAS_DTYPES, (heads,), (rows, heads))
    require_scale(call.k_scale, kv_heads)
    require_scale(call.v_scale, kv_heads)
    require_scale(call.q_scale, kv_heads)
    out_dtypes = (query.dtype,) if query.dtype in HALF_DTYPES else HALF_DTYPES
    call.out.require_rows(out_dtypes, (*query.shape[:-1], value_channels(call)))
    if call.lse:
        shape = (*query.shape[:-1], 2) if call.largest_logits else query.shape[:-1]
        call.lse._replace(name="lse_out").require_rows((torch.float32,), shape)
        if not call.lse.empty and not call.lse.contiguous:
            raise ValueError(
                f"lse_out has strides {list(call.lse.strides)}; expected a contiguous tensor"
            )


def _check_selection(call: Attention[Spec]) -> None:
    tokens = call.query.shape[0]
    call.block_table._replace(name="slots").require_rows(INDEX_DTYPES, (tokens, "topk"))
    if call.seq_lens:
        call.seq_lens._replace(name="slot_counts").require_rows(INDEX_DTYPES, (tokens,))
    if call.key_cache.empty and (call.extra_cache or not call.block_table.empty):
        raise ValueError("cache has no pages; expected some for slots to name")
    if call.extra_cache:
        require_v4(call.extra_cache, call.extra_layout, "pages", "page_size", 1)
    if call.extra_slots:
        call.extra_slots.require_rows((call.block_table.dtype,), (tokens, "extra topk"))
    if call.extra_counts:
        call.extra_counts._replace(name="extra_slot_counts").require_rows(INDEX_DTYPES, (tokens,))


def _check_rows(call: Attention[Spec]) -> None:
    if call.seq_lens is None:
        raise TypeError("seq_lens is None; expected a torch.Tensor")
    call.seq_lens.require_rows(INDEX_DTYPES, ("B" if call.cu_seqlens_q else call.query.shape[0],))
    rows = rows_of(call)
    height = "table rows" if call.table_rows else rows
    call.block_table.require_rows(INDEX_DTYPES, ("ids",) if call.page_indptr else (height, "width"))
    if call.page_indptr:
        call.page_indptr.require_rows(
            INDEX_DTYPES, ("table rows + 1" if call.table_rows else rows + 1,)
        )
    if call.cu_seqlens_q:
        call.cu_seqlens_q.require_rows(INDEX_DTYPES, (rows + 1,))
    for by_row in (call.table_rows, call.first_keys):
        if by_row:
            by_row.require_rows(INDEX_DTYPES, (rows,))
    if call.prefix_lens and call.group_bounds:
        call.prefix_lens.require_rows(INDEX_DTYPES, ("G",))
        call.group_bounds.require_rows(INDEX_DTYPES, (call.prefix_lens.shape[0] + 1,))
    if call.cu_seqlens_q is None and 0 < call.max_query_len < tokens_of(call):
        raise ValueError(
            f"max_query_len is {call.max_query_len}; expected at least the query's {tokens_of(call)} tokens"
        )


def _check_tree(call: Attention[Spec], mask: Spec, rows: int) -> None:
    tokens = tokens_of(call)
    mask.require_dtype(torch.bool)
    if call.cu_seqlens_q:
        mask.require_shape((tokens, "most T"))
    else:
        mask.require_shape((tokens, tokens), (rows, tokens, tokens))
    if tokens and not 1 <= mask.shape[-1] <= MOST_TREE_TOKENS:
        raise ValueError(
            f"tree_mask has {mask.shape[-1]} columns; expected 1 to {MOST_TREE_TOKENS}"
        )
    if call.lookahead:
        raise ValueError(
            f"lookahead is {call.lookahead}; expected 0, as tree_mask says what is seen"
        )
