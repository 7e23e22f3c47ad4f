"""A delta net's state in a cache of transformers."""

from typing import Any

import torch

Tensor = torch.Tensor


def states_in(cache: Any, index: int) -> tuple[Tensor, Tensor]:
    """The convolution's latest inputs, and the rule's memory."""
    layer = cache.layers[index]
    return layer.conv_states[0], layer.recurrent_states[0]


def set_states(cache: Any, index: int, recent: Tensor, memory: Tensor, columns: int) -> None:
    """Those after so many columns of the padded text."""
    cache.update_conv_state(recent, index, conv_kernel_size=recent.shape[2])
    cache.update_recurrent_state(memory, index)
    if hasattr(layer := cache.layers[index], "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(columns)
