"""Host microseconds of an eager call that repeats, and of one whose batch size is new."""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from kernel_testing.bench import host_time_us, report
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import append_kv, paged_decode_attention

MOST_TOKENS = 1100
CALLS_TIMED = 100  # by `host_time_us`
Call = Callable[[], object]


def cases() -> dict[str, Callable[[int], Call]]:
    """For each case, a call for a number of tokens."""
    query, keys, values, table, lengths = make_paged_inputs([64] * MOST_TOKENS, "cuda").tensors
    out, new = torch.empty_like(query), query[:, :8]
    counting = torch.arange(MOST_TOKENS + 1, device="cuda")
    bounds = 2 * counting

    def attend(tokens: int, rows: int, **options: object) -> Call:
        tensors = (query[:tokens], keys, values, table[:rows], lengths[:rows])
        return functools.partial(paged_decode_attention, *tensors, out=out[:tokens], **options)

    return {
        "decode": lambda n: attend(n, n),
        "mixed batch": lambda n: attend(n, n // 2, cu_seqlens_q=bounds[: n // 2 + 1]),
        "append_kv": lambda n: functools.partial(
            append_kv, new[:n], new[:n], keys, values, counting[:n]
        ),
    }


def measure(make: Callable[[int], Call]) -> dict[str, float]:
    for tokens in (20, 40, 80, MOST_TOKENS):  # compile each variant
        make(tokens)()
    unseen = iter([make(tokens) for tokens in range(100, MOST_TOKENS)])
    rounds = [
        (host_time_us(make(80)), host_time_us(lambda: next(unseen)()))
        for _ in range((MOST_TOKENS - 100) // CALLS_TIMED)
    ]
    repeated, new = map(statistics.median, zip(*rounds, strict=True))
    return {"repeated": repeated, "new": new}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    report(({"label": label, **measure(make)} for label, make in cases().items()), options.output)


if __name__ == "__main__":
    main()
