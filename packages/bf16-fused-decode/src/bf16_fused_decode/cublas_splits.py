"""Find by experiment into how many chunks cuBLAS cuts a linear layer's sum."""

import functools

import torch

from ._cancelling import cancel_along, seeded_normal
from ._linear_op import joint_linear
from ._runtime.integers import ceil_div

Tensor = torch.Tensor
_MOST_SPLITS = 32
_ORDINARY_OUTPUTS = 1 << 14  # compared after a match, to check the roundings as well as the order


def find_splits(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> int | None:
    """The `splits` with which `linear` gives `F.linear`'s bits for such shapes, or None.

    The first call for a shape makes a weight of that size, and syncs. CPU tensors give 1.
    """
    if not states.is_cuda or states.numel() == 0 or weight.numel() == 0:
        return 1
    biased = bias is not None
    return _search(states.shape, len(weight), biased, states.dtype, states.device, blas_settings())


def blas_settings() -> tuple[object, ...]:
    """The switches that change which kernels cuBLAS picks."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.backends.cuda.preferred_blas_library(),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction_split_k,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction_split_k,
        matmul.allow_fp16_accumulation,
        matmul.fp32_precision,
    )


@functools.cache
def _search(
    shape: torch.Size, width: int, biased: bool, dtype: torch.dtype, device: torch.device, _: object
) -> int | None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"linear met states of shape {list(shape)} for the first time while a CUDA graph was "
            "being captured; expected one call before the capture, or an explicit `splits`"
        )
    normal, depth = seeded_normal(dtype, device), shape[-1]
    weight, cancelling = normal(width, depth), normal(shape)
    cancel_along(-1, cancelling, weight)
    bias = normal(width) if biased else None
    trials = [(cancelling, None if bias is None else bias * 1e-4)]
    repeats = min(ceil_div(_ORDINARY_OUTPUTS, width * shape[:-1].numel()), 16)
    trials += [(normal(shape), bias) for _ in range(repeats)]

    with torch.autocast("cuda", enabled=False):
        expected = [torch.nn.functional.linear(states, weight, bias) for states, bias in trials]
    chunks = {ceil_div(depth, 64 * splits): splits for splits in range(_MOST_SPLITS, 0, -1)}
    for splits in sorted(chunks.values()):
        if all(
            torch.equal(joint_linear(states, [weight], [bias], [splits]), result)
            for (states, bias), result in zip(trials, expected, strict=True)
        ):
            return splits
    return None
