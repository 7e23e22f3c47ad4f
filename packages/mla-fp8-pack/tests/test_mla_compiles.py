"""The kernels compile and fit shared memory on every supported card. No GPU is needed."""

import pytest
import torch

import mla_fp8_pack as ops
from kernel_testing import compile_without_gpu
from kernel_testing.inputs.mla import MODELS, make_latents, make_pack_inputs, make_paging

pytestmark = pytest.mark.host
DIMS = MODELS["DeepSeek V3"]._replace(heads=16)


def every_kernel():
    ops.mla_kv_pack_quantize_fp8(*make_pack_inputs(1024, DIMS, "cpu"))
    latent, k_pe = make_latents(4096, DIMS, "cpu")
    paging = make_paging([64], 64, "cpu")
    for layout, row in (("flat", 576), ("tiled", 656)):
        cache = torch.zeros(2, 64, row, dtype=torch.uint8)
        ops.write_latent_cache(latent, k_pe, cache, paging.slots, layout=layout)
        ops.gather_latent_cache(cache, paging.block_table, paging.cu_seqlens, 64, layout=layout)
        ops.rotate_and_write_latent(
            k_pe[:64, None].expand(-1, 16, -1), latent[:64], k_pe[:64], paging.slots, k_pe, cache,
            paging.slots, norm_weight=latent[0], layout=layout, interleaved=layout == "flat",
        )  # fmt: skip
    for layout, row in (("flat", 512), ("tiled", 528), ("tiled", 656)):  # models with no rope
        cache = torch.zeros(2, 64, row, dtype=torch.uint8)
        ops.write_latent_cache(latent, None, cache, paging.slots, layout=layout)
        ops.gather_latent_cache(cache, paging.block_table, paging.cu_seqlens, 64, layout=layout)
    for layout, row in (("v4", 584), ("v4.1-fp4", 288)):
        cache = torch.zeros(2, 64, row, dtype=torch.uint8)
        ops.gather_latent_cache(cache, paging.block_table, paging.cu_seqlens, 64, layout=layout)
        ops.rotate_and_write_latent(
            k_pe[:64, None], latent[:64, :448], k_pe[:64], paging.slots, k_pe, cache, paging.slots,
            norm_weight=latent[0], layout=layout,
        )  # fmt: skip
    weight = torch.zeros(4096, 512).bfloat16()
    for tokens in (4, 4096):
        ops.project_pack_fp8(latent[:tokens], weight, k_pe[:tokens], num_heads=16, nope_dim=128)


def test_compiles_for(arch):
    kernels = compile_without_gpu(every_kernel, arch)
    assert {kernel.name for kernel in kernels} == {
        "pack",
        "write_rows",
        "gather_rows",
        "rotate_and_write",
        "project_pack",
    }
    for kernel in kernels:
        assert ("griddepcontrol.wait" in kernel.ptx) == (arch >= 90)
        assert kernel.spilled_bytes == 0, kernel.name
        assert ("e4m3x2" in kernel.ptx) == (arch >= 90), "older cards convert in software"
    assert "ld.global.v4" in kernels[0].ptx


def changing_tokens():
    for tokens in (1, 2, 16, 17, 100, 1000, 5001):
        ops.mla_kv_pack_quantize_fp8(
            *make_pack_inputs(tokens, DIMS, "cpu"), float(tokens), 1 / tokens
        )


def test_tokens_and_scales_cause_no_compile():
    assert len(compile_without_gpu(changing_tokens, 90)) <= 3  # one for each block size
