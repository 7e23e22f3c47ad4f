"""Which family serves a row, with what tiling, and in how much scratch."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_testing import CARDS
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import paged_decode_attention
from paged_decode_attn._paged.call import Attention
from paged_decode_attn._paged.choice import choose, forced
from paged_decode_attn._paged.hopper import family as hopper
from paged_decode_attn._paged.order import in_one_order
from paged_decode_attn._paged.problem import describe
from paged_decode_attn._paged.schedule import SCRATCH_BYTES
from paged_decode_attn._runtime.hardware import Hardware
from paged_decode_attn._runtime.spec import Spec

HAS_GLUON = hopper._has_gluon.__wrapped__
H100 = Hardware(*CARDS[90])
SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 32}


def spec(name, *shape, dtype=torch.bfloat16):
    return Spec(name, shape, torch.empty(shape, device="meta").stride(), dtype, origin=name)


def call_of(rows, tokens, ragged, shape=(8, 4, 128, 128), width=64, fp8=False, invariant=False):
    """`tokens` is each row's count."""
    kv_heads, group, head_dim, value_dim = shape
    leading = (rows * tokens, kv_heads * group) if ragged else (rows, tokens, kv_heads * group)
    keys = spec("key_cache", 9, 16, kv_heads, head_dim)
    keys = keys._replace(dtype=torch.float8_e4m3fn) if fp8 else keys
    values = keys._replace(shape=(9, 16, kv_heads, value_dim))
    return Attention(
        query=spec("query", *leading, head_dim),
        key_cache=keys,
        value_cache=values,
        block_table=spec("block_table", rows, width),
        seq_lens=spec("seq_lens", rows),
        out=spec("out", *leading, value_dim),
        scale=1.0,
        cu_seqlens_q=spec("cu_seqlens_q", rows + 1) if ragged else None,
        batch_invariant=invariant,
    )


@pytest.fixture(autouse=True)
def _with_gluon(request, monkeypatch):
    if request.node.get_closest_marker("host"):
        monkeypatch.setattr(hopper, "_has_gluon", lambda: True)


def shares(tokens, ragged, rows=1, card=H100, most=0, **options):
    call = call_of(rows, tokens, ragged, **options)
    call.max_query_len = most
    return [
        (family.name, share.fewest) for family, _, share in choose(card, describe(card, call), call)
    ]


@pytest.mark.host
def test_rows_go_to_the_family_that_suits_them(monkeypatch):
    assert shares(16, ragged=False) == shares(16, ragged=True) == [("split", 1)]
    assert shares(17, ragged=False) == [("hopper", 17)]
    assert shares(1, ragged=True, rows=17) == [("split", 1), ("hopper", 17)]
    assert shares(1, ragged=True, rows=17, most=16) == [("split", 1)]
    assert shares(17, ragged=False, card=Hardware(*CARDS[80])) == [("prompt", 17)]
    monkeypatch.setattr(hopper, "_has_gluon", lambda: False)
    assert shares(17, ragged=True) == [("split", 1), ("prompt", 17)]


@pytest.mark.host
def test_an_unlisted_triton_warns_once_where_it_costs_speed(monkeypatch, recwarn):
    monkeypatch.setattr(hopper, "_has_gluon", functools.cache(HAS_GLUON))
    monkeypatch.setattr("triton.__version__", "4.0.0")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert shares(1, ragged=False) == [("split", 1)]
    assert shares(17, ragged=False, card=Hardware(*CARDS[80])) == [("prompt", 17)]
    assert not recwarn
    assert shares(17, ragged=False) == shares(99, ragged=False) == [("prompt", 17)]
    assert ["with 4.0.0, prompts and MLA take slower" in str(w.message) for w in recwarn] == [True]


@pytest.mark.host
def test_a_batch_that_looks_mixed_runs_in_one_kernel():
    assert shares(2, ragged=True, rows=64, most=65) == shares(17, ragged=True) == [("hopper", 1)]
    assert shares(17, ragged=True, invariant=True) == [("hopper", 1)]
    assert shares(2, ragged=True, rows=16) == [("hopper", 1)], "one row may have 17"
    assert shares(2, ragged=True, rows=15) == [("split", 1), ("hopper", 17)]


@pytest.mark.host
@pytest.mark.parametrize("family", ["split", "hopper", "prompt"])
def test_forced_family_takes_every_row_until_the_block_ends(family):
    with forced(family, keys=32):
        assert shares(1, ragged=False) == shares(1, ragged=True, rows=100) == [(family, 1)]
        call = call_of(1, 1, False)
        ((_, work, _),) = choose(H100, describe(H100, call), call)
        assert work.tiling.keys == 32
    assert len(shares(1, ragged=True, rows=100)) == 2


@pytest.mark.host
def test_latent_rows_stay_in_the_plain_family_only_in_fp8_and_one_query_tile():
    def latent(heads, tokens, ragged=False, **options):
        return shares(tokens, ragged, shape=(1, heads, 576, 512), **options)

    assert latent(16, 1, fp8=True) == latent(128, 1, card=Hardware(*CARDS[80])) == [("split", 1)]
    assert latent(16, 2, fp8=True) == [("latent-split", 2)]
    assert latent(16, 1) == latent(20, 1, fp8=True) == latent(128, 8) == [("latent-split", 1)]
    assert latent(128, 9) == [("latent-prompt", 9)]
    assert latent(16, 1, True, rows=9) == [("latent-split", 1), ("latent-prompt", 5)]
    assert latent(16, 1, True, rows=9, fp8=True)[:2] == [("split", 1), ("latent-split", 2)]


@pytest.mark.host
@pytest.mark.parametrize(("version", "most"), [("3.6.0", 2), ("3.9.0", 1)])
def test_many_invariant_rows_get_as_many_programs_as_fit(monkeypatch, version, most):
    monkeypatch.setattr("triton.__version__", version)

    def programs(rows):
        call = call_of(rows, 1, False, invariant=True)
        call.value_cache = spec("value_cache", *call.key_cache.shape)
        ((_, work, _),) = choose(H100, in_one_order(H100, describe(H100, call)), call)
        return work.tiling.programs_per_sm

    assert [programs(rows) for rows in (1, 4, 5, 500)] == [1, 1, most, most]


@pytest.mark.host
def test_what_cannot_be_forced_is_refused():
    with pytest.raises(ValueError, match="family is 'volta'"), forced("volta"):
        pass
    with pytest.raises(ValueError, match="a field of the tiling is 'rows'"), forced(rows=1):
        pass
    with pytest.raises(ValueError, match="which the split family serves"), forced("split"):
        shares(5000, ragged=False)


@pytest.mark.parametrize("family", ["split", "prompt"])
@pytest.mark.parametrize(
    "tiling", [{"keys": 16, "stages": 2}, {"queries": 32, "keys_first": False}]
)
def test_forced_tilings_are_right(device, check, family, tiling):
    inputs = make_paged_inputs([300, 70, 0, 41], device, tokens=[1, 40, 0, 3], **SMALL)
    usual = paged_decode_attention(*inputs.tensors, **inputs.options, return_lse=True)[1]
    with forced(family, **tiling):
        _, lse = check(inputs)
    if "keys" in tiling:
        assert not torch.equal(lse, usual), "other tiles sum in another order"


@pytest.mark.host
@settings(max_examples=300)
@given(
    card=st.sampled_from([Hardware(*card) for card in CARDS.values()]),
    shape=st.sampled_from(
        [(8, 4, 128, 128), (1, 8, 128, 128), (32, 1, 256, 256), (4, 16, 64, 64), (1, 128, 576, 512)]
    ),
    rows=st.integers(1, 5000),
    tokens=st.integers(1, 8) | st.integers(9, 4096),
    width=st.integers(0, 2**25),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_scratch_is_bounded_at_any_batch_and_length(card, shape, rows, tokens, width, flags):
    fp8, ragged, invariant = flags
    call = call_of(min(rows, 32768 // tokens), tokens, ragged, shape, width, fp8, invariant)
    problem = describe(card, call)
    problem = in_one_order(card, problem) if invariant else problem
    for family, work, share in choose(card, problem, call):
        plan = family.plan(card, problem, work, share, call)
        assert 0 < 4 * plan.scratch.elements <= 1.01 * SCRATCH_BYTES < 64e6
        assert all(min(launch.grid) >= 1 and max(launch.grid[1:]) < 65536 for launch in plan.steps)
