import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bf16_fused_decode import add_rmsnorm, reference, rmsnorm
from bf16_fused_decode._ops.norm import STYLES, Norm, norm_op
from bf16_fused_decode._ops.orders.aten import mean_order
from kernel_testing import assert_same_bits, sparse_view


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("style", STYLES)
def test_styles(device, assert_like_eager, style, dtype):
    states, residual = torch.randn(2, 3, 1, 896, device=device).to(dtype)
    weight = torch.randn(896, device=device).to(dtype)
    expected = reference.rmsnorm(states, weight, 1e-5, style=style)
    assert_like_eager(rmsnorm(states, weight, 1e-5, style=style), expected)
    normed, total = add_rmsnorm(states, residual, weight, 1e-5, style=style)
    assert_same_bits(total, states + residual)
    assert_like_eager(normed, reference.rmsnorm(total, weight, 1e-5, style=style))


@given(
    leading=st.lists(st.integers(1, 3), max_size=3),
    size=st.sampled_from([1, 48, 128, 580]),
    seed=st.integers(0, 2**31),
)
def test_any_view(device, assert_like_eager, leading, size, seed):
    torch.manual_seed(seed)
    states = torch.randn(*leading, size + 16, device=device).bfloat16()[..., :size]
    states = states.permute(*reversed(range(len(leading))), -1)
    weight = torch.randn(size, device=device).bfloat16()
    assert_like_eager(rmsnorm(states, weight, 1e-6), reference.rmsnorm(states, weight, 1e-6))


def test_extreme_rows_stay_apart(device, assert_like_eager):
    states = torch.randn(5, 256, device=device)
    states *= torch.tensor([0, 1e-39, 1e30, torch.nan, 1], device=device)[:, None]
    states, weight = states.bfloat16(), torch.ones(256, device=device).bfloat16()
    assert_like_eager(rmsnorm(states, weight, 1e-6), reference.rmsnorm(states, weight, 1e-6))


def test_offsets_past_32_bits(device):
    states, weight = (
        torch.randn(3, 64, device=device).bfloat16(),
        torch.ones(64, device=device).bfloat16(),
    )
    assert_same_bits(
        rmsnorm(sparse_view(states, 2**30 + 64), weight, 1e-6), rmsnorm(states, weight, 1e-6)
    )


@pytest.mark.host
@pytest.mark.parametrize(
    ("rows", "size", "width"),
    [(1, 4096, 512), (2, 4096, 256), (8, 4096, 64), (16, 4096, 32), (1, 2048, 512), (32, 128, 32)],
)
def test_measured_thread_counts(rows, size, width):
    assert mean_order(rows, size) == (width, 1, True)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 96, 128, 576, 2048, 4096, 8192])
@pytest.mark.parametrize("rows", [1, 3, 8, 40])
def test_fp32_statistic_is_atens(device, rows, size):
    """A wrong order moves one bf16 output in a million, but every other fp32 statistic."""
    weight = torch.ones(size, device=device).bfloat16()
    for states in torch.randn(20, rows, size, device=device).bfloat16():
        unrounded = torch.empty(rows, size, device=device)
        norm_op.run(Norm(states=states, weight=weight, normed=unrounded, eps=1e-6, style="olmo"))
        assert_same_bits(unrounded, reference.rmsnorm(states.float(), weight, 1e-6, style="olmo"))
