"""Paged attention beside FlashAttention-3 and FlashInfer, where they are to be had."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashinfer_peers
import vllm_peers
from kernel_testing.bench import Benchmark, Contender
from kernel_testing.inputs.paged import (
    PagedInputs,
    assert_attention_close,
    make_paged_inputs,
    random_tree,
    share_prefixes,
)
from paged_decode_attn import paged_decode_attention, reference
from runner import Contenders, Tables, run

Case = tuple[str, Sequence[int], dict[str, Any]]


def even(rows: int, length: int, note: str = "", **shape: Any) -> Case:
    return f"{rows} x {length}{note and ', '}{note}", [length] * rows, shape


MAIN = [
    *(even(1, length) for length in (1024, 8192, 32768, 131072)),
    *(even(*size) for size in ((8, 512), (8, 4096), (32, 1024), (64, 4096), (256, 1024))),
    ("64 rows of 128i - 37", [128 * row - 37 for row in range(1, 65)], {}),
    ("1 x 65536 with 63 x 256", [65536] + [256] * 63, {}),
    even(32, 4096, "heads 8 and 1", heads=8, kv_heads=1),
]
OTHER_SHAPES = [
    even(4, 3001, "group 1", heads=32, kv_heads=32),
    even(13, 2777, "group 7", heads=28, kv_heads=4),
    even(24, 1531, "group 16", heads=64, kv_heads=4),
    even(19, 1999, "head size 64", head_dim=64),
    even(5, 4099, "head size 256", heads=16, head_dim=256),
    even(3, 333),
    even(1, 1024, "wide table", table_width=8192),
    even(32, 1024, "wide table", table_width=8192),
]
LARGE = [MAIN[index] for index in (2, 3, 5, 6, 7, 8, 9, 10)]
PROMPTS = [even(rows, length, tokens=length) for rows, length in ((1, 1024), (1, 8192), (8, 2048))]
PREFILL: list[Case] = [
    *PROMPTS,
    *(even(1, 32768, f"{tokens} new", tokens=tokens) for tokens in (64, 512)),
    ("512 over 4096 with 63 x 2048", [4096] + [2048] * 63, {"tokens": [512] + [1] * 63}),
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
    ("2000 new with 200 x 700", [2000] + [700] * 200, {"tokens": [2000] + [1] * 200}),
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
RAGGED = [*(MAIN[index] for index in (0, 4, 6, 7, 10)), even(256, 128), even(25600, 128)]


def ours(inputs: PagedInputs, **options: Any) -> Any:
    """A ragged call gets `max_query_len`, as FlashAttention-3 does."""
    out = inputs.query.new_empty(*inputs.query.shape[:-1], inputs.value_cache.shape[3])
    if "cu_seqlens_q" in inputs.options:
        options["max_query_len"] = int(inputs.options["cu_seqlens_q"].diff().max())
    return functools.partial(
        paged_decode_attention, *inputs.tensors, out=out, **{**inputs.options, **options}
    )


def as_ragged(inputs: PagedInputs, **options: Any) -> Any:
    bounds = torch.arange(len(inputs.query) + 1, device="cuda").int()
    return ours(inputs, cu_seqlens_q=bounds, **options)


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


def after_plain_kernel(contender: Contender | list[Contender]) -> Any:
    """An ordinary kernel before each call, included in the time, so that calls cannot overlap."""
    if isinstance(contender, list):
        return [after_plain_kernel(setting) for setting in contender]

    def build(inputs: PagedInputs) -> Any:
        call, counter = contender(inputs), torch.zeros(1, device="cuda")
        return lambda: (counter.add_(1), call())[1]

    return build


def measure(
    benchmark: Benchmark, table: str, case: Case, contenders: Contenders, **more: Any
) -> None:
    label, lengths, shape = case
    shape = {"poison": False, **shape, **more}
    groups, prefix, tree = (shape.pop(name, None) for name in ("groups", "prefix", "tree"))
    one_key: dict[str, Any] = {**shape, "tokens": None}
    _, keys, values, *_ = make_paged_inputs([1], "cpu", **one_key).tensors
    key_bytes = keys[0, 0].nbytes + values[0, 0].nbytes
    rows = sorted({0, len(lengths) // 3, len(lengths) // 2, len(lengths) - 1})

    def make() -> PagedInputs:
        inputs = make_paged_inputs(lengths, "cuda", **shape)
        if groups:
            share_prefixes(
                inputs, range(0, len(lengths) + 1, len(lengths) // groups), [prefix] * groups
            )
        if tree:
            inputs.options["tree_mask"] = random_tree(shape["tokens"], "cuda")
        return inputs

    exact: dict[bool, Any] = {}

    def check(name: str, inputs: PagedInputs, result: torch.Tensor) -> float:
        """The relative error against float64, on at most four rows unless they are ragged."""
        query, keys, values, table, lengths = inputs.tensors
        some = slice(None) if "cu_seqlens_q" in inputs.options else rows
        if (causal := name == "causal") not in exact:
            options = {**inputs.options, "tree_mask": None} if causal else inputs.options
            exact[causal] = reference.paged_decode_attention(
                query[some].double(), keys, values, table[some], lengths[some], **options
            )
        assert_attention_close(result[some], exact[causal])
        return float((result[some] - exact[causal]).norm() / exact[causal].norm())

    distinct = sum(lengths) - (prefix * (len(lengths) - groups) if groups else 0)
    benchmark.measure(table, label, distinct * key_bytes, make, contenders, check)


def tables(with_vllm: bool) -> Tables:
    mine: Contenders = {"ours": ours}
    with_fa3: Contenders = {**mine, "fa3": vllm_peers.FLASH_ATTENTION_3} if with_vllm else mine
    everyone: Contenders = {**with_fa3, **flashinfer_peers.PEERS}
    separated = {name: after_plain_kernel(contender) for name, contender in everyone.items()}
    invariant: Contenders = {"ours": functools.partial(ours, batch_invariant=True)}
    return {
        "decode": (MAIN, everyone, {}),
        "other-shapes": (OTHER_SHAPES, everyone, {}),
        "separated": ([MAIN[index] for index in (0, 1, 4, 6, 7)], separated, {}),
        "fp8": (LARGE, mine, {"cache_dtype": torch.float8_e4m3fn}),
        "four-tokens": (LARGE, mine, {"tokens": 4}),
        "batch-invariant": (LARGE, invariant, {}),
        "prefill": (PREFILL, with_fa3, {}),
        "prefill-pages-1": (PREFILL, mine, {"page_size": 1}),
        "prefill-pages-256": (PREFILL, with_fa3, {"page_size": 256}),
        "prefill-fp8": (PREFILL, mine, {"cache_dtype": torch.float8_e4m3fn}),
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
        "ragged": (
            RAGGED,
            {
                **mine,
                "ragged": functools.partial(as_ragged, max_query_len=1),
                "no-limit": as_ragged,
            },
            {},
        ),
    }


if __name__ == "__main__":
    if not flashinfer_peers.PEERS:
        print("FlashInfer is not installed, so it is left out.")
    run(__doc__, tables, measure)
