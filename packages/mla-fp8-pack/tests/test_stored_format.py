"""Fixed bytes of both layouts. Users store these: a change here breaks their caches."""

import struct

import pytest
import torch

import mla_fp8_pack
from kernel_testing import assert_same_bits

pytestmark = [
    pytest.mark.usefixtures("_both_encoders"),
    pytest.mark.parametrize(
        "ops", [mla_fp8_pack, mla_fp8_pack.reference], ids=["kernel", "reference"]
    ),
]

# Each tile repeats four values, the first of them its largest.
TILES = [[448, -1, 0.5, 0], [-450, 3, 2**-8, -0.0], [1, 0.3, -0.75, 0], [0, 0, 0, 0]]
ROPE = [1, -2, 0.15625, 256]
TILED_ROW = bytes.fromhex(
    "7eb83000" * 32 + "f63c0180" * 32 + "786af400" * 32 + "00000000" * 32
    + "0000803f" + "00000040" + "0000803b" + "00000039"  # 1, 2, 2 ** -8 and 2 ** -13
    + "803f00c0203e8043" * 16
)  # fmt: skip
TILED_VALUES = [[448, -1, 0.5, 0], [-448, 3, 2**-8, -0.0], [1, 0.3125, -0.75, 0], [0, 0, 0, 0]]
FLAT_ROW = bytes.fromhex(  # with a scale of 0.5
    "7ec03800" * 32 + "fe4c0480" * 32 + "4032bc00" * 32 + "00000000" * 32 + "40c82a7e" * 16
)


def row_of(tiles, rope, device):
    values = [value for tile in tiles for value in tile * 32] + rope * 16
    return torch.tensor([values], device=device).bfloat16()


def written(ops, device, size, **options):
    row, cache = (
        row_of(TILES, ROPE, device),
        torch.zeros(1, 1, size, dtype=torch.uint8, device=device),
    )
    ops.write_latent_cache(
        row[:, :512], row[:, 512:], cache, torch.tensor([0], device=device), **options
    )
    return bytes(cache.flatten().tolist())


def read(ops, device, stored, **options):
    cache = torch.tensor([[list(stored)]], dtype=torch.uint8, device=device)
    table, bounds = torch.tensor([[0]], device=device), torch.tensor([0, 1], device=device)
    return ops.gather_latent_cache(cache, table, bounds, 1, **options)


def test_flat_row(ops, device):
    assert written(ops, device, 576, scale=0.5) == FLAT_ROW
    tiles = [[224, -1, 0.5, 0], [-224, 3, 2**-8, -0.0], *TILED_VALUES[2:]]
    assert_same_bits(
        read(ops, device, FLAT_ROW, scale=0.5), row_of(tiles, [*ROPE[:3], 224], device)
    )


def test_tiled_row(ops, device):
    assert written(ops, device, 656, layout="tiled") == TILED_ROW
    assert_same_bits(
        read(ops, device, TILED_ROW, layout="tiled"), row_of(TILED_VALUES, ROPE, device)
    )


def test_tiled_reader_takes_any_scale(ops, device):
    stored = b"\x38" * 512 + struct.pack("<4f", 0.3, 7.0, 1e-3, 100.5) + bytes(128)
    expected = row_of([[scale] * 4 for scale in (0.3, 7.0, 1e-3, 100.5)], [0] * 4, device)
    assert_same_bits(read(ops, device, stored, layout="tiled"), expected)


def test_tiled_row_without_its_rope(ops, device):
    latent, cache = row_of(TILES, [], device), torch.zeros(1, 1, 528, device=device).byte()
    ops.write_latent_cache(latent, None, cache, torch.tensor([0], device=device), layout="tiled")
    assert bytes(cache.flatten().tolist()) == TILED_ROW[:528]
    assert_same_bits(
        read(ops, device, TILED_ROW[:528], layout="tiled"), row_of(TILED_VALUES, [], device)
    )


def test_flat_row_of_16_bits(ops, device):
    row, slots = row_of(TILES, ROPE, device), torch.tensor([0, 1], device=device)
    cache = torch.zeros_like(row)[None]
    ops.write_latent_cache(row[:, :512], row[:, 512:], cache, slots[:1])
    assert_same_bits(cache[0], row)
    assert_same_bits(ops.gather_latent_cache(cache, slots[None, :1], slots, 1), row)
