"""The operands of the second dot in e4m3, which wants the keys along each one's rows.

Of 16 keys, a thread's scores are 0, 1, 8 and 9, where an operand has four neighbours. The weights
stay in their registers, and the values take that order of keys as they are transposed.
"""

from typing import Any

from .buffers import Landing, in_words
from .gluon import constexpr_function, gl, jit

DEALT_CHANNELS = gl.constexpr(16)  # of which the even come first, so that stores meet in no bank

_EVEN_AND_ODD = gl.constexpr("prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;")
# From a cast, the compiler would put each word together byte by byte.
_ROUND = gl.constexpr(
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
    "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
)


@constexpr_function
def _as_ldmatrix_transposes(keys: int, pairs: int) -> Any:
    registers = [[1, 0], *([1 << bit, 0] for bit in range(3, keys.bit_length() - 1))]
    registers += [[0, 1 << bit] for bit in range(5, pairs.bit_length() - 1)]
    lanes, warps = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], [[0, 8], [0, 16]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [keys, pairs])


@jit
def _in_operand_order(rows: gl.tensor) -> gl.tensor:
    blocks = rows.reshape(rows.shape[0], rows.shape[1] // 16, 2, 4, 2)
    return blocks.permute(0, 1, 3, 2, 4).reshape(rows.shape)


@jit
def read_pairs(landing: Landing, stage: gl.tensor) -> gl.tensor:
    """Of channels, since shared memory transposes only 16-bit words."""
    pairs = in_words(landing.parts[0]).index(stage)
    return pairs.load(_as_ldmatrix_transposes(pairs.shape[0], pairs.shape[1]))


@jit
def transposed(pairs: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = pairs.shape[0]
    even, odd = gl.inline_asm_elementwise(
        _EVEN_AND_ODD, "=&r,=r,r,r", [pairs], (gl.uint8, gl.uint8), is_pure=True, pack=4
    )
    blocks = gl.join(even, odd).reshape(KEYS, 2 * pairs.shape[1] // DEALT_CHANNELS, 8, 2)
    channels = blocks.permute(1, 3, 2, 0).reshape(2 * pairs.shape[1], KEYS)
    return _in_operand_order(channels).to(gl.float8e4nv, bitcast=True)


@jit
def rounded_weights(weights: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    weights = gl.convert_layout(_in_operand_order(weights), OPERAND, assert_trivial=True)
    return gl.inline_asm_elementwise(
        _ROUND, "=r,f,f,f,f", [weights], gl.float8e4nv, is_pure=True, pack=4
    )
