"""The adapter for FlashMLA's interface, against attention written out by hand."""

import pytest
import torch

from kernel_testing import Guarded, assert_same_bits, assert_serves, stand_in_card
from kernel_testing.inputs.latent import latent_tensors, make_latent_inputs, random_selection
from kernel_testing.inputs.paged import assert_attention_close
from paged_decode_attn import mla_attention, reference
from paged_decode_attn._runtime.fp8_reference import decode_tiled
from paged_decode_attn.flash_mla import (
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)


@pytest.mark.parametrize("causal", [False, True])
def test_dense(device, causal):
    inputs = make_latent_inputs([100, 0], device, tokens=2)
    query, cache, _, table, lengths = inputs.tensors
    out, lse = flash_mla_with_kvcache(
        query, cache, table, lengths, 512, *get_mla_metadata(lengths, 32, 1), causal=causal
    )
    keys = cache[table[0]].flatten(0, 2)[:100].double()
    scores = query[0].double() @ keys.T * 576**-0.5
    scores[0, :, -1] -= torch.inf if causal else 0
    assert_attention_close(out[0], scores.softmax(-1) @ keys[:, :512])
    torch.testing.assert_close(lse[0], scores.logsumexp(-1).T.float())
    assert (lse.is_contiguous(), out[1].any(), lse[1].isposinf().all()) == (True, False, True)


def test_the_batch_invariant_mode_is_ours(device):
    inputs = make_latent_inputs([300], device, tokens=1)
    query, cache, _, table, lengths = inputs.tensors
    out, lse = flash_mla_with_kvcache(
        query, cache, table, lengths, 512, None, enable_batch_invariant=True
    )
    expected = mla_attention(
        *latent_tensors(inputs), **inputs.options, batch_invariant=True, return_lse=True
    )
    assert_same_bits(out, expected[0])
    assert_same_bits(lse.mT, expected[1])


def test_sparse_with_sinks_and_lengths(device):
    inputs = make_latent_inputs([100, 100], device, storage="tiled")
    query, cache, slots = inputs.query[None], inputs.key_cache, random_selection(inputs, 64)[None]
    sinks = torch.tensor([-torch.inf, torch.inf, *range(14)], device=device) / 2
    out, lse = flash_mla_with_kvcache(
        query, cache, None, None, 512, get_mla_metadata()[0], None, 0.05, False, True, slots, sinks,
        topk_length=torch.tensor([40], device=device),
    )  # fmt: skip
    keys = decode_tiled(cache).flatten(0, 2)[slots[0, :, :40]].double()
    scores = query[0].double() @ keys.mT * 0.05
    share = 1 / (1 + (sinks - scores.logsumexp(-1)).exp())
    assert_attention_close(out[0], scores.softmax(-1) @ keys[..., :512] * share[..., None])
    torch.testing.assert_close(lse[0], scores.logsumexp(-1).T.float())


def test_fp8_queries_with_their_descales(device):
    inputs = make_latent_inputs([100], device, tokens=1, storage="e4m3")
    query, cache, _, table, lengths = inputs.tensors
    query, descales = query.to(cache.dtype), torch.tensor([[3.0], [0.4]], device=device)
    out, lse = flash_mla_with_kvcache(
        query, cache, table, lengths, 512, None, descale_q=descales[0], descale_k=descales[1]
    )
    keys = cache.double()[table[0]].flatten(0, 2)[:100] * descales[1]
    scores = query[0].double() * 3 @ keys.T * 576**-0.5
    assert out.dtype == torch.bfloat16
    assert_attention_close(out[0], scores.softmax(-1) @ keys[:, :512])
    torch.testing.assert_close(lse[0], scores.logsumexp(-1).T.float())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("kv_format", "rope"), [("V32", 64), ("V32_NO_ROPE", 0)])
def test_a_named_format_into_out(device, kv_format, rope, sparse):
    inputs = make_latent_inputs([64], device, tokens=1, storage="tiled", rope=rope)
    query, cache, _, table, lengths = inputs.tensors
    out = query.new_full((1, 1, 16, 512), torch.nan)
    result, _ = flash_mla_with_kvcache(
        query, cache, table, lengths, 512, None, is_fp8_kvcache=True, kv_format=kv_format, out=out,
        indices=random_selection(inputs, 64)[None] if sparse else None, use_legacy=True,
    )  # fmt: skip
    keys = decode_tiled(cache)[table[0]].flatten(0, 2).double()
    scores = query[0].double() @ keys.T * (512 + rope) ** -0.5
    assert result is out
    assert_attention_close(out[0], scores.softmax(-1) @ keys[:, :512])


@pytest.mark.parametrize(("layout", "extra_layout"), [("v4", "v4"), ("v4.1", "v4.1-fp4")])
def test_two_caches_with_sinks_and_lengths(device, layout, extra_layout):
    main = make_latent_inputs([40] * 4, device, storage=layout)
    extra = make_latent_inputs([30] * 4, device, storage=extra_layout, page_size=2)
    slots, extra_slots = random_selection(main, 32), random_selection(extra, 24)
    sinks, counts = torch.randn(16, device=device) + 3, torch.tensor([[20, 0], [9, 0]]).to(device)
    out, lse = flash_mla_with_kvcache(
        main.query.view(2, 2, 16, 512), main.key_cache, None, None, 512, None, None, None, False,
        True, slots.view(2, 2, -1), sinks, extra.key_cache, extra_slots.view(2, 2, -1), *counts,
    )  # fmt: skip
    counts = counts.repeat_interleave(2, 1)
    exact, exact_lse = reference.sparse_mla_attention(
        main.query.double(), main.key_cache[:, :, 0], slots, **main.options, slot_counts=counts[0],
        extra_cache=extra.key_cache[:, :, 0], extra_slots=extra_slots, extra_slot_counts=counts[1],
        extra_layout=extra_layout, return_lse=True,
    )  # fmt: skip
    assert_attention_close(out.flatten(0, 1), exact * (exact_lse - sinks).sigmoid()[..., None])
    torch.testing.assert_close(lse[0].T, exact_lse[:2].float())
    assert lse[1].isposinf().all()


@pytest.mark.parametrize("channels", [576, pytest.param(512, marks=pytest.mark.slow)])
def test_sparse_prefill_skips_indices_outside_the_keys(device, channels):
    query = torch.randn(3, 8, channels, device=device).bfloat16()
    keys = torch.randn(50, 1, channels, device=device).bfloat16()
    indices = torch.randint(-20, 70, (3, 1, 80), dtype=torch.int32, device=device)
    indices[0, 0, :3], indices[2] = torch.tensor([49, 50, 2**31 - 1]), 50
    sinks = torch.tensor([-torch.inf, torch.inf, *range(6)], device=device)
    lengths, given = torch.tensor([80, 33, 80], device=device), indices.clone()

    def attend(out=None):
        return flash_mla_sparse_fwd(query, keys, given, 0.05, 512, sinks, lengths, out)

    guarded = Guarded((3, 8, 512), query.dtype, device, row_gap=16)
    results = [attend(guarded.tensor)]
    guarded.assert_intact()
    assert_same_bits(given, indices)
    if device.type == "cpu":
        with stand_in_card(None):
            results.append(attend())
    seen = (indices >= 0) & (indices < 50) & (torch.arange(80).to(device) < lengths[:, None, None])
    chosen = keys[indices[:, 0].clamp(0, 49), 0].double()
    scores = (query.double() @ chosen.mT * 0.05).masked_fill(~seen, -torch.inf)
    share = (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
    for out, largest, lse in results:
        assert_attention_close(out[:2], (scores.softmax(-1) @ chosen[..., :512] * share)[:2])
        torch.testing.assert_close(largest, scores.amax(-1).float())
        torch.testing.assert_close(lse[:2], scores.logsumexp(-1)[:2].float())
        assert (out[2].any(), lse[2].isposinf().all(), lse.is_contiguous()) == (False, True, True)
    if channels == 512:
        assert_serves(attend, device)


@pytest.mark.parametrize(
    ("row_bytes", "change", "message"),
    [
        (352, {}, "rows of 352 bytes"),
        (288, {}, "rows of 288 bytes"),
        (528, {"use_legacy": True}, "not today's V41"),
        (528, {"use_legacy": True, "kv_format": "V41"}, "not today's V41"),
        (528, {"tile_scheduler_metadata": torch.empty(1)}, "not today's V41"),
        (528, {"kv_format": "V32"}, "kv_format is 'V32'"),
        (656, {"kv_format": "V32_NO_ROPE"}, "kv_format is 'V32_NO_ROPE'"),
        (584, {"extra_topk_length": torch.empty(1)}, "extra_k_cache is None"),
        (584, {"topk_length": torch.empty(2)}, "topk_length has shape"),
    ],
)
def test_no_row_is_read_in_a_format_that_it_may_not_have(device, row_bytes, change, message):
    query = torch.zeros(1, 1, 16, 512, dtype=torch.bfloat16, device=device)
    cache, out = query.new_zeros(1, 64, 1, row_bytes).byte(), torch.ones_like(query)
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(
            query, cache, None, None, 512, **{"tile_scheduler_metadata": None, **change},
            is_fp8_kvcache=True, out=out, indices=query.new_zeros(1, 1, 64).int(),
        )  # fmt: skip
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim_v": 256}, "head_dim_v is 256"),
        ({"is_fp8_kvcache": True}, "rows of 576 bytes"),
        ({"kv_format": "V32"}, "the cache is flat"),
        ({"descale_q": torch.ones(1)}, "descale_q"),
        ({"out": torch.empty(1, 1, 16, 576)}, "out has shape"),
        ({"attn_sink": torch.empty(1)}, "attn_sink has shape"),
        ({"heads_per_group": 8}, "heads_per_group is not supported"),
        ({"block_table": None}, "expected block_table"),
        ({"extra_k_cache": torch.empty(1)}, "nor an extra cache"),
        ({"indices": torch.empty(1, 1, 4), "causal": True}, "causal is True"),
    ],
)
def test_refusals(device, change, message):
    query, cache, _, table, lengths = make_latent_inputs([9], device, tokens=1).tensors
    given = {"block_table": table, "cache_seqlens": lengths, "head_dim_v": 512, **change}
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(query, cache, **given, tile_scheduler_metadata=None)
