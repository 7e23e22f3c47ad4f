"""Which family serves a row, with what tiling, and in how much scratch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_testing import CARDS
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import paged_decode_attention
from paged_decode_attn._attention.call import Attention
from paged_decode_attn._attention.choice import FAMILIES, choose, forced
from paged_decode_attn._attention.problem import describe
from paged_decode_attn._attention.schedule import SCRATCH_BYTES
from paged_decode_attn._runtime.hardware import Hardware
from paged_decode_attn._runtime.spec import Spec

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


def shares(tokens, ragged):
    chosen = choose(H100, describe(H100, call_of(1, tokens, ragged)), tokens)
    return [(family.name, work.fewest_tokens) for family, work in chosen]


@pytest.mark.host
def test_rows_go_to_the_family_that_suits_them():
    assert shares(16, ragged=False) == shares(16, ragged=True) == [("split", 1)]
    assert shares(17, ragged=False) == [("prompt", 17)]
    assert shares(17, ragged=True) == [("split", 1), ("prompt", 17)]


@pytest.mark.host
@pytest.mark.parametrize("family", FAMILIES)
def test_forced_family_takes_every_row_until_the_block_ends(family):
    with forced(family, keys=32):
        assert shares(1, ragged=False) == shares(100, ragged=True) == [(family, 1)]
        ((_, work),) = choose(H100, describe(H100, call_of(1, 1, False)), 1)
        assert work.tiling.keys == 32
    assert len(shares(100, ragged=True)) == 2


@pytest.mark.host
def test_what_cannot_be_forced_is_refused():
    with pytest.raises(ValueError, match="family is 'hopper'"), forced("hopper"):
        pass
    with pytest.raises(ValueError, match="a field of the tiling is 'rows'"), forced(rows=1):
        pass
    with pytest.raises(ValueError, match="which the split family serves"), forced("split"):
        shares(5000, ragged=False)


@pytest.mark.parametrize("family", FAMILIES)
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
    tokens=st.integers(1, 8),
    width=st.integers(0, 2**25),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_scratch_is_bounded_at_any_batch_and_length(card, shape, rows, tokens, width, flags):
    fp8, ragged, invariant = flags
    call = call_of(rows, tokens, ragged, shape, width, fp8, invariant)
    problem = describe(card, call)
    (family, work), *_ = choose(card, problem, tokens * rows if ragged else tokens)
    plan = family.plan(card, problem, work, call)
    assert 0 < 4 * plan.scratch.elements <= SCRATCH_BYTES < 64e6
    assert all(min(launch.grid) >= 1 and max(launch.grid[1:]) < 65536 for launch in plan.steps)
