"""An e4m3 query's arguments, and the plain families, which widen it exactly."""

import pytest
import torch

from kernel_testing import assert_same_bits, software_fp8
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import paged_decode_attention
from paged_decode_attn._paged.choice import forced

E4M3 = torch.float8_e4m3fn


def make(device, lengths=(150, 40), **shape):
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 80, "cache_dtype": E4M3, **shape}
    inputs = make_paged_inputs(lengths, device, **shape)
    inputs.query = (inputs.query * 8).to(E4M3)
    return inputs


@pytest.mark.parametrize(("family", "tokens"), [("split", None), ("prompt", [30, 2])])
@pytest.mark.parametrize("software", [False, True])
def test_widened_query(device, check, family, tokens, software):
    scale = torch.tensor([0.11, 0.07], device=device) if software else 0.11
    with forced(family), software_fp8(software):
        check(make(device, tokens=tokens), q_scale=scale, k_scale=0.9, v_scale=1.5)


def test_output_is_bf16_or_that_of_out(device):
    inputs = make(device)
    wide = inputs.query.half()
    with forced("split"):
        assert paged_decode_attention(*inputs.tensors).dtype == torch.bfloat16
        out = paged_decode_attention(*inputs.tensors, out=torch.empty_like(wide))
        assert_same_bits(out, paged_decode_attention(wide, *inputs.tensors[1:]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda g: {"query": g["query"].bfloat16()}, TypeError, "q_scale expects"),
        (lambda g: {"query": g["query"].to(torch.float8_e5m2), "q_scale": None}, TypeError, "query has"),
        (lambda g: {"key_cache": g["key_cache"].bfloat16()}, TypeError, "an e4m3 query expects"),
        (lambda g: {"out": torch.empty_like(g["query"])}, TypeError, "out has dtype"),
        (lambda g: {"q_scale": 0.0}, ValueError, "q_scale is 0.0"),
        (lambda g: {"q_scale": g["query"].float()[0, 0]}, ValueError, "q_scale has shape"),
        (lambda g: {"q_scale": 1e30, "scale": 1e30}, ValueError, "scale x q_scale"),
    ],
)  # fmt: skip
def test_bad_arguments(device, change, error, message):
    names = "query", "key_cache", "value_cache", "block_table", "seq_lens"
    good = dict(zip(names, make(device).tensors, strict=True), q_scale=0.5)
    with pytest.raises(error, match=message):
        paged_decode_attention(**good | change(good))
