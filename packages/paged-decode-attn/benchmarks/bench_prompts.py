"""Prompts, chunks, trees and shared prefixes beside FlashAttention-3, where it is to be had."""

import functools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import vllm_peers
from kernel_testing.inputs.paged import PagedInputs
from paged_cases import Case, even, measure, ours
from runner import Contenders, Tables, run

PROMPTS = [even(rows, length, tokens=length) for rows, length in ((1, 1024), (1, 8192), (8, 2048))]
MIXED: list[Case] = [
    ("512 over 4096 with 63 x 2048", [4096] + [2048] * 63, {"tokens": [512] + [1] * 63}),
    ("2000 new with 200 x 700", [2000] + [700] * 200, {"tokens": [2000] + [1] * 200}),
]
PREFILL: list[Case] = [
    *PROMPTS,
    *(even(1, 32768, f"{tokens} new", tokens=tokens) for tokens in (64, 512)),
    MIXED[0],
]
_UNEVEN = [3100, 47, 900, 1500, 333, 20, 2222]
OTHER_PROMPTS: list[Case] = [
    even(3, 3000, "head size 64", tokens=3000, head_dim=64),
    even(2, 3000, "head size 256", tokens=3000, heads=16, head_dim=256),
    even(1, 5000, "head sizes 192 and 128", tokens=5000, kv_heads=32, head_dim=192, value_dim=128),
    even(1, 3000, "head size 512", tokens=3000, heads=8, kv_heads=2, head_dim=512),
    even(5, 1111, "group 7", tokens=1111, heads=28, kv_heads=4),
    even(64, 300, tokens=300),
    even(24, 9000, "40 new", tokens=40),
    even(1, 2000, "50 new", tokens=50),
    ("7 prompts of 20 to 3100", _UNEVEN, {"tokens": _UNEVEN}),
    MIXED[1],
]
# On both sides of each place where the number of query tiles or of waves changes.
_NEW_TOKENS = (
    1,
    4,
    8,
    16,
    17,
    32,
    33,
    48,
    64,
    65,
    96,
    129,
    192,
    257,
    320,
    385,
    512,
    513,
    640,
    769,
    1024,
)
CHUNKS: list[Case] = [(str(tokens), [32768], {"tokens": tokens}) for tokens in _NEW_TOKENS]
SHARED: list[Case] = [
    (
        f"{groups} x {rows} rows share {prefix}, own 256",
        [prefix + 256] * (groups * rows),
        {"groups": groups, "prefix": prefix},
    )
    for groups, rows, prefix in ((1, 64, 8192), (16, 8, 2048))
]
TREES = [
    even(rows, length, f"{tokens} new", tokens=tokens)
    for rows, length, tokens in ((1, 32768, 32), (16, 4096, 32), (16, 4096, 8))
]


def sdpa_flash(inputs: PagedInputs) -> Any:
    """Not paged: it gets contiguous copies of the keys and values."""
    query, *caches, table, _ = inputs.tensors
    dense = [
        tensor.transpose(1, 2)
        for tensor in (query, *(cache[table].flatten(1, 2) for cache in caches))
    ]

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                dense[0], dense[1], dense[2], is_causal=True, enable_gqa=True
            )
        return out.transpose(1, 2)

    return call


def tables(with_vllm: bool) -> Tables:
    mine: Contenders = {"ours": ours}
    with_fa3: Contenders = {**mine, "fa3": vllm_peers.FLASH_ATTENTION_3} if with_vllm else mine
    fp8 = {"cache_dtype": torch.float8_e4m3fn}
    return {
        "prefill": (PREFILL, with_fa3, {}),
        "prefill-pages-1": (PREFILL, mine, {"page_size": 1}),
        "prefill-pages-64": (PREFILL, with_fa3, {"page_size": 64}),
        "prefill-pages-256": (PREFILL, with_fa3, {"page_size": 256}),
        "prefill-fp8": (PREFILL, mine, fp8),
        "prefill-fp8-dots": (PREFILL, with_fa3, {**fp8, "fp8_query": True}),
        "no-limit": (MIXED, {**with_fa3, "ours": functools.partial(ours, max_query_len=None)}, {}),
        "other-prompts": (OTHER_PROMPTS, with_fa3, {}),
        "chunks": (CHUNKS, with_fa3, {}),
        "plain-prompts": (PROMPTS, {**mine, "sdpa-flash": sdpa_flash}, {"family": "prompt"}),
        "shared-prefix": (
            SHARED,
            {**with_fa3, "unshared": functools.partial(ours, shared_prefix=None)},
            {},
        ),
        "trees": (
            TREES,
            {**mine, "causal": functools.partial(ours, tree_mask=None)},
            {"tree": True},
        ),
    }


if __name__ == "__main__":
    run(__doc__, tables, measure)
