"""`rotate_and_write_latent` against its steps, each done alone."""

import pytest
import torch

from kernel_testing import Guarded, assert_close_to_float64, assert_same_bits, assert_serves
from mla_fp8_pack import reference, rotate_and_write_latent, write_latent_cache

POSITIONS = 50


def arguments(device, tokens=5, heads=3, rank=512, rope=64, row=576, dtype=torch.bfloat16):
    joint = torch.randn(tokens, rank + rope, device=device).to(dtype)
    angles = torch.rand(POSITIONS, rope // 2, device=device) * 7
    return {
        "q_pe": torch.randn(tokens, heads, 16 + rope, device=device).to(dtype)[..., 16:],
        "latent": joint[:, :rank],
        "k_pe": joint[:, rank:],
        "positions": torch.randint(POSITIONS, (tokens,), device=device),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], 1),
        "cache": torch.full((tokens // 4 + 2, 4, row), 7, dtype=torch.uint8, device=device),
        "slots": torch.randperm(tokens + 3, device=device)[:tokens].int(),
    }


def assert_like_reference(given, **options):
    expected = {**given, "cache": given["cache"].clone()}
    query = reference.rotate_and_write_latent(**expected, **options)
    guarded = Guarded(query.shape, query.dtype, query.device, row_gap=8)
    rotate_and_write_latent(**given, **options, out=guarded.tensor)
    guarded.assert_intact()
    assert_same_bits(guarded.tensor, query, any_nan=True)
    assert_same_bits(given["cache"], expected["cache"])
    return query


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"heads": 40, "row": 656}, {"layout": "tiled"}),
        ({"heads": 128, "tokens": 9, "dtype": torch.float16}, {"scale": 0.3}),
        ({"heads": 1, "rank": 100, "rope": 22, "row": 122}, {}),
    ],
)
def test_bits_are_the_references(device, shape, options, interleaved):
    given = arguments(device, **shape)
    given["cos_sin"] = given["cos_sin"].to(shape.get("dtype", torch.float32))
    assert_like_reference(given, **options, interleaved=interleaved)


@pytest.mark.parametrize("interleaved", [True, False])
def test_rotation_is_a_product_of_complex_numbers(device, interleaved):
    given = arguments(device)
    turns = torch.complex(*given["cos_sin"].double()[given["positions"], None].chunk(2, -1))
    places = torch.arange(64, device=device)
    real, imaginary = places.view(32, 2).T if interleaved else places.view(2, 32)
    query = given["q_pe"].double()
    product = torch.complex(query[..., real], query[..., imaginary]) * turns
    query[..., real], query[..., imaginary] = product.real, product.imag
    out = rotate_and_write_latent(**given, interleaved=interleaved)
    assert_close_to_float64(out, query, ulps=0.5, atol=1e-6)


@pytest.mark.parametrize(("rank", "layout", "row"), [(512, "tiled", 656), (96, "flat", 160)])
def test_stored_bytes_are_those_of_the_normed_and_rotated_row(device, rank, layout, row):
    given = arguments(device, rank=rank, row=row)
    weight = torch.randn(rank, device=device).bfloat16()
    expected, wide = given["cache"].clone(), torch.zeros(3, 4, rank + 64, device=device).bfloat16()
    rotate_and_write_latent(**given, norm_weight=weight, eps=0.1, layout=layout)
    rotate_and_write_latent(**{**given, "cache": wide}, norm_weight=weight, eps=0.1)
    rows, latent = wide.flatten(0, 1)[given["slots"]], given["latent"].double()
    normed = latent * (latent.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight
    assert_close_to_float64(rows[:, :rank], normed, ulps=1.5)  # it is rounded twice
    write_latent_cache(rows[:, :rank], rows[:, rank:], expected, given["slots"], layout=layout)
    assert_same_bits(given["cache"], expected)


def test_bad_positions_and_slots_are_not_followed(device):
    given = arguments(device, tokens=6)
    given["positions"][:2] = torch.tensor([-1, POSITIONS])
    given["slots"] = torch.tensor([0, 1, -1, 12, 5], device=device)
    query = assert_like_reference(given)
    assert query.isnan().flatten(1).all(1).tolist() == [True] * 2 + [False] * 4
    assert (given["cache"] != 7).any(-1).flatten().nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"q_pe": g["q_pe"][..., :32]}, "q_pe has shape"),
        (lambda g: {"cos_sin": g["cos_sin"][:, :32]}, "cos_sin has shape"),
        (lambda g: {"positions": g["positions"][:2]}, "positions has shape"),
        (lambda g: {"positions": g["positions"] * 0 - 4, "validate": True}, "positions is -4"),
        (lambda g: {"norm_weight": g["k_pe"][0]}, "norm_weight has shape"),
        (lambda g: {"cache": g["cache"][..., :528], "layout": "tiled"}, "none in rows of 528"),
        (lambda g: {"out": g["q_pe"]}, "overlap"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(device, change, message):
    given = arguments(device)
    with pytest.raises(ValueError, match=message):
        rotate_and_write_latent(**{**given, **change(given)})
    assert (given["cache"] == 7).all()


def test_serves(device):
    given = arguments(device)
    assert_serves(lambda: (rotate_and_write_latent(**given), given["cache"]), device)


@pytest.mark.gpu
def test_many_tokens(device):
    assert_like_reference(arguments(device, tokens=5000, heads=40, row=656), layout="tiled")
