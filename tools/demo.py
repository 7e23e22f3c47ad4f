"""Run each package, check it against its reference, and print its time and bandwidth."""

import functools
import math
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch

import bf16_fused_decode
import mla_fp8_pack
import paged_decode_attn
from kernel_testing import assert_same_bits, share_differing
from kernel_testing.inputs.mla import MODELS, make_pack_inputs
from kernel_testing.inputs.paged import assert_attention_close, make_paged_inputs

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SHRINK = 1 if ON_GPU else 16
# A package, its op, a label, the bytes moved, a maker of arguments, and a check that gives a verdict.
Case = tuple[Any, str, str, int, Callable[[], Any], Callable[[Any, Any, Any], str]]


def near_float64(result: torch.Tensor, reference: Any, arguments: Any) -> str:
    assert_attention_close(result, reference(arguments[0].double(), *arguments[1:]))
    return "within rounding of float64"


def like_eager(result: torch.Tensor, reference: Any, arguments: Any) -> str:
    expected = reference(*arguments)
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.002)
    share = share_differing(result, expected)
    return f"{share:.2%} differ in the last bits" if share else "equal bits"


def same_bytes(results: Any, reference: Any, arguments: Any) -> str:
    for result, expected in zip(results, reference(*arguments), strict=True):
        assert_same_bits(result, expected)
    return "equal bytes"


def normal(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]


def cases() -> Iterator[Case]:
    length = 8192 // SHRINK
    cache, dims = (1, 8, length, 128), MODELS["DeepSeek V3"]._replace(heads=16)
    yield (
        paged_decode_attn, "paged_decode_attention", f"8 rows of {length} keys", 8 * length * 4096,
        lambda: make_paged_inputs([length] * 8, DEVICE).tensors, near_float64,
    )  # fmt: skip
    yield (
        bf16_fused_decode, "rmsnorm", "1 row of 4096", 3 * 2 * 4096,
        lambda: (*normal((1, 4096), (4096,)), 1e-5), like_eager,
    )  # fmt: skip
    yield (
        bf16_fused_decode, "decode_attention", f"1 row of {length} keys", 2 * 2 * math.prod(cache),
        lambda: normal((1, 32, 1, 128), cache, cache), like_eager,
    )  # fmt: skip
    yield (
        mla_fp8_pack, "mla_kv_pack_quantize_fp8", f"{length} tokens, 16 heads", length * (16 * 832 + 128),
        lambda: make_pack_inputs(length, dims, DEVICE), same_bytes,
    )  # fmt: skip


def microseconds(op: Any, make: Callable[[], Any], size: int) -> float:
    if not ON_GPU:
        return 1e6 * min(timeit.repeat(functools.partial(op, *make()), number=1, repeat=3))
    from kernel_testing.bench import graph_time_us, input_sets

    return graph_time_us([functools.partial(op, *make()) for _ in range(input_sets(size))])


def bandwidth(size: int, time_us: float) -> str:
    megabytes = size / time_us  # a second
    return f"{megabytes:.0f} MB/s" if megabytes < 10_000 else f"{megabytes / 1e3:.0f} GB/s"


def main() -> None:
    if ON_GPU:
        print(f"Running the Triton kernels on {torch.cuda.get_device_name()}.\n")
    else:
        print(
            "No GPU was found, so the PyTorch references ran: these times say nothing about the kernels.\n"
        )
    print(f"{'op':<26}{'shape':<24}{'time (us)':>10}{'bandwidth':>13}  check")
    for package, name, label, size, make, check in cases():
        op, arguments = getattr(package, name), make()
        verdict = check(op(*arguments), getattr(package.reference, name), arguments)
        time = microseconds(op, make, size)
        print(
            f"{name:<26}{label:<24}{time:>10.1f}{bandwidth(size, time):>13}  {verdict}", flush=True
        )


if __name__ == "__main__":
    main()
