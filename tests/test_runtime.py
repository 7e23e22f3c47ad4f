"""The helpers that all packages share, through one of them."""

import dataclasses
import gc
import itertools
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_testing import assert_same_bits
from mla_fp8_pack import pack_query, reference
from mla_fp8_pack._runtime import planning
from mla_fp8_pack._runtime.call import Declaration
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


def test_quick_test_never_takes_one_layout_for_another(device):
    pool = torch.randn(2, 4, 4, 48, device=device).half()
    base, shifted, further = (pool[0, ..., start : start + 32] for start in (0, 1, 8))
    tensors = [base, shifted, further, base.clone(), base.transpose(0, 1), base[:2], base[:, :2]]
    tensors += [base[:0], base.bfloat16(), pool[1, ..., :32]]
    for first, second in itertools.permutations(tensors, 2):
        for nope in (first, first, first, second):
            rope = nope[..., :16] if nope is base else -nope[..., :16]
            assert_same_bits(pack_query(nope, rope), reference.pack_query(nope, rope))


def test_calls_follow_a_tensor_that_changes_in_place(device):
    nope, rope = torch.randn(2, 8, 8, 32, device=device).half()
    for step in range(12):
        if step % 4 == 3:
            nope.transpose_(0, 1)
        assert_same_bits(pack_query(nope, rope), reference.pack_query(nope, rope))
    nope.requires_grad_()
    with torch.no_grad():
        for _ in range(3):
            pack_query(nope, rope)
    with pytest.raises(ValueError, match="q_nope requires a gradient"):
        pack_query(nope, rope)


@pytest.mark.host
def test_full_cache_evicts_its_oldest_layouts():
    nope, rope = torch.zeros(2, planning.MOST_LAYOUTS + 10, 1, 0).half()

    def is_cached(tokens):
        before = planning.layout_for.cache_info().hits
        pack_query(nope[:tokens], rope[:tokens])
        return planning.layout_for.cache_info().hits > before

    assert not any(map(is_cached, range(len(nope))))
    assert [is_cached(tokens) for tokens in (len(nope) - 20, 20, 5)] == [True, True, False]


@pytest.mark.host
def test_schema_follows_from_the_declaration():
    schema = str(torch.ops.mla_fp8_pack.pack_query.default._schema)
    assert schema.partition("(")[2] == (
        "Tensor q_nope, Tensor q_pe, Tensor(out!) out, Tensor? scale_inv, float k_factor, "
        "ScalarType fp8_dtype) -> ()"
    )
    with pytest.raises(TypeError, match="sizes is a list"):
        Declaration(dataclasses.make_dataclass("Call", [("sizes", list[int])]))


@pytest.mark.host
def test_one_switch_turns_off_every_private_call(run, pytestconfig):
    script = """
import torch
from mla_fp8_pack._runtime import internals
module, hook = torch.nn.Linear(1, 1), lambda *_: None
module.register_forward_hook(hook)
assert internals.forward_hooks(module) == [hook] and internals.forward_hooks(None) == []
assert len(internals.own_parameters(module)) == 2
assert not internals.layout_test([module.bias])(module.bias)
assert internals.direct_launch(object()) is None and internals.allocate_raw is None
assert internals.bump_versions is torch.autograd.graph.increment_version
"""
    source = pytestconfig.rootpath / "packages/mla-fp8-pack/src"
    run("python", "-c", script, DECODE_KERNELS_PUBLIC_API="1", PYTHONPATH=str(source))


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


def test_kinds_that_take_turns_stay_on_the_quick_path(device):
    nope, rope = torch.randn(2, 3, 2, 32, device=device).half()
    scales = [None, torch.full((), 0.5, device=device)]

    def searches():
        for scale in scales:
            given = {} if scale is None else {"scale_inv": scale}
            expected = reference.pack_query(nope, rope, **given)
            assert_same_bits(pack_query(nope, rope, **given), expected)
        return sum(planning.kind_for.cache_info()[:2])

    assert searches() == searches()
