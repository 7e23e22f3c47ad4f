"""The 4-bit cache: the bytes that `append_kv` stores, and attention over them."""

import random

import pytest
import torch

from kernel_testing import (
    CARDS,
    Guarded,
    assert_same_bits,
    assert_serves,
    compile_without_gpu,
    every_value,
    software_fp8,
)
from kernel_testing.inputs.paged import (
    LAYOUTS,
    assert_attention_close,
    make_paged_inputs,
    random_tree,
    share_prefixes,
)
from kernel_testing.slow import slow_but
from paged_decode_attn import append_kv, paged_decode_attention, reference
from paged_decode_attn._runtime.fp8_reference import decode_nvfp4

E4M3, NAN, INF = torch.float8_e4m3fn, float("nan"), float("inf")
# A block's first values, its bytes and its scale's byte. Stored caches depend on these.
BLOCKS = [
    ([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "1032547698badcfe", 0x38),
    ([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.25, -0.75, -5], "20426476a80e0000", 0x38),  # ties
    ([0.2578125, 0.74609375, 1.2578125, 1.7421875, 2.515625, 3.484375, 5.03125, 6], "1133557700000000", 0x38),
    ([6.375, 3], "5700000000000000", 0x38),  # the scale's tie, to the even one below
    ([7.125, 3], "4700000000000000", 0x3A),  # and above
    ([], "0000000000000000", 0x01),
    ([2**-10, -(2**-9), 2**-11, -1e-30], "a180000000000000", 0x01),
    ([1e30, -2688, 448, 100], "f702000000000000", 0x7E),
    ([-INF, 1000, INF], "4f07000000000000", 0x7E),
    ([3, NAN, -6], "0000000000000000", 0x7F),
]  # fmt: skip


def make(lengths, device, **shape):
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 64, **shape}
    return make_paged_inputs(lengths, device, cache_dtype=torch.uint8, **shape)


def empty_caches(shape, head_dim, device):
    caches = torch.zeros(2, *shape, head_dim // 2, dtype=torch.uint8, device=device)
    scales = torch.zeros(2, *shape, head_dim // 16, dtype=torch.uint8, device=device)
    return tuple(caches), tuple(scales.view(E4M3))


def check_append(key, value, caches, scales, slots, **options):
    expected = [tensor.clone() for tensor in (*caches, *scales)]
    append_kv(key, value, *caches, slots, block_scales=scales, **options)
    reference.append_kv(key, value, *expected[:2], slots, block_scales=expected[2:], **options)
    for tensor, wanted in zip((*caches, *scales), expected, strict=True):
        assert_same_bits(tensor, wanted)


@pytest.mark.parametrize("software", [False, True])
@pytest.mark.parametrize("append", [append_kv, reference.append_kv], ids=["kernel", "reference"])
def test_stored_format(device, append, software):
    row = [x for values, _, _ in BLOCKS for x in values + [0] * (16 - len(values))]
    key = torch.tensor([[row]], device=device).bfloat16()
    caches, scales = empty_caches((1, 1, 1), len(row), device)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    with software_fp8(software):
        append(key, key * 4, *caches, slots, v_scale=4.0, block_scales=scales)
    for cache, block_scales in zip(caches, scales, strict=True):
        assert [bytes(x).hex() for x in cache.view(-1, 8).tolist()] == [x[1] for x in BLOCKS]
        assert block_scales.view(torch.uint8).flatten().tolist() == [x[2] for x in BLOCKS]


@pytest.mark.parametrize("software", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_append_rounds_every_value(device, dtype, software):
    key = every_value(dtype, device).view(256, 1, 256)
    # Here a block's values are an eighth of a power of two apart, and not neighbours.
    value = key.view(-1, 16, 16 if dtype == torch.bfloat16 else 128).mT.reshape(key.shape)
    pool = empty_caches((16, 16, 1), 256, device)
    with software_fp8(software):
        check_append(key, value, *pool, torch.arange(256, device=device), k_scale=0.37)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_to_any_pool(device, layout):
    inputs = make(
        [50], device, heads=3, kv_heads=3, head_dim=80, value_dim=48, page_size=5, layout=layout
    )
    key, value = torch.randn(2, 9, 3, 128, device=device).bfloat16().split([80, 48], -1)
    slots = torch.randperm(80, device=device)[:18].view(2, 9) - 10  # some lie outside the pool
    pool = inputs.tensors[1:3], inputs.options["block_scales"]
    check_append(key, value, *pool, slots)
    check_append(key[1], value[1], *pool, slots[0], k_scale=torch.rand(3, device=device))


def test_append_stays_inside_its_rows(device):
    caches = [Guarded((2, 2, 1, 24), torch.uint8, device, row_gap=8) for _ in range(2)]
    scales = [Guarded((2, 2, 1, 3), E4M3, device, row_gap=1) for _ in range(2)]
    key = torch.randn(6, 1, 48, device=device).half()
    pool = ([guarded.tensor for guarded in pair] for pair in (caches, scales))
    check_append(key, -key, *pool, torch.arange(-1, 5, device=device))
    for guarded in (*caches, *scales):
        guarded.assert_intact()


@pytest.mark.parametrize("software", [False, True])
def test_attention_reads_every_value_with_every_scale(device, software):
    """One key, whose value is the output. Each code lies in each of a word's four nibbles."""
    codes = (torch.arange(64) // 4 + torch.arange(64) % 4 * 5) % 16
    row = (codes[::2] | codes[1::2] << 4).to(device, torch.uint8)
    values = row.repeat(256).view(1, 1, 64, 128)
    scales = every_value(torch.uint8, device).repeat_interleave(4).view(1, 1, 64, 16).view(E4M3)
    query, one = torch.zeros(1, 64, 256, device=device).half(), row.new_ones(1).int()
    with software_fp8(software):
        out = paged_decode_attention(
            query,
            values,
            values,
            one[None] - 1,
            one,
            block_scales=(torch.zeros_like(scales), scales),
        )
    torch.testing.assert_close(
        out, decode_nvfp4(values, scales)[0].half(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_decode(device, check, dtype):
    check(
        make([700, 0, 1, 63, -5, 65], device, dtype=dtype, head_dim=128), k_scale=0.7, v_scale=3.0
    )


@pytest.mark.parametrize(
    "dims", slow_but([(16, 16), (80, 48), (96, 96), (192, 128), (256, 256), (512, 512)], (80, 48))
)
@pytest.mark.parametrize("tokens", [None, [40, 2]])
def test_any_head_size(device, check, dims, tokens):
    check(make([100, 9], device, head_dim=dims[0], value_dim=dims[1], tokens=tokens))


def test_one_process_meets_several_sizes(device, check):
    """Sizes that have varied are planned as symbols."""
    for rows, head_dim, page_size in ((1, 64, 16), (2, 128, 5)):
        inputs = make([9] * rows, device, head_dim=head_dim, page_size=page_size)
        check(inputs)
        pool = inputs.tensors[1:3], inputs.options["block_scales"]
        check_append(*inputs.query.chunk(2, 1), *pool, torch.arange(rows, device=device))


@pytest.mark.parametrize("seed", slow_but(range(24), 0, 1, 2, 3))
def test_random_options(device, check, seed):
    pick = lambda *choices: random.choice(choices)  # noqa: E731
    tokens, kv_heads = pick(None, 3, 20, [1, 37, 4]), pick(1, 2)
    heads, tree = kv_heads * pick(1, 4, 7, 16), tokens in (3, 20) and pick(False, True)
    inputs = make(
        [random.randint(40, 300) for _ in range(3)], device, heads=heads, kv_heads=kv_heads,
        tokens=tokens, head_dim=pick(64, 128), page_size=pick(1, 5, 16, 64), layout=pick(*LAYOUTS),
        flat_table=pick(False, True), window=None if tree else pick(None, 50),
        dtype=pick(torch.bfloat16, torch.float16),
    )  # fmt: skip
    options = {
        "softcap": 20.0,
        "sinks": torch.randn(heads, device=device),
        "alibi_slopes": torch.rand(heads, device=device) / 8,
        "k_scale": torch.rand(kv_heads, device=device) + 0.5,
        "v_scale": torch.rand(kv_heads, device=device) + 0.5,
        "first_keys": torch.tensor([0, 19, 3], device=device),
        "batch_invariant": True,
    }
    options = {name: value for name, value in options.items() if pick(False, True)}
    check(inputs, **options, tree_mask=random_tree(tokens, device) if tree else None)


def test_shared_prefix(device, check):
    inputs = make([200, 150, 170], device, poison=False)
    share_prefixes(inputs, [0, 3], [128])
    check(inputs, v_scale=2.0)


@pytest.mark.parametrize("size", [2**-9, 448.0])
def test_extreme_block_scales(device, size):
    inputs = make([130], device, dtype=torch.float16)
    for scales in inputs.options["block_scales"]:
        scales.copy_(torch.full(scales.shape, size))
    (query, *rest), scale = inputs.tensors, 1 / 3 / size  # which gives values of about 1
    options = {**inputs.options, "k_scale": scale, "v_scale": scale}
    exact = reference.paged_decode_attention(query.double(), *rest, **options)
    assert_attention_close(paged_decode_attention(query, *rest, **options), exact)


def usual_calls():
    inputs = make([600, 600], "cpu", heads=32, kv_heads=8, head_dim=128)
    paged_decode_attention(*inputs.tensors, **inputs.options)
    new = inputs.query[:, :8]
    append_kv(new, new, *inputs.tensors[1:3], inputs.seq_lens, k_scale=0.5, **inputs.options)


def widest_calls():
    for head_dim in (96, 256, 512):
        for invariant in (False, True):
            inputs = make([600, 600], "cpu", heads=16, head_dim=head_dim, tokens=[1, 200])
            paged_decode_attention(*inputs.tensors, **inputs.options, batch_invariant=invariant)


@pytest.mark.host
@pytest.mark.parametrize("arch", slow_but(CARDS, 90))
def test_each_word_is_unpacked_once_and_in_registers(arch):
    decode, _, append = compile_without_gpu(usual_calls, arch)
    assert decode.ptx.count("0x8E008E00") == 128  # 64 keys and values, over 64 threads, in pairs
    assert "kWidth = 4" not in decode.ttgir
    assert decode.ttgir.count("async_commit_group") == 3 * 4  # all four loads, at each stage
    assert decode.shared_memory < 24 << 10
    assert decode.spilled_bytes == 0 and append.spilled_bytes <= 32


@pytest.mark.host
@pytest.mark.slow
def test_the_widest_heads_fit(arch):
    kernels = [k for k in compile_without_gpu(widest_calls, arch) if "attention" in k.name]
    assert len(kernels) >= 6


def test_serves(device):
    inputs = make([70, 3], device)
    assert_serves(lambda: paged_decode_attention(*inputs.tensors, **inputs.options), device)

    def append():
        key, value = inputs.query.chunk(2, 1)
        append_kv(key, value, *inputs.tensors[1:3], inputs.seq_lens, **inputs.options)
        return inputs.key_cache, inputs.options["block_scales"][1]

    assert_serves(append, device)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda keys, scales: (keys, None), TypeError, "block_scales for NVFP4"),
        (lambda keys, scales: (keys, scales), TypeError, r"expected \(key_scales, value_scales\)"),
        (lambda keys, scales: (keys, (scales, None)), TypeError, "value_scales is a NoneType"),
        (lambda keys, scales: (keys, (scales.float(), scales)), TypeError, "key_scales has dtype"),
        (lambda keys, scales: (keys, (scales, scales[:1])), ValueError, "value_scales has shape"),
        (lambda keys, scales: (keys.view(E4M3), (scales, scales)), TypeError, "key_cache has dtype"),
        (lambda keys, scales: (keys[..., :12], (scales, scales)), ValueError, "whole blocks"),
        (lambda keys, scales: (keys[..., 1:9], (scales, scales)), ValueError, "odd addresses"),
    ],
)  # fmt: skip
def test_bad_arguments(device, change, error, message):
    inputs = make([20], device)
    query, keys, values, table, lengths = inputs.tensors
    keys, block_scales = change(keys, inputs.options["block_scales"][0])
    with pytest.raises(error, match=message):
        paged_decode_attention(query, keys, values, table, lengths, block_scales=block_scales)
    with pytest.raises(error, match=message):
        append_kv(query[:, :2], query[:, 2:], keys, values, lengths, block_scales=block_scales)
