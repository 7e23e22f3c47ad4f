"""The real FlashMLA and our kernels read each other's caches.

`KERNEL_TESTING_VLLM` names the folder of vLLM 0.35.0's unpacked wheel, which holds FlashMLA.
"""

import os
from pathlib import Path

import pytest
import torch

from kernel_testing.inputs.latent import make_latent_inputs, random_selection
from mla_fp8_pack import write_latent_cache
from paged_decode_attn.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache

FOLDER, SCALE = os.environ.get("KERNEL_TESTING_VLLM"), 576**-0.5
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not FOLDER, reason="needs KERNEL_TESTING_VLLM")]


@pytest.fixture(scope="module")
def theirs():
    torch.ops.load_library(next(Path(FOLDER).rglob("_flashmla_C.abi3.so")))
    return torch.ops._flashmla_C


def assert_agree(ours, other):
    torch.testing.assert_close(ours[0], other[0].reshape(ours[0].shape), atol=8e-3, rtol=0.02)
    torch.testing.assert_close(ours[1], other[1], atol=4e-3, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_dense(device, theirs, causal):
    inputs = make_latent_inputs([3000, 70, 640], device, heads=64, tokens=2, poison=False)
    query, cache, _, table, lengths = inputs.tensors
    assert_agree(
        flash_mla_with_kvcache(query, cache, table, lengths, 512, None, causal=causal),
        theirs.dense_decode_fwd(query, cache, 512, lengths, table, SCALE, causal, None, None, None),
    )


@pytest.mark.parametrize("written_by_us", [True, False])
def test_sparse(device, theirs, written_by_us):
    """A cache of FlashMLA's own has scales that are no powers of two."""
    inputs = make_latent_inputs(
        [3000, 0, 640], device, heads=64, storage="tiled", any_scales=True, poison=False
    )
    query, cache, slots = inputs.query[:, None], inputs.key_cache, random_selection(inputs, 1024)
    if written_by_us:
        rows = torch.randn(len(cache) * 64, 576, device=device).bfloat16()
        everywhere = torch.arange(len(rows), device=device)
        write_latent_cache(*rows.split(512, 1), cache[:, :, 0], everywhere, layout="tiled")
    slots, sinks = slots[:, None], torch.randn(64, device=device) + 6
    assert_agree(
        flash_mla_with_kvcache(
            query, cache, None, None, 512, None, is_fp8_kvcache=True, indices=slots, attn_sink=sinks
        ),
        theirs.sparse_decode_fwd(query, cache, slots, None, sinks, *[None] * 5, 512, SCALE, None),
    )


def written_v4_cache(lengths, page_size, topk, device):
    """Its pages are padded to multiples of 576 bytes, as FlashMLA needs."""
    inputs = make_latent_inputs(lengths, device, storage="v4", page_size=page_size)
    count = len(inputs.key_cache) * page_size
    rows = torch.randn(count, 8, 64, device=device) * torch.rand(count, 8, 1, device=device) * 2
    write_latent_cache(
        rows.flatten(1).bfloat16(), None, inputs.key_cache[:, :, 0],
        torch.arange(count, device=device), layout="v4",
    )  # fmt: skip
    return inputs.key_cache, random_selection(inputs, topk).view(-1, 2, topk)


@pytest.mark.parametrize(("heads", "extra_page_size"), [(64, 64), (128, 2)])
def test_v4_with_its_extra_cache(device, theirs, heads, extra_page_size):
    cache, slots = written_v4_cache([128, 90, 0, 0, 300, 128], 64, 128, device)
    extra = written_v4_cache([900, 0, 0, 40, 700, 512], extra_page_size, 512, device)
    query = torch.randn(3, 2, heads, 512, device=device).bfloat16()
    counts = torch.tensor([[128, 128, 70], [300, 512, 65]], dtype=torch.int32, device=device)
    sinks = torch.randn(heads, device=device) + 5
    sinks[:2] = torch.tensor([torch.inf, -torch.inf])
    assert_agree(
        flash_mla_with_kvcache(
            query, cache, None, None, 512, None, None, SCALE, False, True, slots, sinks, *extra,
            *counts,
        ),
        theirs.sparse_decode_fwd(
            query, cache, slots, counts[0], sinks, None, None, *extra, counts[1], 512, SCALE, None
        ),
    )  # fmt: skip


@pytest.mark.parametrize("channels", [576, 512])
def test_sparse_prefill(device, theirs, channels):
    query = torch.randn(70, 64, channels, device=device).bfloat16()
    keys = torch.randn(900, 1, channels, device=device).bfloat16()
    indices = torch.randint(-1, 1000, (70, 1, 384), dtype=torch.int32, device=device)
    lengths = torch.randint(100, 385, (70,), dtype=torch.int32, device=device)
    indices[3], sinks = 900, torch.randn(64, device=device) + 5
    given = query, keys, indices, SCALE, 512, sinks, lengths, None
    ours, other = flash_mla_sparse_fwd(*given), theirs.sparse_prefill_fwd(*given)
    assert_agree(ours, other)
    torch.testing.assert_close(ours[2], other[2], atol=4e-3, rtol=0)
