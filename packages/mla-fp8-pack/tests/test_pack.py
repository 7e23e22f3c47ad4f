import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernel_testing import Guarded, assert_same_bits, every_value, sparse_view
from kernel_testing.inputs.mla import MODELS, MlaDims, make_pack_inputs
from mla_fp8_pack import mla_kv_pack_quantize_fp8, pack_query, reference

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
HALF = [torch.bfloat16, torch.float16]


def check(k_nope, k_pe, v, *scales, fp8_dtype=FP8[0], row_gap=16, **options):
    expected = reference.mla_kv_pack_quantize_fp8(k_nope, k_pe, v, *scales, fp8_dtype=fp8_dtype)
    k_out, v_out = (Guarded(part.shape, fp8_dtype, v.device, row_gap=row_gap) for part in expected)
    actual = mla_kv_pack_quantize_fp8(
        k_nope,
        k_pe,
        v,
        *scales,
        k_out=k_out.tensor,
        v_out=v_out.tensor,
        fp8_dtype=fp8_dtype,
        **options,
    )
    for guarded, result, wanted in zip((k_out, v_out), actual, expected, strict=True):
        assert result is guarded.tensor
        assert_same_bits(result, wanted)
        guarded.assert_intact()


@pytest.mark.usefixtures("_both_encoders")
@pytest.mark.parametrize("fp8_dtype", FP8)
@pytest.mark.parametrize("dtype", HALF)
def test_every_value(device, dtype, fp8_dtype):
    values = every_value(dtype, device).view(256, 1, 256)
    for scales in [(1.0, 0.3), (1e-3, 77.7)]:
        check(values, values.flip(0), values.flip(2), *scales, fp8_dtype=fp8_dtype)


@pytest.mark.usefixtures("_both_encoders")
@pytest.mark.parametrize(
    ("fp8_dtype", "encoded"),
    [(FP8[0], "00 80 38 38 3a 01 00 7e 7e fe 7f"), (FP8[1], "00 80 3c 3c 3d 18 14 60 7b fb 7f")],
)
def test_known_bytes(device, fp8_dtype, encoded):
    values = [0.0, -0.0, 1.0, 1.0625, 1.1875, 2**-9, 2**-10, 500, torch.inf, -torch.inf, torch.nan]
    row = torch.tensor([[values]], device=device).bfloat16()
    packed = pack_query(row, row[..., :0], fp8_dtype=fp8_dtype)
    assert bytes(packed.view(torch.uint8).flatten().tolist()) == bytes.fromhex(encoded)


@pytest.mark.parametrize("model", MODELS)
def test_real_dims_at_each_tensor_parallel_share(device, model):
    dims = MODELS[model]
    for ranks in (1, 2, 4, 8, 16, 32):
        if dims.heads % ranks == 0:
            check(*make_pack_inputs(3, dims._replace(heads=dims.heads // ranks), device), 0.5, 2.0)


@given(
    tokens=st.integers(0, 40),
    dims=st.builds(MlaDims, st.integers(1, 5), *[st.integers(0, 70)] * 4),
    dtype=st.sampled_from(HALF),
    fp8_dtype=st.sampled_from(FP8),
    scale_axes=st.integers(0, 1),
    enable_pdl=st.sampled_from([None, False, True]),
)
def test_any_dims_with_device_scales(
    device, tokens, dims, dtype, fp8_dtype, scale_axes, enable_pdl
):
    scales = 300 * torch.rand(2, *(dims.heads,)[:scale_axes], device=device)
    inputs = make_pack_inputs(tokens, dims, device, dtype)
    check(*inputs, *scales, fp8_dtype=fp8_dtype, row_gap=3, enable_pdl=enable_pdl)


@pytest.mark.parametrize("fp8_dtype", FP8)
def test_fp8_rope_is_copied(device, fp8_dtype):
    k_nope, _, v = make_pack_inputs(4, MODELS["GLM-4.7-Flash"], device)
    k_pe = every_value(fp8_dtype, device).view(4, 1, 64)
    keys, _ = mla_kv_pack_quantize_fp8(k_nope, k_pe, v, 3.0, fp8_dtype=fp8_dtype)
    assert_same_bits(keys[..., 192:], k_pe.expand(-1, 20, -1))
    check(k_nope, k_pe, v, 3.0, fp8_dtype=fp8_dtype)


def test_pack_query(device):
    q_nope = torch.randn(16, 9, 512, device=device).bfloat16().transpose(0, 1)
    q_pe = torch.randn(9, 16, 192, device=device).bfloat16()[..., 128:]
    scales = torch.rand(16, device=device)
    assert_same_bits(pack_query(q_nope, q_pe, scales), reference.pack_query(q_nope, q_pe, scales))


def test_offsets_past_32_bits(device):
    k_nope, k_pe, v = make_pack_inputs(3, MODELS["MiniCPM3"], device)
    expected, _ = mla_kv_pack_quantize_fp8(k_nope, k_pe, v)
    k_out = sparse_view(torch.zeros_like(expected), 2**30 + 4096)
    mla_kv_pack_quantize_fp8(sparse_view(k_nope, 2**30 + 4096), k_pe, v, k_out=k_out)
    assert_same_bits(k_out, expected)


@pytest.mark.gpu
def test_chunk_of_131072_tokens_with_128_heads(device):
    inputs = make_pack_inputs(131072, MODELS["DeepSeek V3"], device)
    packed = mla_kv_pack_quantize_fp8(*inputs)
    for first in range(0, 131072, 2048):
        chunk = slice(first, first + 2048)
        expected = reference.mla_kv_pack_quantize_fp8(*(part[chunk] for part in inputs))
        for actual, wanted in zip(packed, expected, strict=True):
            assert_same_bits(actual[chunk], wanted)
