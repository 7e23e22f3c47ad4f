from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_testing import Guarded, assert_same_bits
from kernel_testing.inputs.mla import MODELS, MlaDims, make_latents
from mla_fp8_pack import project_pack_fp8, reference


def make(tokens, dims, device, dtype=torch.bfloat16, *, any_order=True):
    """With `any_order`, small integers make every sum exact in fp32 and still inexact in 16 bits."""
    latent, k_pe = make_latents(tokens, dims, device, dtype)
    weight = torch.randn(dims.heads * (dims.nope + dims.value), dims.latent, device=device).to(
        dtype
    )
    if any_order:
        latent.mul_(16).round_()
        weight.mul_(16).round_()
    return latent, weight, k_pe


def check(inputs, dims, fp8_dtype=torch.float8_e4m3fn, k_scale_inv=0.013, v_scale_inv=0.007):
    options = {"num_heads": dims.heads, "nope_dim": dims.nope, "fp8_dtype": fp8_dtype}
    options.update(k_scale_inv=k_scale_inv, v_scale_inv=v_scale_inv)
    expected = reference.project_pack_fp8(*inputs, **options)
    outs = [Guarded(part.shape, fp8_dtype, part.device, row_gap=16) for part in expected]
    project_pack_fp8(*inputs, k_out=outs[0].tensor, v_out=outs[1].tensor, **options)
    for guarded, wanted in zip(outs, expected, strict=True):
        assert_same_bits(guarded.tensor, wanted)
        guarded.assert_intact()


@pytest.mark.parametrize("model", MODELS)
def test_real_dims(device, model):
    """Few tokens take the small tiles, and many the large ones."""
    dims = MODELS[model]._replace(heads=MODELS[model].heads // 4 if device.type == "cuda" else 5)
    for tokens in (3, 4100 if device.type == "cuda" else 210):
        check(make(tokens, dims, device), dims)


@settings(max_examples=12)
@given(
    tokens=st.integers(0, 150),
    dims=st.builds(
        MlaDims,
        st.integers(1, 5),
        *[st.integers(8, 90)] * 2,
        st.integers(0, 20),
        st.integers(8, 90),
    ),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    fp8_dtype=st.sampled_from([torch.float8_e4m3fn, torch.float8_e5m2]),
)
def test_any_dims_with_scales_by_head(device, tokens, dims, dtype, fp8_dtype):
    scales = torch.rand(2, dims.heads, device=device) / 8
    check(make(tokens, dims, device, dtype), dims, fp8_dtype, *scales)


@pytest.mark.usefixtures("_both_encoders")
def test_nan_stays_in_its_token_and_fp8_rope_is_copied(device):
    dims = MODELS["MiniCPM3"]._replace(heads=2)
    latent, weight, k_pe = make(5, dims, device)
    latent[2, 7] = torch.nan
    check((latent, weight, k_pe.to(torch.float8_e4m3fn)), dims)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "heads"), [(512, 16), (4096, 16), (4096, 128)])
def test_equal_to_cublas_and_the_pack(device, tokens, heads):
    dims = MODELS["DeepSeek V3"]._replace(heads=heads)
    check(make(tokens, dims, device, any_order=False), dims, k_scale_inv=1.3, v_scale_inv=0.7)


@pytest.mark.gpu
def test_chunk_of_131072_tokens_with_128_heads(device):
    latent, weight, k_pe = make(131072, MODELS["DeepSeek V3"], device)
    options = {"num_heads": 128, "nope_dim": 128, "k_scale_inv": 0.01, "v_scale_inv": 0.01}
    packed = project_pack_fp8(latent, weight, k_pe, **options)
    for chunk in (slice(0, 1024), slice(87000, 88024), slice(-1024, None)):
        expected = reference.project_pack_fp8(latent[chunk], weight, k_pe[chunk], **options)
        for actual, wanted in zip(packed, expected, strict=True):
            assert_same_bits(actual[chunk], wanted)


@pytest.mark.gpu
def test_descriptors_as_a_threads_first_cuda_call(device):
    dims = MODELS["DeepSeek V3"]._replace(heads=16)
    inputs, options = make(4096, dims, device), {"num_heads": 16, "nope_dim": dims.nope}
    expected = project_pack_fp8(*inputs, **options)
    k_out, v_out = map(torch.empty_like, expected)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(project_pack_fp8, *inputs, **options, k_out=k_out, v_out=v_out).result()
    assert_same_bits(k_out, expected[0])
    assert_same_bits(v_out, expected[1])
