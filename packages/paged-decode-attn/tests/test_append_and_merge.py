import pytest
import torch

from kernel_testing import (
    Guarded,
    assert_close_to_float64,
    assert_same_bits,
    every_value,
    software_fp8,
)
from kernel_testing.inputs.paged import LAYOUTS, make_paged_inputs
from paged_decode_attn import append_kv, merge_states, paged_decode_attention, reference

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def check_append(key, value, caches, slots, **options):
    expected = [cache.clone() for cache in caches]
    append_kv(key, value, *caches, slots, **options)
    reference.append_kv(key, value, *expected, slots, **options)
    for cache, wanted in zip(caches, expected, strict=True):
        assert_same_bits(cache, wanted, any_nan=cache.itemsize == 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_append_to_any_pool(device, layout, cache_dtype):
    sizes = {"heads": 3, "kv_heads": 3, "head_dim": 40, "value_dim": 24, "page_size": 5}
    inputs = make_paged_inputs([50], device, layout=layout, cache_dtype=cache_dtype, **sizes)
    key, value = torch.randn(2, 9, 3, 64, device=device).bfloat16().split([40, 24], -1)
    slots = torch.randperm(60, device=device)[:18].view(2, 9)
    caches = (inputs.key_cache, inputs.value_cache)
    check_append(key, value, caches, slots)
    check_append(
        key[1], value[1], caches, slots[0], k_scale=torch.rand(3, device=device), v_scale=0.3
    )


@pytest.mark.parametrize("software", [False, True])
@pytest.mark.parametrize("cache_dtype", FP8)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_append_quantises_every_value(device, dtype, cache_dtype, software):
    values = every_value(dtype, device).view(256, 1, 256)
    caches = torch.zeros(2, 16, 16, 1, 256, device=device).to(cache_dtype)
    with software_fp8(software):
        check_append(values, values, caches, torch.arange(256, device=device), v_scale=0.37)


@pytest.mark.parametrize("software", [False, True])
@pytest.mark.parametrize("cache_dtype", FP8)
def test_attention_reads_every_fp8_value(device, cache_dtype, software):
    values = every_value(cache_dtype, device).view(1, 1, 2, 128)
    query, one = (
        torch.zeros(1, 2, 128, device=device).half(),
        torch.ones(1, dtype=torch.int32, device=device),
    )
    with software_fp8(software):
        out = paged_decode_attention(query, torch.zeros_like(values), values, one[None] - 1, one)
    # The tile's padding repeats the last key with a weight of 0, which turns infinity into NaN.
    expected = values[0].half()
    assert torch.equal(out.isfinite(), expected.isfinite())
    assert torch.equal(out[out.isfinite()], expected[expected.isfinite()])


def test_append_to_an_mla_pool_as_two_parts(device):
    pool, new = (
        torch.zeros(2, 4, 1, 576, device=device).bfloat16(),
        torch.randn(1, 1, 576, device=device).bfloat16(),
    )
    append_kv(*new.split(512, -1), *pool.split(512, -1), torch.tensor([5], device=device))
    assert_same_bits(pool[1, 1], new[0])
    with pytest.raises(ValueError, match="value_cache overlaps key_cache"):
        append_kv(new, new[..., :512], pool, pool[..., :512], torch.tensor([5], device=device))


@pytest.mark.parametrize("bad", [8, 2**40])
def test_append_drops_bad_slots(device, bad):
    caches = [Guarded((2, 4, 1, 8), torch.bfloat16, device) for _ in range(2)]
    new, slots = (
        torch.ones(3, 1, 8, device=device).bfloat16(),
        torch.tensor([-1, bad, 7], device=device),
    )
    with pytest.raises(ValueError, match=f"slots is {bad} in row 1"):
        append_kv(new, new, caches[0].tensor, caches[1].tensor, slots, validate=True)
    assert caches[0].tensor.isnan().all()
    append_kv(new, new, caches[0].tensor, caches[1].tensor, slots)
    for cache in caches:
        cache.assert_intact()
        assert (cache.tensor == 1).all(-1).flatten().nonzero().tolist() == [[7]]


@pytest.mark.parametrize("shape", [(1, 4, 8), (3, 5, 4, 40), (9, 2, 3, 4, 512), (0, 2, 8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("empty_lse", [-torch.inf, torch.inf], ids=["ours", "FlashAttention-2's"])
def test_merge_states(device, shape, dtype, empty_lse):
    outputs = (
        torch.randn(shape, device=device).to(dtype).transpose(0, -2).contiguous().transpose(0, -2)
    )
    lses = 30 * torch.randn(shape[:-1], device=device)
    empty = torch.rand(shape[:-1], device=device) < 0.4
    outputs[empty], lses[empty] = torch.nan, empty_lse
    merged, lse = merge_states(outputs, lses)
    exact, exact_lse = reference.merge_states(outputs.double(), lses.masked_fill(empty, -torch.inf))
    assert_same_bits(reference.merge_states(outputs.double(), lses)[0], exact)
    assert merged.isfinite().all()
    assert_close_to_float64(merged, exact, ulps=0.5, atol=1e-5)
    assert_close_to_float64(lse, exact_lse, ulps=2, atol=1e-6)


def test_merged_shards_equal_the_whole_row(device):
    inputs = make_paged_inputs([100, 20], device, heads=4, kv_heads=2, head_dim=32)
    query, keys, values, table, lengths = inputs.tensors
    sinks = torch.randn(4, device=device)
    shards = [
        paged_decode_attention(
            query, keys, values, table, lengths.clamp(max=48), sinks=sinks, return_lse=True
        ),
        paged_decode_attention(query, keys, values, table[:, 3:], lengths - 48, return_lse=True),
    ]
    merged, lse = merge_states(*map(torch.stack, zip(*shards, strict=True)))
    whole, whole_lse = paged_decode_attention(*inputs.tensors, sinks=sinks, return_lse=True)
    torch.testing.assert_close(merged, whole, atol=4e-3, rtol=1e-2)
    torch.testing.assert_close(lse, whole_lse)


@pytest.mark.parametrize("states", [1, 2, 4])
def test_merge_reads_sequences_in_place(device, states):
    outputs, lses = (
        torch.randn(states, 3, 4, 40, device=device).half(),
        torch.randn(states, 3, 4, device=device),
    )
    apart = [
        x.transpose(0, 1).contiguous().transpose(0, 1) if n % 2 else x.clone()
        for n, x in enumerate(outputs)
    ]
    exact, exact_lse = reference.merge_states(outputs.double(), lses)
    out = Guarded((3, 4, 40), torch.float16, device, row_gap=8)
    for given in ((apart, lses), (outputs, [x.T.contiguous().T for x in lses]), (outputs, lses)):
        result, lse = merge_states(*given, out=out.tensor.fill_(torch.nan))
        assert result is out.tensor
        assert_close_to_float64(result, exact, ulps=0.5, atol=1e-5)
        assert_close_to_float64(lse, exact_lse, atol=1e-5)
    out.assert_intact()


def test_merge_refuses_a_bad_sequence_before_it_writes(device):
    output, lse, out = (
        torch.ones(3, 8, device=device),
        torch.ones(3, device=device),
        torch.zeros(3, 8, device=device),
    )
    for outputs, lses, message in (
        ([output] * 2, [lse], "outputs has 2 states and lses 1"),
        ([], [], "expected as many, 1 or more"),
        ([output, output, output[:2]], [lse] * 3, "outputs has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            merge_states(outputs, lses, out=out)
    assert not out.any()
