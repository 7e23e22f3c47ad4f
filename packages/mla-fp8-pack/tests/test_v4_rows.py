"""The three ops on the rows of DeepSeek V4 and V4.1."""

import pytest
import torch

from kernel_testing import Guarded, assert_same_bits, assert_serves, every_value, share_differing
from kernel_testing.inputs.mla import make_paging
from mla_fp8_pack import gather_latent_cache, reference, rotate_and_write_latent, write_latent_cache

ROW_BYTES = {"v4": 584, "v4.1": 528, "v4.1-fp4": 288}
each_layout = pytest.mark.parametrize("layout", ROW_BYTES)


def round_trip(rows, paging, page_size, layout, rope=0):
    """Through padded pages, comparing with the reference both ways."""
    device, tokens = rows.device, len(paging.slots)
    pool = Guarded((paging.pages, page_size * ROW_BYTES[layout]), torch.uint8, device, row_gap=48)
    cache = pool.tensor.unflatten(1, (page_size, -1))
    expected, parts = cache.clone(), (rows.split(512 - rope, 1) if rope else (rows, None))
    write_latent_cache(*parts, cache, paging.slots, layout=layout)
    reference.write_latent_cache(*parts, expected, paging.slots, layout=layout)
    pool.assert_intact()
    if layout != "v4" or not rows.isnan().any():  # a NaN in bf16 has many forms
        assert_same_bits(cache, expected)
    sequences, options = (paging.block_table, paging.cu_seqlens, tokens + 2), {"layout": layout}
    gathered = gather_latent_cache(cache, *sequences, **options, dtype=torch.float32)
    wanted = reference.gather_latent_cache(expected, *sequences, **options, dtype=torch.float32)
    assert_same_bits(gathered, wanted, any_nan=True)
    assert not gathered[tokens:].any()
    return gathered[:tokens]


@pytest.mark.usefixtures("_both_encoders")
@each_layout
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_every_value(device, dtype, layout):
    values = every_value(dtype, device)
    rows = torch.cat([values, values[torch.randperm(len(values))[:8192]]]).view(-1, 512)
    round_trip(rows, make_paging([len(rows)], 64, device), 64, layout)


@each_layout
@pytest.mark.parametrize(("page_size", "rope"), [(1, 0), (3, 64), (16, 64)])
def test_round_trip_is_within_the_formats_error(device, layout, page_size, rope):
    sizes = (torch.rand(20, 1, device=device) * 8 - 4).exp2()
    rows = (torch.randn(20, 512, device=device) * sizes).bfloat16()
    gathered = round_trip(rows, make_paging([7, 0, 13], page_size, device), page_size, layout, rope)
    errors = (gathered - rows).norm(dim=1) / rows.float().norm(dim=1)
    assert errors.max() < (0.12 if layout == "v4.1-fp4" else 0.035)
    assert torch.equal(gathered[:, 448:], rows[:, 448:].float()) == (layout == "v4")


@each_layout
def test_the_reader_takes_any_bytes(device, layout):
    cache = torch.randint(256, (2, 32, ROW_BYTES[layout]), dtype=torch.uint8, device=device)
    arguments = cache, torch.tensor([[1, 2, 0]]).to(device), torch.tensor([0, 96]).to(device), 96
    gathered, wanted = (
        gather(*arguments, layout=layout, dtype=torch.float32)
        for gather in (gather_latent_cache, reference.gather_latent_cache)
    )
    assert_same_bits(gathered, wanted, any_nan=True)
    assert gathered[32:64].isnan().all()


@each_layout
def test_bad_slots_are_dropped(device, layout):
    cache = Guarded((2, 4, ROW_BYTES[layout]), torch.uint8, device)
    rows, slots = torch.ones(3, 512, device=device).half(), torch.tensor([-1, 8, 2**40]).to(device)
    write_latent_cache(rows, None, cache.tensor, slots, layout=layout)
    cache.assert_intact()
    assert (cache.tensor == 0xFF).all()


@pytest.mark.parametrize(
    ("layout", "interleaved"), [("v4", True), ("v4.1", False), ("v4.1-fp4", True)]
)
def test_the_norm_spans_the_rope_and_precedes_its_rotation(device, layout, interleaved):
    rows, weight = torch.randn(8, 512).to(device).bfloat16(), torch.rand(512).to(device).bfloat16()
    rows[:, 448:] *= 4
    angles, places = torch.rand(8, 32, device=device) * 7, torch.arange(8, device=device)
    turning = places, torch.cat([angles.cos(), angles.sin()], 1)
    fused, apart, wanted = torch.zeros(3, 2, 4, ROW_BYTES[layout], device=device).byte()
    options = {"layout": layout, "interleaved": interleaved}
    for op, cache in (rotate_and_write_latent, fused), (reference.rotate_and_write_latent, wanted):
        given = rows[:, None, 448:], *rows.split(448, 1), *turning, cache, places
        op(*given, norm_weight=weight, **options)
    normed = weight * torch.nn.functional.rms_norm(rows.float(), (512,), eps=1e-6).bfloat16()
    latent, rope = normed.split(448, 1)
    rotated = rotate_and_write_latent(
        rope[:, None], latent, rope, *turning, apart, places, **options
    )
    assert max(share_differing(fused, apart), share_differing(fused, wanted)) < 1e-3
    write_latent_cache(latent, rotated, wanted, places, layout=layout)
    assert_same_bits(apart, wanted)


@pytest.mark.slow
def test_serves(device):
    rows, paging = torch.randn(8, 512, device=device).bfloat16(), make_paging([8], 4, device)
    cache = torch.zeros(paging.pages, 4, 584, dtype=torch.uint8, device=device)

    def write():
        write_latent_cache(rows, None, cache, paging.slots, layout="v4")
        return cache

    assert_serves(write, device)
    sequences = paging.block_table, paging.cu_seqlens, 8
    assert_serves(lambda: gather_latent_cache(cache, *sequences, layout="v4"), device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"layout": "v4.1"}, 'rows of 584 bytes; the "v4.1" layout expects 528'),
        (lambda g: {"cache": g["cache"][:, ::2]}, "uses a page as a whole"),
        (lambda g: {"k_pe": g["latent"][:, :64]}, "latent has 512 channels and k_pe 64"),
        (lambda g: {"latent": g["latent"][:, :448]}, "latent has 448 channels and k_pe 0"),
        (lambda g: {"scale": 0.5}, "scale was given"),
    ],
)
def test_refusals(device, change, message):
    cache = torch.zeros(2, 4, 584, dtype=torch.uint8, device=device)
    given = {"latent": torch.ones(1, 512, device=device).half(), "k_pe": None, "cache": cache}
    given.update(slots=torch.tensor([0], device=device), layout="v4")
    with pytest.raises(ValueError, match=message):
        write_latent_cache(**{**given, **change(given)})
    assert not cache.any()
