import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernel_testing import Guarded, assert_same_bits, every_value, poisoned, sparse_view
from kernel_testing.inputs.mla import MODELS, make_latents, make_paging
from mla_fp8_pack import gather_latent_cache, reference, write_latent_cache

DEEPSEEK = MODELS["DeepSeek V3"]
FORMATS = [("flat", torch.float8_e4m3fn), ("flat", torch.float8_e5m2), ("tiled", torch.uint8)]


def round_trip(latent, k_pe, paging, page_size, layout, cache_dtype, **options):
    """Write into padded pages and gather again, comparing bytes with the reference both ways."""
    device, dtype, tokens = latent.device, latent.dtype, len(paging.slots)
    row = 656 if layout == "tiled" else latent.shape[1] + k_pe.shape[-1]
    pool = Guarded((paging.pages, page_size * row), cache_dtype, device, row_gap=48)
    cache = pool.tensor.unflatten(1, (page_size, row))
    expected = cache.clone()
    write_latent_cache(latent, k_pe, cache, paging.slots, layout=layout, **options)
    reference.write_latent_cache(latent, k_pe, expected, paging.slots, layout=layout, **options)
    pool.assert_intact()
    if layout == "tiled":
        assert_same_bits(cache[..., :528], expected[..., :528])
        ropes = (rows[..., 528:].view(torch.bfloat16) for rows in (cache, expected))
        assert_same_bits(*ropes, any_nan=True)
    else:
        assert_same_bits(cache, expected)

    arguments = (cache, paging.block_table, paging.cu_seqlens, tokens + 2)
    wanted = reference.gather_latent_cache(*arguments, layout=layout, dtype=dtype, **options)
    out = Guarded(wanted.shape, dtype, device, row_gap=16)
    gather_latent_cache(*arguments, layout=layout, dtype=dtype, out=out.tensor, **options)
    assert_same_bits(out.tensor, wanted, any_nan=True)
    out.assert_intact()
    assert not out.tensor[tokens:].any()
    return out.tensor[:tokens]


@pytest.mark.usefixtures("_both_encoders")
@pytest.mark.parametrize(("layout", "cache_dtype"), FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value(device, dtype, layout, cache_dtype):
    values = every_value(dtype, device)
    latent = torch.cat([values, values[torch.randperm(len(values))]]).view(256, 512)
    scale = {"scale": 0.37} if layout == "flat" else {}
    paging = make_paging([256], 64, device)
    round_trip(latent, latent[:, 100:164], paging, 64, layout, cache_dtype, **scale)


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=40),
    page_size=st.sampled_from([3, 16]),
    model=st.sampled_from(["DeepSeek V3", "GLM-5.3-Flash", "MiniCPM3", "Mistral Small 4"]),
    tiled=st.booleans(),
)
def test_round_trip_is_within_fp8_error(device, lengths, page_size, model, tiled):
    dims, tokens = MODELS[model], sum(lengths)
    layout = "tiled" if tiled and dims.latent == 512 else "flat"
    latent, k_pe = make_latents(tokens + 3, dims, device)
    scale = {"scale": torch.tensor(0.05, device=device)} if layout == "flat" else {}
    paging = make_paging(lengths, page_size, device)
    gathered = round_trip(latent, k_pe, paging, page_size, layout, torch.uint8, **scale)
    original = torch.cat([latent, k_pe], 1)[:tokens]
    torch.testing.assert_close(gathered[:, : original.shape[1]], original, rtol=0.07, atol=1e-4)
    assert not gathered[:, original.shape[1] :].any()


@pytest.mark.parametrize(("layout", "cache_dtype"), FORMATS)
def test_nan_never_reaches_another_token(device, layout, cache_dtype):
    latent, k_pe = make_latents(9, DEEPSEEK, device)
    paging = make_paging([9], 16, device)
    expected = round_trip(latent, k_pe, paging, 16, layout, cache_dtype).clone()
    latent[4], k_pe[4], expected[4] = torch.nan, torch.nan, torch.nan
    assert_same_bits(
        round_trip(latent, k_pe, paging, 16, layout, cache_dtype), expected, any_nan=True
    )


def test_starts_and_many_sequences(device):
    lengths = [2 * (row % 50 == 0) for row in range(1100)] + [40]
    paging = make_paging([length + 5 for length in lengths], 16, device)
    cache = torch.randint(120, (paging.pages, 16, 576), dtype=torch.uint8, device=device)
    bounds = torch.tensor([0, *lengths], device=device).cumsum(0)
    arguments = (cache, paging.block_table, bounds, sum(lengths))
    starts = torch.randint(6, (len(lengths),), device=device)
    actual = gather_latent_cache(*arguments, starts=starts, validate=True)
    assert_same_bits(actual, reference.gather_latent_cache(*arguments, starts=starts))


@pytest.mark.parametrize("bad", [32, 2**40])
def test_bad_slots_are_dropped(device, bad):
    latent, k_pe = make_latents(3, DEEPSEEK, device)
    cache = Guarded((2, 16, 576), torch.uint8, device)
    slots = torch.tensor([-1, bad, 31], device=device)
    with pytest.raises(ValueError, match=f"slots is {bad} in row 1"):
        write_latent_cache(latent, k_pe, cache.tensor, slots, validate=True)
    assert (cache.tensor == 0xFF).all()
    write_latent_cache(latent, k_pe, cache.tensor, slots)
    cache.assert_intact()
    assert (cache.tensor != 0xFF).any(-1).flatten().nonzero().tolist() == [[31]]


@pytest.mark.parametrize(
    ("page", "start"), [(-1, 0), (2, 0), (2**40, 0), (0, -20), (0, 16), (0, 2**62)]
)
def test_bad_pages_and_starts_give_nan_in_their_row_alone(device, page, start):
    cache = torch.full((2, 16, 576), 0x38, dtype=torch.uint8, device=device)
    table, bounds, starts = (
        torch.tensor(x, device=device) for x in ([[1], [page]], [0, 2, 5], [0, start])
    )
    result = gather_latent_cache(cache, table, bounds, 5, starts=starts)
    assert (result[:2] == 1).all()
    assert result[2:].isnan().all()
    assert_same_bits(
        result, reference.gather_latent_cache(cache, table, bounds, 5, starts=starts), any_nan=True
    )
    with pytest.raises(ValueError, match="row 1"):
        gather_latent_cache(cache, table, bounds, 5, starts=starts, validate=True)


def test_offsets_past_32_bits(device):
    latent, k_pe = make_latents(32, DEEPSEEK, device)
    paging = make_paging([32], 16, device)
    cache = sparse_view(poisoned((3, 16, 576), torch.uint8, device), 2**31 + 4096)
    write_latent_cache(latent, k_pe, cache, paging.slots)
    gathered = gather_latent_cache(cache, paging.block_table, paging.cu_seqlens, 32)
    assert_same_bits(gathered, round_trip(latent, k_pe, paging, 16, "flat", torch.uint8))
