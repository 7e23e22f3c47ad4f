import contextlib

import pytest
import torch

from bf16_fused_decode._step import checked_ops, ops
from kernel_testing import assert_close_to_float64, assert_same_bits, chained_dots, share_differing


@pytest.fixture(scope="session")
def assert_like_eager(device):
    """Equal bits where the order of each sum is known to be eager's; else a rare last bit.

    The orders are those of an H100's or H200's libraries. `known_order=False` marks a shape for
    which cuBLAS takes another kernel.
    """
    on_hopper = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)

    def compare(actual, expected, known_order=True):
        if on_hopper and known_order:
            assert_same_bits(actual, expected, any_nan=True)
            return
        # One flipped score or weight moves a whole head, by less than a last place of its size.
        size = expected.double().nan_to_num(posinf=0, neginf=0).abs().amax(-1, keepdim=True)
        atol = 2 * torch.finfo(actual.dtype).eps * size
        assert_close_to_float64(actual, expected.double(), atol=atol)
        # A missing rounding point changes a quarter of the outputs or more.
        assert share_differing(actual, expected) < 0.1

    return compare


@pytest.fixture
def _exact_ops(device, monkeypatch):
    """The interpreter's sums are numpy's, so tests of the loop run the step's eager twin there."""
    if device.type == "cpu":
        monkeypatch.setattr(checked_ops, "FusedOps", ops.EagerOps)


@pytest.fixture
def _checked_anywhere(monkeypatch):
    monkeypatch.setattr(checked_ops, "checks_orders", lambda _: True)


@pytest.fixture
def _chained_dots(device):
    with chained_dots() if device.type == "cpu" else contextlib.nullcontext():
        yield
