import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bf16_fused_decode import find_splits, gated_activation, linear
from bf16_fused_decode._linear_op import joint_linear
from bf16_fused_decode.activation import ACTIVATIONS
from kernel_testing import assert_close_to_float64, assert_same_bits
from kernel_testing.inputs.dense import normal


@given(
    rows=st.integers(1, 16),
    shape=st.sampled_from([(40, 1000), (3, 17)]),
    splits=st.integers(1, 20),
    biased=st.booleans(),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_rounds_the_exact_sum_once(device, rows, shape, splits, biased, dtype):
    states = normal(device, rows, 2, shape[1], dtype=dtype)[:, :1]
    weight, bias = normal(device, *shape, dtype=dtype), normal(device, shape[0], dtype=dtype)
    exact = states.double() @ weight.double().T + biased * bias.double()
    result = linear(states, weight, bias if biased else None, splits=splits)
    assert_close_to_float64(result, exact, ulps=0.5, atol=2e-4)


def test_chunks_are_added_in_order(device):
    weight = torch.zeros(1, 192, device=device).bfloat16()
    weight[0, [0, 64, 128]] = weight.new_tensor([1, 2**30, -(2**30)])
    states = torch.ones_like(weight)
    assert linear(states, weight, splits=3).item() == 0
    assert linear(states, weight.flip(1), splits=3).item() == 1


@pytest.mark.parametrize("biased", [False, True])
def test_joint_layers_equal_separate_ones(device, biased):
    states, splits = normal(device, 2, 1, 640), [2, 3, 1]
    weights = [normal(device, width, 640) for width in (40, 16, 24)]
    biases = [normal(device, len(weight)) if biased else None for weight in weights]
    parts = [
        linear(states, w, b, splits=s) for w, b, s in zip(weights, biases, splits, strict=True)
    ]
    assert_same_bits(joint_linear(states, weights, biases, splits), torch.cat(parts, -1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_layers_equal_separate_ops(device, activation):
    states, weights, biases = (
        normal(device, 3, 320) / 16,
        normal(device, 2, 40, 320),
        normal(device, 2, 40),
    )
    gate, up = (linear(states, w, b, splits=2) for w, b in zip(weights, biases, strict=True))
    expected = gated_activation(gate, up, activation=activation)
    assert_same_bits(joint_linear(states, weights, biases, [2, 2], activation), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4096), (1024, 4096), (2048, 8192), (896, 4864)])
@pytest.mark.parametrize(("rows", "biased"), [(1, False), (4, True), (16, False)])
def test_equal_to_cublas(device, shape, rows, biased):
    weight, bias = normal(device, *shape), normal(device, shape[0]) if biased else None
    for states in normal(device, 20, rows, 1, shape[1]):
        assert find_splits(states, weight, bias) is not None
        assert_same_bits(
            linear(states, weight, bias), torch.nn.functional.linear(states, weight, bias)
        )
