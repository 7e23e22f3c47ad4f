import functools

import pytest
import torch

from kernel_testing import (
    Guarded,
    assert_close_to_float64,
    assert_same_bits,
    poisoned,
    share_differing,
)
from kernel_testing.bench import Benchmark, host_time_us, input_sets


def test_bit_comparison_says_where_and_by_how_much():
    expected = torch.ones(2, 3).bfloat16()
    actual = expected.clone()
    actual[1, 2] = 1 + 3 * 2**-7
    with pytest.raises(AssertionError, match=r"(?s)1 of 6 .* 3 ulp.*at \[1, 2\]: got 1.0234375"):
        assert_same_bits(actual, expected)
    assert share_differing(actual, expected) == 1 / 6
    with pytest.raises(AssertionError):
        assert_same_bits(torch.tensor([0.0]), torch.tensor([-0.0]))


@pytest.mark.parametrize(
    ("value", "close"), [(1.0, True), (1.01, False), (torch.nan, False), (torch.inf, False)]
)
def test_float64_comparison(value, close):
    compare = functools.partial(
        assert_close_to_float64, torch.tensor([value]).bfloat16(), torch.tensor([1.001]).double()
    )
    if close:
        compare(ulps=0.5)
    else:
        with pytest.raises(AssertionError, match="x the tolerance"):
            compare(ulps=0.5)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_poison_is_nan(dtype):
    assert poisoned((2, 3), dtype, "cpu").float().isnan().all()


@pytest.mark.parametrize("offset", [-1, 4, 12])
def test_guards_notice_a_stray_write(offset):
    guarded = Guarded((2, 4), torch.float16, "cpu", row_gap=2)
    guarded.tensor.zero_()
    guarded.assert_intact()
    guarded.tensor.as_strided((1,), (1,), guarded.tensor.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match=rf"offsets \[{offset}\]"):
        guarded.assert_intact()


def test_inputs_rotate_past_the_l2():
    assert [input_sets(size) for size in (1000, 134e6, 1e9)] == [64, 3, 1]
    assert host_time_us(lambda: sum(range(10_000))) > host_time_us(lambda: None)


@pytest.mark.gpu
def test_a_wrong_peer_gets_no_time(tmp_path):
    def check(_, inputs, result):
        assert_same_bits(result, -inputs)
        return 0.0

    contenders = {"ours": lambda x: x.neg, "wrong": lambda x: x.abs}
    make = functools.partial(torch.randn, 2**22, device="cuda")
    row = Benchmark(tmp_path / "rows.json").measure("table", "row", 2**25, make, contenders, check)
    assert (list(row.device_us), list(row.failures)) == (["ours"], ["wrong"])
    assert torch.cuda.get_device_name() in (tmp_path / "rows.json").read_text()
