"""Gated activations, written as ATen writes them."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from ..._runtime.device.strided import row_offset
from .exact import rounded


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`r(f(gate)) * up` in fp32, from 16-bit inputs."""
    x = gate.to(tl.float32)
    if ACTIVATION == "silu":
        active = tl.div_rn(x, 1.0 + libdevice.exp(-x))
    else:
        # nvcc fuses this one multiply and add in ATen's kernel.
        inner = 0.7978845608028654 * tl.fma(x * x * x, tl.full(x.shape, 0.044715, tl.float32), x)
        active = 0.5 * x * (1.0 + libdevice.tanh(inner))
    return rounded(active, gate.dtype) * up.to(tl.float32)


@triton.jit(do_not_specialize=["size_1", "size_2", "size_3"])
def gated_activation(
    gate,
    up,
    out,
    size: int,
    size_1: int,
    size_2: int,
    size_3: int,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    blocks = tl.cdiv(size, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate += row_offset(row, (size_1, size_2, size_3), gate_strides)
    up += row_offset(row, (size_1, size_2, size_3), up_strides)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    live = columns < size
    result = gated(tl.load(gate + columns, live), tl.load(up + columns, live), ACTIVATION)
    tl.store(out + row * size + columns, result, live)
