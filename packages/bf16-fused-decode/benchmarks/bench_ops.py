"""The exact ops beside eager PyTorch and PyTorch's fast ways. The error is the share of differing bits."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import bf16_fused_decode as ours
from bf16_fused_decode import reference
from kernel_testing import share_differing
from kernel_testing.bench import Benchmark, argument_parser

LINEARS = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336), (2048, 2048), (2048, 8192)]


def normal(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]


def measure(
    benchmark: Benchmark,
    table: str,
    label: str,
    shapes: list[tuple[int, ...]],
    **ops: Callable[..., Any],
) -> None:
    def check(name: str, inputs: list[torch.Tensor], result: torch.Tensor) -> float:
        expected = ops["eager"](*inputs)
        torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)
        return share_differing(result, expected)

    def contender(op: Callable[..., Any], inputs: list[torch.Tensor]) -> Any:
        return functools.partial(op, *inputs)

    size = sum(2 * torch.Size(shape).numel() for shape in shapes)
    contenders = {name: functools.partial(contender, op) for name, op in ops.items()}
    benchmark.measure(table, label, size, lambda: normal(*shapes), contenders, check)


def main() -> None:
    options = argument_parser(__doc__, ["rmsnorm", "attention", "linear"]).parse_args()
    benchmark = Benchmark(options.output)
    if "rmsnorm" in options.tables:
        eager = functools.partial(reference.rmsnorm, eps=1e-5)
        measure(
            benchmark, "rmsnorm", "1 x 4096", [(1, 4096), (4096,)],
            ours=functools.partial(ours.rmsnorm, eps=1e-5), eager=eager, compiled=torch.compile(eager),
        )  # fmt: skip
    if "attention" in options.tables:
        sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
        for length in (128, 256, 512, 1024, 2048, 4096, 8192, 32768):
            cache = (1, 8, length, 128)
            measure(
                benchmark, "attention", f"L = {length}", [(1, 32, 1, 128), cache, cache],
                ours=ours.decode_attention, eager=reference.decode_attention, sdpa=sdpa,
            )  # fmt: skip
    if "linear" in options.tables:
        for width, depth in LINEARS:
            measure(
                benchmark, "linear", f"{width} x {depth}", [(1, depth), (width, depth)],
                ours=ours.linear, eager=reference.linear,
            )  # fmt: skip


if __name__ == "__main__":
    main()
