"""Each mended operation gives torch's result. On a GPU the same tests show that the hardware does."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kernel_testing import assert_same_bits, every_value


@triton.jit
def elementwise(first, second, out, OP: tl.constexpr, SIZE: tl.constexpr):
    offsets = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    x, y = tl.load(first + offsets), tl.load(second + offsets)
    if OP == "cast":
        result = x.to(out.dtype.element_ty)
    elif OP == "add":
        result = x + y
    elif OP == "sub":
        result = x - y
    elif OP == "mul":
        result = x * y
    elif OP == "lt":
        result = x < y
    elif OP == "fmax":
        result = tl.maximum(x, y)
    elif OP == "scale":
        result = -x * 1.5
    else:
        result = libdevice.exp(x)
    tl.store(out + offsets, result)


def run(op, first, second, dtype):
    out = torch.empty(first.shape, dtype=dtype, device=first.device)
    elementwise[(len(first) // 256,)](first, second, out, op, 256, enable_reflect_ftz=False)
    return out


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_casts_round_to_nearest_even_and_fp8_saturates(device, dtype):
    if (
        dtype.itemsize == 1
        and device.type == "cuda"
        and torch.cuda.get_device_capability() < (9, 0)
    ):
        pytest.skip("this card has no exact FP8 casts")
    ties = torch.arange(4096, device=device) / 1024 + 1
    wide = torch.cat([every_value(torch.bfloat16, device).float() * 1.001, ties])
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    assert_same_bits(
        run("cast", wide, wide, dtype), wide.clamp(-limit, limit).to(dtype), any_nan=True
    )
    narrow = every_value(dtype, device)
    assert_same_bits(run("cast", narrow, narrow, torch.float32), narrow.float(), any_nan=True)


@pytest.mark.parametrize("op", ["add", "sub", "mul", "lt", "fmax", "scale"])
def test_bf16_arithmetic(device, op):
    x, y = torch.randn(2, 1024, device=device).bfloat16()
    x[0] = torch.nan
    expected = -x * 1.5 if op == "scale" else getattr(torch, op)(x, y)
    assert_same_bits(run(op, x, y, expected.dtype), expected, any_nan=True)


def test_libdevice(device):
    x = torch.randn(256, device=device)
    assert_same_bits(run("exp", x, x, torch.float32), x.exp())


@triton.jit
def repeated_dot(matrix, product, sums, repeats):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    values, total = tl.load(matrix + offsets), tl.zeros([16, 16], tl.float32)
    for _ in range(repeats):
        total = tl.dot(values, values, total)
    tl.store(product + offsets, total)
    tl.store(sums + tl.arange(0, 16), tl.sum(values, 1))


def test_bf16_dot_and_sum_in_a_loop_with_a_run_time_bound(device):
    matrix = torch.randint(-9, 9, (16, 16), device=device).bfloat16()
    product, sums = torch.empty(16, 16, device=device), torch.empty(16, device=device)
    repeated_dot[(1,)](matrix, product, sums, 3)
    assert torch.equal(product, 3 * matrix.float() @ matrix.float())
    assert torch.equal(sums, matrix.float().sum(1))


@triton.jit
def tiled_dot(left, right, product, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    depth, columns = tl.arange(0, 128), tl.arange(0, 64)[None, :]
    queries = tl.load(left + rows * 128 + depth[None, :])
    keys = tl.trans(tl.load(right + tl.trans(columns) * 128 + depth[None, :]))
    tl.store(product + rows * 64 + columns, tl.dot(queries, keys))


def test_a_rows_dot_ignores_the_height_of_its_tile(device):
    left, right = (torch.randn(rows, 128, device=device).bfloat16() for rows in (128, 64))
    low, high = torch.empty(2, 128, 64, device=device)
    tiled_dot[(8,)](left, right, low, 16)
    tiled_dot[(1,)](left, right, high, 128)
    assert_same_bits(low, high)
    torch.testing.assert_close(low.double(), left.double() @ right.double().T, atol=1e-4, rtol=0)


@triton.jit
def copy_if_positive(source, out, flag):
    offsets = tl.arange(0, 4)
    tl.store(out + offsets, tl.load(source + offsets, tl.load(flag) > 0, other=-1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("flag", "expected"), [(2, [0, 1, 2, 3]), (0, [-1] * 4)])
def test_a_scalar_comparison_masks_a_block(device, dtype, flag, expected):
    source = torch.arange(4, device=device)
    out = torch.empty_like(source)
    copy_if_positive[(1,)](source, out, torch.tensor(flag, dtype=dtype, device=device))
    assert out.tolist() == expected


def test_access_outside_the_tensors_raises(device):
    if device.type != "cpu":
        pytest.skip("on a GPU this is compute-sanitizer's job")
    short, whole = torch.zeros(255), torch.zeros(256)
    with pytest.raises(Exception, match=r"a store at .* outside the launch's tensors"):
        elementwise[(1,)](whole, whole, short, "add", 256)


@triton.jit
def arithmetic(first, second, out, OP: tl.constexpr, SIZE: tl.constexpr):
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)
    x, y, scalar = tl.load(first + rows), tl.load(second + columns), tl.load(second)
    if OP == "sums":
        result = (x + y) * scalar - 7
    elif OP == "quotients":
        result = x // y * 3 + x % y + x // -5
    elif OP == "tests":
        result = ((x < y) & (x >= 3) | (x == y) | (x <= scalar) & (y > x)).to(tl.int32)
    else:
        result = tl.where(x < y, tl.minimum(x, 9), tl.maximum(scalar, y))
    tl.store(out + rows * SIZE + columns, result.to(tl.float64))


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("left", [torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("right", [torch.int32, torch.int64])
def test_integers_wrap_truncate_and_promote(device, size, left, right):
    x = torch.randint(-(2**15), 2**15, (size, 1), device=device).to(left)
    y = (torch.randint(-(2**20), 2**20, (size,), device=device) | 1).to(right)
    y[size // 2 :] = x[size // 2 :, 0] | 1
    scalar, wide = y[:1], x.to(torch.promote_types(left, right))
    truncated = wide.div(y, rounding_mode="trunc") * 3 + wide.fmod(y)
    for op, expected in {
        "sums": (x + y) * scalar - 7,
        "quotients": truncated + x.div(-5, rounding_mode="trunc"),
        "tests": (x < y) & (x >= 3) | (x == y) | (x <= scalar) & (y > x),
        "choices": torch.where(x < y, x.clamp(max=9), y.maximum(scalar)),
    }.items():
        out = torch.empty(size, size, dtype=torch.float64, device=device)
        arithmetic[(1,)](x, y, out, op, size)
        assert_same_bits(out, expected.double())
