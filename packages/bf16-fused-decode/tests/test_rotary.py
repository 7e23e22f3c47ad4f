import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bf16_fused_decode import reference, rotary_pair
from kernel_testing import assert_same_bits


@given(
    rows=st.integers(1, 3),
    tokens=st.integers(1, 3),
    dims=st.sampled_from([(128, 128), (96, 48), (10, 2)]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    position_axes=st.integers(0, 2),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_equal_bits(device, rows, tokens, dims, dtype, position_axes, flags):
    (dim, rotated), (interleaved, with_key, fp32_tables) = dims, flags
    projected = torch.randn(rows, tokens, 11, dim, device=device).to(dtype).transpose(1, 2)
    projected[0, 0] = 0
    query, key = projected[:, :9], projected[:, 9:] if with_key else None
    cos, sin = torch.randn(2, 50, rotated, device=device).to(
        torch.float32 if fp32_tables else dtype
    )
    position = torch.randint(50, (rows, tokens)[:position_axes], device=device)
    actual = rotary_pair(query, key, position, cos, sin, interleaved=interleaved)
    expected = reference.rotary_pair(query, key, position, cos, sin, interleaved=interleaved)
    assert_same_bits(actual[0], expected[0])
    if with_key:
        assert_same_bits(actual[1], expected[1])
    else:
        assert actual[1] is None


@pytest.mark.parametrize(
    ("interleaved", "turned"), [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])]
)
def test_quarter_turn(device, interleaved, turned):
    query = torch.arange(1, 6, device=device).bfloat16().view(1, 1, 1, 5)
    cos = torch.zeros(1, 4, device=device).bfloat16()
    position = torch.zeros(1, dtype=torch.int32, device=device)
    result, _ = rotary_pair(query, None, position, cos, cos + 1, interleaved=interleaved)
    assert result.flatten().tolist() == turned


@pytest.mark.parametrize("bad", [-1, 50, 2**40])
def test_bad_position_gives_nan_in_its_row_alone(device, bad):
    query, key = torch.randn(2, 2, 2, 1, 64, device=device).bfloat16()
    cos, sin = torch.randn(2, 50, 32, device=device).bfloat16()
    position = torch.tensor([bad, 49], device=device)
    expected = reference.rotary_pair(query, key, position, cos, sin)
    for actual, wanted in zip(rotary_pair(query, key, position, cos, sin), expected, strict=True):
        assert actual[0].isnan().all()
        assert_same_bits(actual, wanted, any_nan=True)
