import pytest
import torch

from bf16_fused_decode import gated_activation, reference
from bf16_fused_decode._ops.activation import ACTIVATIONS
from kernel_testing import assert_close_to_float64, assert_same_bits, every_value, share_differing


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_gate_value(device, activation, dtype):
    joint = torch.randn(4, 2, 16384, device=device).clamp(-1, 1).to(dtype)
    gate, up = joint[:, 0].copy_(every_value(dtype, device).view(4, -1)), joint[:, 1]
    actual = gated_activation(gate, up, activation=activation)
    expected = reference.gated_activation(gate, up, activation=activation)
    if device.type == "cuda":
        assert_same_bits(actual, expected, any_nan=True)
    else:
        # The CPU's tanh differs in the last place, which 1 + tanh exposes far below zero.
        assert_close_to_float64(actual, expected.double(), ulps=2, atol=1e-6)
        assert share_differing(actual, expected) < 0.01
