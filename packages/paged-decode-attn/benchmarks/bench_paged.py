"""Paged decode beside FlashAttention-3 and FlashInfer, where they are to be had."""

import functools
from typing import Any

import torch

import flashinfer_peers
import vllm_peers
from kernel_testing.bench import Contender
from kernel_testing.inputs.paged import PagedInputs
from paged_cases import even, measure, ours
from runner import Contenders, Tables, run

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
RAGGED = [*(MAIN[index] for index in (0, 4, 6, 7, 10)), even(256, 128), even(25600, 128)]


def as_ragged(inputs: PagedInputs, **options: Any) -> Any:
    bounds = torch.arange(len(inputs.query) + 1, device="cuda").int()
    return ours(inputs, cu_seqlens_q=bounds, **options)


def after_plain_kernel(contender: Contender | list[Contender]) -> Any:
    """An ordinary kernel before each call, included in the time, so that calls cannot overlap."""
    if isinstance(contender, list):
        return [after_plain_kernel(setting) for setting in contender]

    def build(inputs: PagedInputs) -> Any:
        call, counter = contender(inputs), torch.zeros(1, device="cuda")
        return lambda: (counter.add_(1), call())[1]

    return build


def tables(with_vllm: bool) -> Tables:
    mine: Contenders = {"ours": ours}
    with_fa3: Contenders = {**mine, "fa3": vllm_peers.FLASH_ATTENTION_3} if with_vllm else mine
    everyone: Contenders = {**with_fa3, **flashinfer_peers.PEERS}
    separated = {name: after_plain_kernel(contender) for name, contender in everyone.items()}
    return {
        "decode": (MAIN, everyone, {}),
        "other-shapes": (OTHER_SHAPES, everyone, {}),
        "separated": ([MAIN[index] for index in (0, 1, 4, 6, 7)], separated, {}),
        "fp8": (LARGE, mine, {"cache_dtype": torch.float8_e4m3fn}),
        "four-tokens": (LARGE, mine, {"tokens": 4}),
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
