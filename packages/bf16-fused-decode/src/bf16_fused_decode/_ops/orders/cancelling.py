"""Test data on which any change in a sum's order changes the result."""

import functools
from collections.abc import Callable

import torch


def seeded_normal(dtype: torch.dtype, device: torch.device) -> Callable[..., torch.Tensor]:
    """`randn` from a generator of its own, which leaves the user's random state as it is."""
    generator = torch.Generator(device).manual_seed(0)
    return functools.partial(torch.randn, generator=generator, dtype=dtype, device=device)


def cancel_along(axis: int, repeated: torch.Tensor, negated: torch.Tensor) -> None:
    """Give each product along `axis` a twin of opposite sign, at a random place.

    The exact sum is then zero, and what a kernel returns is nothing but its rounding error.
    """
    half = repeated.shape[axis] // 2
    twins = half + torch.randperm(half, generator=torch.Generator().manual_seed(0), device="cpu")
    for tensor, sign in ((repeated, 1), (negated, -1)):
        tensor.index_copy_(axis, twins.to(tensor.device), tensor.narrow(axis, 0, half) * sign)
    negated.narrow(axis, 2 * half, negated.shape[axis] % 2).zero_()
