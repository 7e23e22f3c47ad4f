"""Each way that the `hopper` family brings a tile: in boxes or by keys, widened or for FP8 dots."""

import pytest
import torch

from kernel_testing import assert_same_bits, capture
from kernel_testing.inputs.paged import assert_fp8_dots_close, make_paged_inputs
from paged_decode_attn import paged_decode_attention, reference
from paged_decode_attn._paged.choice import forced

E4M3, NVFP4 = torch.float8_e4m3fn, torch.uint8
STORAGES = pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3, NVFP4])
# A barrier that hangs cannot be interrupted, so the whole process must end.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600, method="thread")]


@pytest.fixture(autouse=True)
def _hopper(needs_family):
    needs_family("hopper")
    with forced("hopper"):
        yield


def mixed_batch(device, **shape):
    """Rows end inside a page, with one, and with a tile. All that follows them is NaN."""
    lengths, tokens = [1300, 90, 5, 2500, 0, 576, 30, 1536], [1, 90, 0, 245, 40, 8, 37, 130]
    return make_paged_inputs(lengths, device, tokens=tokens, **{"heads": 8, "kv_heads": 2, **shape})


def with_fp8_query(inputs):
    inputs.query = inputs.query.to(E4M3)
    return inputs


def attend(inputs, **options):
    return paged_decode_attention(*inputs.tensors, **inputs.options, **options)


def check_fp8(inputs, **options):
    """The scores have 14 bits."""
    out, lse = attend(inputs, return_lse=True, **options)
    exact, exact_lse = reference.paged_decode_attention(
        inputs.query.double(), *inputs.tensors[1:], return_lse=True, **inputs.options, **options
    )
    assert_fp8_dots_close(out, exact)
    torch.testing.assert_close(lse.double(), exact_lse, atol=5e-3, rtol=1e-3, equal_nan=True)


@STORAGES
@pytest.mark.parametrize("page_size", [5, 16, 256])
def test_whole_tiles_edges_and_bad_pages(device, check, cache_dtype, page_size):
    inputs = mixed_batch(device, page_size=page_size, cache_dtype=cache_dtype)
    check(inputs)
    inputs.block_table[3, 1], inputs.block_table[7, 0] = -1, len(inputs.key_cache)
    assert check(inputs)[0][-130:].isnan().all()


SHAPES = [
    {"page_size": 64, "window": 700, "layout": "head-major", "index_dtype": torch.int64},
    {"page_size": 192, "head_dim": 192, "value_dim": 128, "layout": "combined"},
    {"page_size": 128, "head_dim": 64, "kv_heads": 1, "flat_table": True},
    {"page_size": 32, "head_dim": 256, "layout": "side-by-side"},
]


@STORAGES
@pytest.mark.parametrize("shape", SHAPES)
def test_layouts_and_head_sizes(device, check, cache_dtype, shape):
    check(mixed_batch(device, cache_dtype=cache_dtype, **shape))


def test_boxes_are_wider_than_the_rows(device, check):
    check(mixed_batch(device, page_size=64, head_dim=40, value_dim=24, layout="side-by-side"))


def test_page_ids_are_not_cut_to_32_bits(device, check):
    inputs = mixed_batch(device, **SHAPES[0])
    inputs.block_table[7, 14] += 1 << 32
    assert check(inputs)[0][-130:].isnan().all()


def test_a_graph_follows_the_table_and_the_lengths(device):
    inputs = make_paged_inputs([2048] * 3, device, tokens=200, page_size=256, poison=False)
    graph, out = capture(lambda: attend(inputs))
    inputs.block_table.copy_(inputs.block_table.flip(0, 1))
    inputs.seq_lens.copy_(torch.tensor([1999, 256, 1280]))
    graph.replay()
    assert_same_bits(out, attend(inputs))


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3, NVFP4, "fp8 query"])
def test_invariant_bits_hold_across_page_sizes_and_in_decode(device, cache_dtype):
    stored = E4M3 if cache_dtype == "fp8 query" else cache_dtype
    inputs = make_paged_inputs([1400], device, tokens=150, page_size=256, cache_dtype=stored)
    if cache_dtype == "fp8 query":
        with_fp8_query(inputs)
    whole = attend(inputs, batch_invariant=True)
    query, keys, values, table, lengths = inputs.tensors

    def in_small_pages(cache):
        return cache.view(-1, 16, *cache.shape[2:])

    table = (16 * table[:, :, None] + torch.arange(16, device=device).int()).flatten(1)
    tensors = in_small_pages(keys), in_small_pages(values), table, lengths
    options = {name: tuple(map(in_small_pages, pair)) for name, pair in inputs.options.items()}
    assert_same_bits(
        paged_decode_attention(query, *tensors, **options, batch_invariant=True), whole
    )
    with forced("split"):
        last = paged_decode_attention(query[:, -1], *tensors, **options, batch_invariant=True)
    assert_same_bits(last, whole[:, -1])


@pytest.mark.parametrize("shape", [{"page_size": size} for size in (5, 16, 256)] + SHAPES)
def test_fp8_dots(device, shape):
    inputs = with_fp8_query(mixed_batch(device, cache_dtype=E4M3, **shape))
    check_fp8(inputs)
    check_fp8(inputs, scale=-0.05, k_scale=0.7, v_scale=1.5, q_scale=1.3)
    inputs.block_table[(0,) * (inputs.block_table.dim() - 1)][1290 // shape["page_size"]] = -1
    check_fp8(inputs)


def test_fp8_dots_with_options(device):
    inputs = with_fp8_query(mixed_batch(device, cache_dtype=E4M3))
    by_head = torch.rand(2, 8, device=device)
    scale = torch.tensor(0.8, device=device)
    check_fp8(inputs, softcap=20.0, sinks=by_head[0], alibi_slopes=by_head[1] / 50, q_scale=scale)


@pytest.mark.parametrize("scale", [1.0, 3e4, 1e30])
def test_fp8_dots_pair_each_weight_with_its_value(device, scale):
    """Each query is a key, which it then prefers by far to all others."""
    inputs = make_paged_inputs([2304], device, tokens=256, page_size=256, heads=8, cache_dtype=E4M3)
    inputs.key_cache.copy_(inputs.key_cache.float().sign())
    wanted = torch.randperm(2048, device=device)[:256]
    keys, values = (x.float()[inputs.block_table[0]].flatten(0, 1) for x in inputs.tensors[1:3])
    inputs.query = keys[None, wanted].to(E4M3)
    out = attend(inputs, scale=scale).float()
    torch.testing.assert_close(out, values[None, wanted], atol=1e-9, rtol=0)


@pytest.mark.parametrize("sink", [0.0, 14.0])
def test_the_error_of_fp8_dots_does_not_grow_with_the_length(device, monkeypatch, sink):
    """Values of one sign show what a long sum drops, and so do light keys after a heavy one."""
    monkeypatch.setattr("paged_decode_attn._paged.task_list.LEAST_PIECE_KEYS", 1 << 20)  # no cuts

    def error_at(length):
        inputs = make_paged_inputs([length], device, tokens=32, page_size=256, cache_dtype=E4M3)
        query, keys, values, table, _ = with_fp8_query(inputs).tensors
        values.copy_(values.float() + 2)
        query[..., 0], keys[..., 0] = 8, 0
        keys[table[0, 0], 0, :, 0] = sink * 128**0.5 / 8
        exact = reference.paged_decode_attention(query.double(), *inputs.tensors[1:])
        return float((attend(inputs) - exact).norm() / exact.norm())

    short, long = error_at(4096), error_at(131072)
    assert long < 1.25 * short + 0.002
    assert long < 0.015
