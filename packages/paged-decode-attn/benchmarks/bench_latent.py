"""MLA, dense and sparse, beside FlashAttention-3 and FlashMLA, where they are to be had."""

import functools
import random
from typing import Any

import torch

import paged_decode_attn
import vllm_peers
from kernel_testing.bench import Benchmark
from kernel_testing.inputs.latent import latent_tensors, make_latent_inputs, random_selection
from kernel_testing.inputs.paged import PagedInputs, assert_attention_close
from paged_decode_attn import reference
from runner import Contenders, Tables, run

Case = tuple[str, list[int], dict[str, Any]]
ROW_BYTES = {"16-bit": 1152, "e4m3": 576, "tiled": 656}
SIZES, TOPK = ((1, 32768), (32, 4096), (128, 8192)), 2048


def even(rows: int, length: int, heads: int, tokens: int = 1) -> Case:
    label = f"{rows} x {length}, {heads} heads" + f", {tokens} new" * (tokens > 1)
    return label, [length] * rows, {"heads": heads, "tokens": tokens}


def uneven(rows: int, longest: int, heads: int) -> Case:
    lengths = random.Random(rows).sample(range(1, longest), rows)
    return f"{rows} rows up to {longest}, {heads} heads", lengths, {"heads": heads, "tokens": 1}


DENSE = [even(*size, heads, new) for heads in (16, 64, 128) for new in (1, 2) for size in SIZES]
OTHERS = [
    *(even(*size, heads) for heads in (20, 32, 96) for size in ((3, 9001), (50, 5555))),
    *(uneven(*size, heads) for heads in (16, 64, 128) for size in ((24, 20000), (200, 6000))),
    even(1, 16384, 16, 512),
]
QUANTISED = [even(*size, heads) for heads in (16, 32, 64, 128) for size in SIZES]
SPARSE: list[Case] = [
    (f"{tokens} tokens, {heads} heads", [8192] * tokens, {"heads": heads, "topk": TOPK})
    for heads in (64, 128)
    for tokens in (1, 32, 128)
]


def attend(ops: Any, inputs: PagedInputs, sparse: bool, **more: Any) -> Any:
    query, cache, table, lengths = latent_tensors(inputs)
    if sparse:
        return ops.sparse_mla_attention(query, cache, table, **inputs.options, **more)
    return ops.mla_attention(query, cache, table, lengths, **inputs.options, **more)


def ours(inputs: PagedInputs, sparse: bool = False, **options: Any) -> Any:
    out = inputs.query.new_empty(*inputs.query.shape[:-1], 512)
    return functools.partial(attend, paged_decode_attn, inputs, sparse, out=out, **options)


def measure(
    benchmark: Benchmark, table: str, case: Case, contenders: Contenders, storage: str = "16-bit"
) -> None:
    label, lengths, shape = case[0], case[1], dict(case[2])
    topk, exact = shape.pop("topk", None), list[torch.Tensor]()
    rows = sorted({0, len(lengths) // 3, len(lengths) // 2, len(lengths) - 1})

    def make() -> PagedInputs:
        inputs = make_latent_inputs(lengths, "cuda", storage=storage, poison=False, **shape)
        if topk:
            inputs.block_table = random_selection(inputs, topk)
        return inputs

    def check(name: str, inputs: PagedInputs, result: torch.Tensor) -> float:
        """The relative error against float64, on at most four rows."""
        if not exact:
            query, keys, values, table, lengths = inputs.tensors
            some = PagedInputs(
                query[rows].double(), keys, values, table[rows], lengths[rows], inputs.options
            )
            exact.append(attend(reference, some, bool(topk)))
        assert_attention_close(result[rows], exact[0])
        return float((result[rows] - exact[0]).norm() / exact[0].norm())

    keys = topk * len(lengths) if topk else sum(lengths)
    benchmark.measure(table, label, keys * ROW_BYTES[storage], make, contenders, check)


def tables(with_vllm: bool) -> Tables:
    mine: Contenders = {"ours": ours}
    dense, sparse = dict(mine), dict[str, Any](ours=functools.partial(ours, sparse=True))
    if with_vllm:
        dense.update(fa3=vllm_peers.FLASH_ATTENTION_3, flashmla=vllm_peers.flash_mla)
        sparse.update(flashmla=vllm_peers.flash_mla_sparse)
    return {
        "dense": (DENSE, dense, {}),
        "other-shapes": (OTHERS, dense, {}),
        "sparse": (SPARSE, sparse, {"storage": "tiled"}),
        **{storage: (QUANTISED, mine, {"storage": storage}) for storage in ROW_BYTES},
        "plain": (QUANTISED[1::3], mine, {"family": "split"}),
    }


if __name__ == "__main__":
    run(__doc__, tables, measure)
