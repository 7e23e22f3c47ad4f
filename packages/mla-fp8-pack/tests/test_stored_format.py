"""Fixed bytes of each layout. Users store these: a change here breaks their caches."""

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


def test_v4_page(ops, device):
    """All rows' data come first, and then their scales. The second token is left unwritten."""
    row = row_of(TILES, ROPE, device)[:, [*range(448), *range(512, 576)]]
    data, scales = TILED_ROW[:448] + TILED_ROW[528:], bytes.fromhex("7f7f808077776900")
    cache = torch.zeros(1, 3, 584, dtype=torch.uint8, device=device)
    slots = torch.tensor([2, 0], device=device)
    ops.write_latent_cache(row.expand(2, -1), None, cache, slots, layout="v4")
    assert bytes(cache.flatten().tolist()) == data + bytes(576) + data + scales + bytes(8) + scales
    values = row_of(TILED_VALUES, ROPE, device)[:, [*range(448), *range(512, 576)]]
    assert_same_bits(read(ops, device, data + scales, layout="v4"), values)


@pytest.mark.parametrize(
    ("layout", "tiles", "stored", "values"),
    [
        (
            "v4.1",
            TILES,
            TILED_ROW[:512] + bytes.fromhex("7f" * 4 + "80" * 4 + "77" * 4 + "69" * 4),
            TILED_VALUES,
        ),
        (
            "v4.1-fp4",  # the scales are 1, 2 ** -9, 448 and 11 / 64
            [[6, -3, 0.75, 0.25], [0, 0, 0, -0.0], [9000, -448, 700, 0], [1, 0.3, -0.75, 0]],
            bytes.fromhex(
                "d702" * 32 + "0080" * 32 + "a703" * 32 + "470e" * 32
                + "38" * 8 + "01" * 8 + "7e" * 8 + "23" * 8
            ),
            [[6, -3, 1, 0], [0, 0, 0, -0.0], [2688, -448, 672, 0], [66 / 64, 22 / 64, -44 / 64, 0]],
        ),
    ],
    ids=["v4.1", "v4.1-fp4"],
)  # fmt: skip
def test_v41_rows(ops, device, layout, tiles, stored, values):
    cache, slots = torch.zeros(1, 2, len(stored), device=device).byte(), torch.tensor([1])
    ops.write_latent_cache(row_of(tiles, [], device), None, cache, slots.to(device), layout=layout)
    assert bytes(cache.flatten().tolist()) == bytes(len(stored)) + stored
    assert_same_bits(read(ops, device, stored, layout=layout), row_of(values, [], device))
