import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bf16_fused_decode import find_splits, gated_activation, linear
from bf16_fused_decode._ops.activation import ACTIVATIONS
from bf16_fused_decode._ops.joint_linear import joint_linear
from bf16_fused_decode._ops.lora import add_low_rank
from bf16_fused_decode._ops.matmul import chained_matmul
from bf16_fused_decode._ops.orders.cancelling import cancel_along
from kernel_testing import assert_close_to_float64, assert_same_bits, capture, unusual_defaults
from kernel_testing.inputs.dense import normal


@given(
    rows=st.integers(1, 16) | st.integers(17, 128),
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


@pytest.mark.usefixtures("_chained_dots")
@pytest.mark.parametrize(("rows", "splits"), [(1, 1), (1, 2), (1, 7), (3, 3), (16, 4), (40, 2)])
def test_chunks_side_by_side_have_the_bits_of_separate_ones(device, rows, splits):
    states, weight = normal(device, rows, 4200), normal(device, 40, 4200)
    cancel_along(-1, states, weight)
    # A second layer with more chunks than fit side by side makes the first take turns too.
    in_turn = joint_linear(states, [weight, weight], [None, None], [splits, 32])[:, :40]
    assert_same_bits(linear(states, weight, splits=splits), in_turn)
    assert not torch.equal(linear(states, weight, splits=splits + 1), in_turn)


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


def test_a_layer_of_one_output_has_its_adapters_product(device):
    states, weight, down = normal(device, 3, 320), normal(device, 1, 320), normal(device, 8, 320)
    both = joint_linear(states, [weight], [None], [1], downs=[down])
    assert_same_bits(both[:, 1:], linear(states, down, splits=1))


def test_late_bias_is_added_to_the_rounded_product(device):
    states, weight, bias = normal(device, 3, 320), normal(device, 40, 320), normal(device, 40)
    late = joint_linear(states, [weight], [bias], [2], late_bias=True)
    assert_same_bits(late, linear(states, weight, splits=2) + bias)
    assert not torch.equal(late, linear(states, weight, bias, splits=2))


def shifted(tensor, elements):
    return tensor.new_empty(tensor.numel() + elements)[elements:].view_as(tensor).copy_(tensor)


VIEWS = {
    "last token": lambda x, w, b: (x[:, -1:], w, b),
    "last token, flat": lambda x, w, b: (x[:, -1], w, b),
    "two tokens": lambda x, w, b: (x[:, -2:], w, b),
    "transposed": lambda x, w, b: (x.transpose(0, 1), w, b),
    "expanded": lambda x, w, b: (x[:1, :1].expand(4, 1, -1), w, b),
    "odd row stride": lambda x, w, b: (torch.cat([x[:, 0], x[:, 0, :1]], 1)[:, :-1], w, b),
    "states off by 2 bytes": lambda x, w, b: (shifted(x, 1), w, b),
    "states off by 16 bytes": lambda x, w, b: (shifted(x, 8), w, b),
    "weight off by 8 bytes": lambda x, w, b: (x, shifted(w, 4), b),
    "weight off by 32 bytes": lambda x, w, b: (x, shifted(w, 16), b),
    "half of each weight row": lambda x, w, b: (x, w.repeat(1, 2)[:, : w.shape[1]], b),
    "bias off by 2 bytes": lambda x, w, b: (x, w, b if b is None else shifted(b, 1)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("trainable", [False, True])
@torch.no_grad()
def test_views_keep_cublas_bits(device, view, trainable):
    for width, depth, biased in ((1024, 4096, True), (2048, 2048, True), (1024, 4096, False)):
        whole = normal(device, 4, 3, depth), normal(device, width, depth)
        states, weight, bias = VIEWS[view](*whole, normal(device, width) if biased else None)
        weight = weight.detach().requires_grad_(trainable)
        expected = torch.nn.functional.linear(states, weight, bias)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same_bits(linear(states, weight, bias), expected)
            splits = find_splits(states, weight, bias)
            assert_same_bits(linear(states, weight, bias, splits=splits), expected)
        assert not (caught and view == "last token" and trainable), "a model's head runs our kernel"


@pytest.mark.gpu
def test_search_ignores_torchs_defaults_and_precedes_a_capture(device):
    states, weight = normal(device, 5, 2048), normal(device, 1536, 2048)
    with unusual_defaults():
        assert find_splits(states, weight) is not None
    graph, result = capture(lambda: linear(states, weight))
    graph.replay()
    assert_same_bits(result, torch.nn.functional.linear(states, weight))


@pytest.mark.usefixtures("_chained_dots")
@pytest.mark.parametrize(
    ("rows", "rank", "widths", "adapted", "activation"),
    [
        (1, 16, (72, 40, 40), (True, False, True), None),
        (19, 5, (48, 48), (True, True), "silu"),
        (3, 80, (40,), (True,), None),
        (2, 8, (40, 24, 24), (False, True, False), None),
    ],
)
def test_adapters_in_the_layers_launch_have_the_bits_of_separate_products(
    device, rows, rank, widths, adapted, activation
):
    states, expected, downs, ups = normal(device, rows, 200), [], [], []
    weights, biases = ([normal(device, n, *more) for n in widths] for more in ([200], []))
    for weight, bias, has_adapter in zip(weights, biases, adapted, strict=True):
        expected.append(chained_matmul(states, weight, bias, states.dtype))
        ups.append((normal(device, len(weight), rank) if has_adapter else None, 0.3))
        if has_adapter:
            downs.append(normal(device, rank, 200))
            low = chained_matmul(states, downs[-1], None, states.dtype)
            expected[-1] += chained_matmul(low, ups[-1][0], None, states.dtype) * 0.3
    products = joint_linear(states, weights, biases, [1] * len(widths), downs=downs)
    whole = (
        gated_activation(*expected, activation=activation) if activation else torch.cat(expected, 1)
    )
    assert_same_bits(add_low_rank(products, widths, ups, activation), whole)
