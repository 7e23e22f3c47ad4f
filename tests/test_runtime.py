"""The helpers that all packages share, through one of them."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_testing import assert_same_bits
from mla_fp8_pack import pack_query, reference
from mla_fp8_pack._runtime import layouts
from mla_fp8_pack._runtime.overlap import overlaps_itself, views_overlap
from mla_fp8_pack._runtime.spec import Spec

AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=3)
SPECS = st.builds(
    lambda axes, dtype: Spec("view", *zip(*axes, strict=True), dtype),
    AXES,
    st.sampled_from([torch.uint8, torch.float32]),
)


def bytes_of(spec, start=0):
    size = spec.dtype.itemsize
    view = torch.arange(1000).as_strided(
        (*spec.shape, size), (*(size * step for step in spec.strides), 1)
    )
    return (view + start).flatten().tolist()


@pytest.mark.host
@settings(max_examples=500)
@given(SPECS, SPECS, st.integers(-60, 60))
def test_overlap_agrees_with_listing_every_byte(first, second, distance):
    own = bytes_of(first)
    assert views_overlap(first, second, distance) == bool(
        set(own) & set(bytes_of(second, distance))
    )
    assert overlaps_itself(first) or len(set(own)) == len(own)


@pytest.mark.skipif(not layouts._HAS_GUARDS, reason="this torch always takes the key")
def test_quick_layout_test_agrees_with_the_key(device):
    pool = torch.zeros(32, device=device)
    base, shifted, further = (pool[start : start + 16].view(4, 4) for start in (0, 1, 4))
    tensors = [base, shifted, further, base.clone(), base.T, base[:2], base[:, :2], base[None]]
    tensors += [base[:0], base.half(), base.int(), base.clone().requires_grad_(), base.cpu()]
    calls = [(pool, tensor, last) for tensor in tensors for last in (None, pool[:3])]
    for first in calls:
        test = layouts.LayoutTest(first, (0, 1))
        for second in calls:
            same = layouts.layout_key(first, (0, 1)) == layouts.layout_key(second, (0, 1))
            addresses = [tensor if tensor is None else tensor.data_ptr() for tensor in second]
            assert test.addresses((*second, 0.5)) == ([*addresses, 0.5] if same else None)
    assert layouts.LayoutTest((pool, base), ()).addresses((pool, "base")) is None


@pytest.mark.parametrize("guards", [False, True])
def test_calls_follow_a_tensor_that_changes_in_place(device, monkeypatch, guards):
    monkeypatch.setattr(layouts, "_HAS_GUARDS", layouts._HAS_GUARDS and guards)
    nope, rope = torch.randn(2, 8, 8, 32, device=device).half()
    for step in range(6):
        if step % 2:
            nope.transpose_(0, 1)
        assert_same_bits(pack_query(nope, rope), reference.pack_query(nope, rope))
    with pytest.raises(ValueError, match="q_nope requires a gradient"):
        pack_query(nope.requires_grad_(), rope)


def test_prepared_launch_keeps_no_tensor_alive(device):
    nope, rope = (torch.randn(3, 2, 32, device=device).half() for _ in range(2))
    out = pack_query(nope, rope)
    alive = [weakref.ref(tensor) for tensor in (nope, rope, out)]
    del nope, rope, out
    gc.collect()
    assert [tensor() for tensor in alive] == [None] * 3


@pytest.mark.host
def test_interpreter_that_was_not_mended_is_announced(run, pytestconfig):
    script = "import torch, mla_fp8_pack as m; x = torch.ones(1, 1, 8).half(); m.pack_query(x, x)"
    source = pytestconfig.rootpath / "packages/mla-fp8-pack/src"
    assert (
        "use_interpreter()"
        in run("python", "-c", script, TRITON_INTERPRET="1", PYTHONPATH=str(source)).stderr
    )
