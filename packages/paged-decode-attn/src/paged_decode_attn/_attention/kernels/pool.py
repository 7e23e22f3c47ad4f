"""The caches and their block table."""

from typing import NamedTuple

import triton
import triton.language as tl


class Pool(NamedTuple):
    """One KV head of the caches."""

    key_cache: tl.tensor
    value_cache: tl.tensor
    table: tl.tensor
    pages: tl.tensor


@triton.jit
def pool_of(
    key_cache, value_cache, table, pages: tl.tensor, kv_head: tl.tensor, P: tl.constexpr
) -> Pool:
    key_cache += kv_head.to(tl.int64) * P.key_format.head_stride
    return Pool(
        key_cache, value_cache + kv_head.to(tl.int64) * P.value_format.head_stride, table, pages
    )


@triton.jit
def page_ids(
    table, keys: tl.tensor, end: tl.tensor, P: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """Unsigned, so that one comparison finds any bad id. Keys past the end give 0."""
    ids = tl.load(
        table + tl.cast(keys, tl.uint32) // P.key_format.page_size,
        keys < end,
        other=0,
        cache_modifier=CACHE,
    )
    return ids.to(tl.uint64 if ids.dtype == tl.int64 else tl.uint32)
