"""Finite scores of any size give the right answer, in every family."""

import pytest
import torch
import triton
import triton.language as tl

from kernel_testing import assert_close_to_float64, stand_in_card
from kernel_testing.inputs.paged import assert_attention_close, make_paged_inputs, share_prefixes
from paged_decode_attn import merge_states, paged_decode_attention
from paged_decode_attn._paged.choice import FAMILIES, forced
from paged_decode_attn._paged.kernels.softmax import factor_and_shift

HEADS = 16
pytestmark = pytest.mark.timeout(600, method="thread")


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name in ("split", "prompt") else pytest.mark.gpu)
        for name in FAMILIES
    ]
)
def shape(request, needs_family):
    """Of heads that the family serves, which gets every row."""
    needs_family(request.param)
    latent = {"head_dim": 576, "value_dim": 512, "layout": "mla"}
    with forced(request.param):
        yield {"heads": HEADS, "kv_heads": 1, **(latent if "latent" in request.param else {})}


def with_tied_keys(inputs, largest):
    """Each key has one of three scores, which each head multiplies by a size of its own.

    Returns the mean value of the keys that tie for each query's best score, it, and their count.
    """
    query, keys, values, table, lengths = inputs.tensors
    device, tokens = query.device, query.shape[1]
    sizes = 2 ** torch.linspace(0, 1, HEADS, device=device).mul(torch.tensor(largest).log2())
    sizes *= (1 - torch.rand(HEADS, device=device) / 2) * (-1) ** torch.arange(HEADS, device=device)
    query.zero_()[..., -1] = sizes
    values.copy_(torch.rand(values.shape, device=device) * 2 - 1)
    levels = torch.randint(1, 4, keys.shape[:3], device=device)
    keys[..., -1] = (levels * 128.0).to(keys.dtype)
    own_keys, own_values = (
        cache.double()[table[0]].flatten(0, 2)[: lengths[0]] for cache in (keys, values)
    )
    scores = query[0, :, :, -1:].double() * own_keys[:, -1]
    hidden = torch.ones(tokens, len(own_keys), device=device).triu(len(own_keys) - tokens + 1)
    scores.masked_fill_(hidden.bool()[:, None], -torch.inf)
    best = scores == scores.amax(-1, keepdim=True)
    return best.double() @ own_values / best.sum(-1, keepdim=True), scores.amax(-1), best.sum(-1)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "largest", "scale"),
    [
        (torch.float16, None, 6e4, 777.7),
        (torch.bfloat16, None, 1e12, 0.9),
        (torch.bfloat16, torch.float8_e4m3fn, 1e30, 0.9),
    ],
)
def test_keys_that_tie_for_a_huge_score_share_the_weight(
    device, shape, dtype, cache_dtype, largest, scale
):
    length = 3000 if device.type == "cuda" else 300
    inputs = make_paged_inputs(
        [length], device, tokens=5, dtype=dtype, cache_dtype=cache_dtype, poison=False, **shape
    )
    mean, best, ties = with_tied_keys(inputs, largest)
    out, lse = paged_decode_attention(*inputs.tensors, scale=scale, return_lse=True)
    assert_attention_close(out[0], mean)
    assert_close_to_float64(lse[0], best * scale + ties.log(), ulps=16)


@pytest.mark.parametrize("shared_keys", [0, 100])
def test_equal_values_come_back(device, shape, shared_keys):
    tokens = 200 - shared_keys if device.type == "cuda" else 3
    inputs = make_paged_inputs(
        [200, 200], device, tokens=tokens, dtype=torch.float16, poison=False, **shape
    )
    if shared_keys:
        share_prefixes(inputs, [0, 2], [shared_keys])
    inputs.query.copy_(7000 - 100 * torch.arange(HEADS, device=device)[:, None])
    inputs.key_cache.fill_(7000)
    inputs.value_cache.fill_(1)
    out = paged_decode_attention(*inputs.tensors, **inputs.options)
    assert_attention_close(out, torch.ones_like(out).double())


def test_a_huge_sink_takes_all_the_weight(device, shape):
    sinks = torch.logspace(3, 30, HEADS, device=device)
    inputs = make_paged_inputs([70], device, tokens=2, **shape)
    out, lse = paged_decode_attention(*inputs.tensors, sinks=sinks, return_lse=True)
    assert not out.any()
    assert_close_to_float64(lse, sinks.double().expand_as(lse), ulps=16)


def test_the_reference_shares_the_weight_too():
    inputs = make_paged_inputs([90], "cpu", tokens=2, heads=HEADS, kv_heads=1, poison=False)
    mean, *_ = with_tied_keys(inputs, 1e30)
    with stand_in_card(None):
        assert_attention_close(paged_decode_attention(*inputs.tensors, scale=0.9)[0], mean)
        merged, _ = merge_states(torch.ones(3, 1, 2, 8).bfloat16(), torch.full((3, 1, 2), 1e20))
    assert (merged == 1).all()


@triton.jit
def _weigh(tops, scales, weights, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    top = tl.load(tops + places)
    factor, shift = factor_and_shift(top, tl.load(scales + places))
    tl.store(weights + places, tl.exp2(tl.fma(top, factor, shift)))


def test_the_top_scores_weight_stays_near_one(device):
    """The Hopper prompt kernel's arithmetic, which the interpreter can run apart from Gluon."""
    tops = torch.randn(4096, device=device) * torch.logspace(0, 30, 4096, device=device)
    scales, weights = torch.randn_like(tops).mul(3).exp(), torch.empty_like(tops)
    _weigh[(1,)](tops, scales, weights, len(tops))
    assert weights.log2().abs().max() <= 2.001
