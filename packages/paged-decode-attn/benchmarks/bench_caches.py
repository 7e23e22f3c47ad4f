"""The 4-bit cache beside our own FP8 and bf16 ones."""

import torch

from bench_paged import LARGE
from bench_prompts import PREFILL
from paged_cases import even, measure, ours
from runner import Tables, run

CACHES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "nvfp4": torch.uint8}
DECODE = [
    *LARGE,
    even(64, 4096, "head size 64", head_dim=64),
    even(64, 4096, "head size 256", heads=16, kv_heads=4, head_dim=256),
    even(64, 4096, "4 new", tokens=4),
]


def tables(with_vllm: bool) -> Tables:
    kinds = ("decode", DECODE, ("fp8", "nvfp4")), ("prompts", PREFILL, ("bf16", "nvfp4"))
    return {
        f"{kind}-{cache}": (cases, {"ours": ours}, {"cache_dtype": CACHES[cache]})
        for kind, cases, caches in kinds
        for cache in caches
    }


if __name__ == "__main__":
    run(__doc__, tables, measure)
