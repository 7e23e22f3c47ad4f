"""`find_splits`."""

import torch

from ._orders.cublas import find_order

Tensor = torch.Tensor


def find_splits(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> int | None:
    """The `splits` with which `linear` gives `F.linear`'s bits for tensors that lie as these do.

    None if no number does. The first call for a layout makes tensors of that size, and syncs. CPU
    tensors give 1.
    """
    order = find_order(states, weight, bias)
    return order.splits if order and not order.late_bias else None
