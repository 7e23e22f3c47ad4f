"""The helpers that all packages share, through one of them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mla_fp8_pack._runtime.overlap import overlaps_itself, views_overlap
from mla_fp8_pack._runtime.spec import Spec

pytestmark = pytest.mark.host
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


@settings(max_examples=500)
@given(SPECS, SPECS, st.integers(-60, 60))
def test_overlap_agrees_with_listing_every_byte(first, second, distance):
    own = bytes_of(first)
    assert views_overlap(first, second, distance) == bool(
        set(own) & set(bytes_of(second, distance))
    )
    assert overlaps_itself(first) or len(set(own)) == len(own)


def test_interpreter_that_was_not_mended_is_announced(run, pytestconfig):
    script = "import torch, mla_fp8_pack as m; x = torch.ones(1, 1, 8).half(); m.pack_query(x, x)"
    source = pytestconfig.rootpath / "packages/mla-fp8-pack/src"
    assert (
        "use_interpreter()"
        in run("python", "-c", script, TRITON_INTERPRET="1", PYTHONPATH=str(source)).stderr
    )
