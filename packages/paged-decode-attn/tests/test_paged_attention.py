import pytest
import torch

from kernel_testing import assert_same_bits, software_fp8, sparse_view
from kernel_testing.inputs.paged import LAYOUTS, make_paged_inputs
from paged_decode_attn import fish_decode_kvcache_attn_triton, paged_decode_attention

SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 32}
LENGTHS = [700, 0, 1, 63, -5, 64, 65, 130]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_lengths(device, check, dtype):
    out, lse = check(make_paged_inputs(LENGTHS, device, dtype=dtype, **SMALL))
    assert not out[[1, 4]].any()
    assert lse[[1, 4]].isneginf().all()


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (7, 1), (32, 8), (32, 2), (71, 1)])
def test_any_group(device, check, heads, kv_heads):
    check(make_paged_inputs([300, 17], device, heads=heads, kv_heads=kv_heads, head_dim=128))


@pytest.mark.parametrize(
    "dims", [(8, 8), (24, 40), (80, 80), (104, 64), (192, 128), (256, 256), (512, 512)]
)
def test_any_head_size(device, check, dims):
    head_dim, value_dim = dims
    check(
        make_paged_inputs(
            [200, 9], device, heads=4, kv_heads=2, head_dim=head_dim, value_dim=value_dim
        )
    )


@pytest.mark.parametrize("page_size", [1, 3, 48, 1024])
def test_any_page_size(device, check, page_size):
    check(make_paged_inputs([333, 48], device, page_size=page_size, **SMALL))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pools_are_read_in_place(device, check, layout):
    check(make_paged_inputs([150, 20], device, layout=layout, index_dtype=torch.int64, **SMALL))


def test_unaligned_and_strided_query(device, check):
    inputs = make_paged_inputs([150, 20], device, **SMALL)
    check(inputs)
    inputs.query = torch.randn(4, 2, 35, device=device).bfloat16()[..., 1:33].transpose(0, 1)
    check(inputs)


@pytest.mark.parametrize("rows", [31, 32, 33, 256, 257, 530])
def test_batches_around_the_scan_widths(device, check, rows):
    lengths = [row % 3 * (row % 7 == 0) for row in range(rows)]
    lengths[1], lengths[-1] = 900, 4000
    check(make_paged_inputs(lengths, device, heads=2, kv_heads=1, head_dim=32))


@pytest.mark.parametrize("tokens", [1, 4, 9, 70])
def test_several_tokens(device, check, tokens):
    check(make_paged_inputs([300, 70, 2, 0], device, tokens=tokens, **SMALL))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_prefill_and_decode_in_one_call(device, check, batch_invariant):
    lengths, tokens = [1300, 90, 5, 200, 40, 600], [1, 90, 0, 45, 3, 8]
    inputs = make_paged_inputs(lengths, device, tokens=tokens, heads=16, kv_heads=1, head_dim=32)
    check(inputs, batch_invariant=batch_invariant)


@pytest.mark.parametrize("heads", [4, 8])
def test_ragged_fp8_rows_around_the_query_tile(device, check, heads):
    shape = {"heads": heads, "kv_heads": 1, "cache_dtype": torch.float8_e4m3fn}
    check(make_paged_inputs([900, 300, 500, 40, 200], device, tokens=[1, 4, 5, 8, 9], **shape))


@pytest.mark.parametrize("padding", [2, 50])
def test_tokens_of_no_row_give_zeros(device, check, padding):
    inputs = make_paged_inputs([40, 50], device, tokens=[1, 2], **SMALL)
    inputs.query = torch.nn.functional.pad(inputs.query, (0, 0, 0, 0, 1, padding), value=torch.nan)
    inputs.options["cu_seqlens_q"] += 1
    out, _ = check(inputs)
    assert not out[0].any()
    assert not out[4:].any()


@pytest.mark.parametrize("tokens", [None, 3, [1, 50, 2]])
@pytest.mark.parametrize("window", [1, 100])
def test_window_reads_only_its_pages(device, check, window, tokens):
    check(make_paged_inputs([500, 100, 7], device, window=window, tokens=tokens, **SMALL))


@pytest.mark.parametrize(("scale", "softcap"), [(None, 1.5), (1e30, 30.0), (None, 1e6)])
def test_softcap(device, check, scale, softcap):
    check(make_paged_inputs([300, 5], device, **SMALL), scale=scale, softcap=softcap)


def test_sinks_join_once_however_a_row_is_split(device, check):
    sinks = torch.tensor([6.0, -torch.inf, 0.0, 9.0], device=device)
    check(make_paged_inputs([900, 3, 0], device, **SMALL), sinks=sinks)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi(device, check, shape):
    slopes = torch.rand(shape, device=device) / 4
    check(make_paged_inputs([300, 20], device, tokens=2, **SMALL), alibi_slopes=slopes, lookahead=1)


@pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale_shape", [None, (), (2,)])
def test_fp8_cache(device, check, cache_dtype, scale_shape):
    scales = [0.7, 1.9] if scale_shape is None else torch.rand(2, *scale_shape, device=device) + 0.5
    inputs = make_paged_inputs([400, 30], device, cache_dtype=cache_dtype, **SMALL)
    check(inputs, k_scale=scales[0], v_scale=scales[1])


@pytest.mark.parametrize("cache_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("software", [False, True])
@pytest.mark.parametrize("heads", [32, 128], ids=["as pairs", "as bytes"])
def test_every_fp8_byte_in_even_and_odd_channels(device, cache_dtype, software, heads):
    """With one key, the output is its value, and a one-hot query's LSE is one of its channels."""
    codes = torch.arange(256, device=device).byte()
    values = torch.stack([codes, codes.roll(1)]).view(cache_dtype)[:, None, None]
    keys = values.float().nan_to_num(0, 0, 0).to(cache_dtype)
    table, lengths = torch.arange(2, device=device)[:, None], codes.new_ones(2).int()
    for one_hots in torch.eye(256, device=device).half().split(heads):
        with software_fp8(software):
            out, lse = paged_decode_attention(
                one_hots.expand(2, -1, -1), keys, values, table, lengths, scale=1, return_lse=True
            )
        expected = values[:, 0].half().expand_as(out)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
        channels = keys[:, 0, 0].float()[:, one_hots.argmax(1)]
        torch.testing.assert_close(lse, channels, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dims", [(128, 128), (104, 40), (16, 64)])
def test_fp8_pool_at_an_odd_address(device, check, dims):
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": dims[0], "value_dim": dims[1]}
    inputs = make_paged_inputs([300, 9], device, cache_dtype=torch.float8_e4m3fn, **sizes)
    expected, _ = check(inputs, batch_invariant=True)
    for name in ("key_cache", "value_cache"):
        cache = getattr(inputs, name)
        setattr(inputs, name, cache.new_empty(cache.numel() + 1)[1:].view_as(cache).copy_(cache))
    assert_same_bits(check(inputs, batch_invariant=True)[0], expected)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_fp8_cache_with_queries_outside_fp16(device, check, size):
    inputs = make_paged_inputs([100], device, cache_dtype=torch.float8_e4m3fn, **SMALL)
    inputs.query *= size
    check(inputs, scale=0.2 / size)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("dims", "layout", "tokens"),
    [((576, 512), "mla", None), ((320, 256), "mla", [2, 20]), ((576, 512), "token-major", 2)],
)
def test_mla(device, check, dims, layout, tokens, cache_dtype):
    sizes = {"heads": 16, "kv_heads": 1, "head_dim": dims[0], "value_dim": dims[1]}
    check(
        make_paged_inputs(
            [200, 33], device, layout=layout, tokens=tokens, cache_dtype=cache_dtype, **sizes
        )
    )


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_mixed_batch_with_heads_of_512(device, check, cache_dtype):
    shape = {"heads": 4, "kv_heads": 1, "head_dim": 512, "cache_dtype": cache_dtype}
    check(make_paged_inputs([300, 70], device, tokens=[1, 20], **shape))


def test_values_with_the_keys_strides_but_their_own_memory(device, check):
    inputs = make_paged_inputs(
        [90], device, heads=2, kv_heads=1, head_dim=96, value_dim=64, layout="mla"
    )
    shared, separate = inputs.value_cache, (-inputs.key_cache)[..., :64]
    for values in (shared, shared, separate, separate, shared):
        inputs.value_cache = values
        check(inputs)


def test_flat_table(device, check):
    check(make_paged_inputs(LENGTHS, device, flat_table=True, page_size=1, **SMALL))


def test_pool_past_32_bit_offsets(device, check):
    inputs = make_paged_inputs([40], device, **SMALL)
    inputs.key_cache = sparse_view(inputs.key_cache, 2**30 + 1024)
    check(inputs)


def test_batch_invariant_row_ignores_its_company(device):
    inputs = make_paged_inputs([2100, 40, 700, 1100], device, **SMALL)
    query, keys, values, table, lengths = inputs.tensors

    def run(query, rows, **options):
        return paged_decode_attention(
            query,
            keys,
            values,
            table[rows],
            lengths[rows],
            batch_invariant=True,
            return_lse=True,
            **options,
        )

    alone = run(query[:1], [0])
    mixed = torch.cat([query[1:2].expand(35, -1, -1), query[:1]])
    bounds = torch.tensor([0, 35, 36], device=device)
    for results in (
        run(query[[3, 2, 1, 0]], [3, 2, 1, 0]),
        run(mixed, [1, 0], cu_seqlens_q=bounds),
    ):
        for result, expected in zip(results, alone, strict=True):
            assert_same_bits(result[-1:], expected)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_small_scratch_budget(device, check, monkeypatch, batch_invariant):
    monkeypatch.setattr("paged_decode_attn._paged.schedule.SCRATCH_BYTES", 20_000)
    check(
        make_paged_inputs([1100, 3, 600, 0, 1500], device, **SMALL), batch_invariant=batch_invariant
    )


def test_fish_speech_wrapper_trusts_only_the_lengths(device):
    inputs = make_paged_inputs([300, 20], device, **SMALL)
    out, nothing = torch.empty_like(inputs.query), torch.empty(0, device=device)
    result = fish_decode_kvcache_attn_triton(
        *inputs.tensors, out, scale=0.3, max_seq_len=1, small_path_max_seq_len=1024,
        long_split_tokens=1024, partial_m=nothing, partial_l=nothing, partial_acc=nothing,
    )  # fmt: skip
    assert result is out
    assert_same_bits(out, paged_decode_attention(*inputs.tensors, scale=0.3))


@pytest.mark.parametrize("tokens", [None, [3, 40, 1, 2]])
def test_first_keys_hide_left_padding(device, check, tokens):
    inputs = make_paged_inputs([900, 300, 70, 9], device, tokens=tokens, heads=4, kv_heads=2)
    first_keys = torch.tensor([517, 5, -3, 50], device=device)
    for row in (0, 1):
        hidden = torch.arange(int(first_keys[row]), device=device)
        inputs.value_cache[inputs.block_table[row, hidden // 16], hidden % 16] = torch.nan
    inputs.block_table[0, :32] = -1
    out, _ = check(inputs, first_keys=first_keys, validate=True)
    assert (out.isfinite().all(), out[-1].any()) == (True, False)
