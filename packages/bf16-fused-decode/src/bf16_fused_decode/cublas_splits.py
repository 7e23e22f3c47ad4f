"""Find by experiment into how many chunks cuBLAS cuts a linear layer's sum."""

import functools

import torch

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
    matmul = torch.backends.cuda.matmul
    settings = (
        torch.backends.cuda.preferred_blas_library(),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
    )
    return _search(states.shape, len(weight), bias is not None, states.dtype, states.device, settings)


@functools.cache
def _search(
    shape: torch.Size, width: int, biased: bool, dtype: torch.dtype, device: torch.device, _: object
) -> int | None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"linear met states of shape {list(shape)} for the first time while a CUDA graph was "
            "being captured; expected one call before the capture, or an explicit `splits`"
        )
    generator = torch.Generator(device).manual_seed(0)  # the user's random state stays as it is
    normal = functools.partial(torch.randn, generator=generator, dtype=dtype, device=device)
    depth, half = shape[-1], shape[-1] // 2
    # Each product has a twin of opposite sign, so the exact sum is zero and what remains is the
    # rounding error, which differs with any change of order.
    twins = half + torch.randperm(half, generator=generator, device=device)
    weight, cancelling = normal(width, depth), normal(shape)
    weight[:, twins] = -weight[:, :half]
    cancelling[..., twins] = cancelling[..., :half].clone()
    cancelling[..., 2 * half :] = 0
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
