import contextlib

import pytest
import torch

from bf16_fused_decode import norm, reference
from bf16_fused_decode._invariant import linear, step
from bf16_fused_decode._step import cache_write, checked_ops, decoder, ops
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


def write_plainly(call):
    dim, rotated = call.keys.shape[3], call.cos.shape[2]

    def turned(states, gains, eps):
        heads = states.unflatten(2, (-1, dim))
        if gains is not None:
            heads = reference.rmsnorm(heads, gains, eps, style=call.norm_style)
        part, rest = heads[..., :rotated], heads[..., rotated:]
        swapped = torch.cat([-part[..., rotated // 2 :], part[..., : rotated // 2]], -1)
        part = part * call.cos[:, :, None] + swapped * call.sin[:, :, None]
        return torch.cat([part.to(heads.dtype), rest], -1)

    call.query_out.copy_(turned(call.query, call.query_gains, call.query_eps).flatten(2))
    rows, tokens = map(torch.arange, call.query.shape[:2])
    places = rows[:, None], slice(None), call.slot.reshape(-1, 1) + tokens
    call.keys[places] = turned(call.key, call.key_gains, call.key_eps)
    call.values[places] = call.value.unflatten(2, (-1, call.values.shape[3]))


@pytest.fixture
def _plain_norms_and_rotary(device, monkeypatch):
    """Their kernels have a program for each token, which is most of the interpreter's time."""
    if device.type == "cpu":
        monkeypatch.setattr(norm.norm_op, "run", norm._run_reference)
        monkeypatch.setattr(cache_write.cache_write_op, "run", write_plainly)


@pytest.fixture
def _plain_linears(device, monkeypatch):
    """For the invariant mode. In float64, the order of a sum does not show."""

    def product(states, weight, bias, dtype, _):
        return (states.double() @ weight.double().T + (0 if bias is None else bias)).to(dtype)

    def experts(_, module, *given):
        return module(*given)

    if device.type == "cpu":
        monkeypatch.setattr(linear, "_product", product)
        monkeypatch.setattr(step, "MOST_ROWS", 0)
        monkeypatch.setattr(step.InvariantOps, "mixture", experts)
        monkeypatch.setattr(step.InvariantOps, "activate", ops.EagerOps.activate)


@pytest.fixture
def _checked_anywhere(monkeypatch):
    monkeypatch.setattr(checked_ops, "checks_orders", lambda _: True)


@pytest.fixture
def _chained_dots(device):
    with chained_dots() if device.type == "cpu" else contextlib.nullcontext():
        yield


class RunsAtLaunch:
    """A graph's stand-in, for the interpreter."""

    def __init__(self, step):
        self._step, self._launched = step, False

    def launch(self):
        self.result, self._launched = self._step(), True

    def join(self):
        launched, self._launched = self._launched, False
        return launched


@pytest.fixture
def _graphs_anywhere(device, monkeypatch):
    """So that fused steps are launched ahead on a CPU too."""
    if device.type == "cpu":
        monkeypatch.setattr(
            decoder.Decoder,
            "capture",
            lambda self: setattr(self, "_recording", RunsAtLaunch(self._run)),
        )
