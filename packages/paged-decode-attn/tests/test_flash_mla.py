"""The adapter for FlashMLA's interface, against attention written out by hand."""

import pytest
import torch

from kernel_testing.inputs.latent import make_latent_inputs, random_selection
from kernel_testing.inputs.paged import assert_attention_close
from paged_decode_attn._runtime.fp8_reference import decode_tiled
from paged_decode_attn.flash_mla import flash_mla_with_kvcache, get_mla_metadata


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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim_v": 256}, "head_dim_v is 256"),
        ({"is_fp8_kvcache": True}, "k_cache has shape"),
        ({"block_table": None}, "expected block_table"),
        ({"extra_k_cache": torch.empty(1)}, "DeepSeek V4"),
        ({"indices": torch.empty(1, 1, 4), "causal": True}, "causal is True"),
    ],
)
def test_refusals(device, change, message):
    query, cache, _, table, lengths = make_latent_inputs([9], device, tokens=1).tensors
    given = {"block_table": table, "cache_seqlens": lengths, "head_dim_v": 512, **change}
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(query, cache, **given, tile_scheduler_metadata=None)
