"""`batch_invariant=True` beside our default mode, and FlashAttention-3 at its best and unsplit."""

import functools
from typing import Any

import bench_latent
import bench_paged
import bench_prompts
import paged_cases
import vllm_peers
from kernel_testing.bench import Benchmark
from runner import Contenders, Tables, run


def both_modes(ours: Any, **options: Any) -> Contenders:
    return {
        "ours": functools.partial(ours, **options, batch_invariant=True),
        "default": functools.partial(ours, **options),
    }


def tables(with_vllm: bool) -> Tables:
    peers: Contenders = {}
    if with_vllm:
        peers = {"fa3": vllm_peers.FLASH_ATTENTION_3, "fa3-1": vllm_peers.unsplit_flash_attention_3}
    paged, latent = {**both_modes(paged_cases.ours), **peers}, both_modes(bench_latent.ours)
    sparse = both_modes(bench_latent.ours, sparse=True)
    return {
        "decode": (bench_paged.MAIN, paged, {}),
        "prefill": (bench_prompts.PREFILL, paged, {}),
        "mla": (bench_latent.DENSE, {**latent, **peers}, {"storage": "16-bit"}),
        "sparse": (bench_latent.SPARSE, sparse, {"storage": "tiled"}),
    }


def measure(benchmark: Benchmark, *arguments: Any, **shape: Any) -> None:
    cases = bench_latent if "storage" in shape else paged_cases
    cases.measure(benchmark, *arguments, **shape)


if __name__ == "__main__":
    run(__doc__, tables, measure)
