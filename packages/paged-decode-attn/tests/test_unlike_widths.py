"""Keys and values of unlike widths, whose wgmma descriptors ptxas gets wrong if they share a buffer."""

import collections
import re

import pytest
import torch

from kernel_testing import compile_without_gpu
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import paged_decode_attention
from paged_decode_attn._paged.choice import forced

E4M3, NVFP4 = torch.float8_e4m3fn, torch.uint8
CASES = [(E4M3, 64, 32), (E4M3, 32, 16), (E4M3, 96, 96), (NVFP4, 80, 48), (NVFP4, 192, 128)]
FAMILIES = {"split": 4, "prompt": 12}  # with tokens for 64 queries and for more


def make(device, family, cache_dtype, head_dim, value_dim):
    return make_paged_inputs(
        [200, 70], device, heads=16, kv_heads=1, tokens=FAMILIES[family], cache_dtype=cache_dtype,
        head_dim=head_dim, value_dim=value_dim,
    )  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_results(device, check, family, case):
    with forced(family):
        check(make(device, family, *case))


def all_cases():
    for family in FAMILIES:
        for case in (*CASES, (NVFP4, 128, 128)):
            inputs = make("cpu", family, *case)
            with forced(family):
                paged_decode_attention(*inputs.tensors, **inputs.options)


@pytest.mark.host
@pytest.mark.slow
def test_no_buffer_has_two_swizzles():
    swizzles = collections.defaultdict(set)
    for number, kernel in enumerate(compile_without_gpu(all_cases, 90)):
        # A descriptor is a buffer's address and a constant, whose top two bits name the swizzle.
        for address, rest in re.findall(
            r"(?:add\.s|or\.b)64\s+%rd\d+, (%rd\d+), (-?\d{19});", kernel.ptx
        ):
            swizzles[number, address].add(int(rest) >> 62)
    assert {len(found) for found in swizzles.values()} == {1}
