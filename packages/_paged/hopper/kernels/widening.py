"""A tile of FP8 or NVFP4 rows becomes fp16, exactly."""

from typing import Any

from ...._runtime.device.fp8 import decode_fp8
from ...._runtime.device.nvfp4 import widen_nvfp4
from .buffers import IN_ROWS, Landing, in_words
from .gluon import constexpr_function, gl, jit, reinterpret


@constexpr_function
def _down_the_rows(elements: int, row_elements: int) -> Any:
    """Eight threads that move at once have eight rows, which the swizzle puts in different banks."""
    across = min(row_elements // elements, 4)
    return gl.BlockedLayout([1, elements], [32 // across, across], [4, 1], [0, 1])


@constexpr_function
def _with_neighbours(count: int, channels: int) -> Any:
    """A dot's rows, of which each thread has so many channels in a row."""
    powers = [1 << bit for bit in range(channels.bit_length() - 1)]
    registers = [[0, power] for power in powers if not count <= power < 4 * count]
    lanes = [[0, count], [0, 2 * count], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        [*registers, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, channels]
    )


@jit
def dealt_out(rows: gl.tensor, PARTS: gl.constexpr) -> gl.tensor:
    """Channels 0, PARTS, 2 PARTS ... come first, as in the plain families' dots."""
    if PARTS > 1:
        parts = rows.reshape(rows.shape[0], rows.shape[1] // PARTS, PARTS)
        rows = parts.permute(0, 2, 1).reshape(rows.shape)
    return rows


@jit
def gathered(sums: gl.tensor, PARTS: gl.constexpr, BLOCK: gl.constexpr) -> gl.tensor:
    """Undoes that in a dot's result, for each block of so many channels. No value moves."""
    parts = sums.reshape(sums.shape[0], sums.shape[1] // BLOCK, PARTS, BLOCK // PARTS)
    sums = parts.permute(0, 1, 3, 2).reshape(sums.shape)
    return gl.convert_layout(sums, _with_neighbours(2 * PARTS, sums.shape[1]), assert_trivial=True)


@jit
def read_stored(landing: Landing, stage: gl.tensor, LANE: gl.constexpr) -> gl.tuple:
    """Each part's bytes, or NVFP4's words and their blocks' scales."""
    if LANE.stored.layout == "nvfp4":
        BLOCKS: gl.constexpr = landing.parts[0].shape[2] // 8
        SHAPE: gl.constexpr = [LANE.landings, landing.parts[0].shape[1], BLOCKS]
        words = in_words(landing.parts[0]).index(stage).load(_down_the_rows(8, 4 * BLOCKS))
        scales = reinterpret(landing.scales[0], gl.uint8, SHAPE, IN_ROWS).index(stage)
        stored = words, scales.load(_down_the_rows(2, BLOCKS))
    else:
        stored = ()
        for part in gl.static_range(len(landing.parts)):
            stored += (landing.parts[part].index(stage).load(_down_the_rows(16, 64)),)
    return stored


@jit
def store_widened(parts: gl.tuple, stage: gl.tensor, stored: gl.tuple, LANE: gl.constexpr) -> None:
    ELEMENT: gl.constexpr = LANE.stored.element
    if LANE.stored.layout == "nvfp4":
        words, scales = stored[0], decode_fp8(stored[1], ELEMENT)
        scales = gl.join(gl.join(scales, scales), gl.join(scales, scales)).reshape(words.shape)
        wide = widen_nvfp4(words, gl.convert_layout(scales, words.type.layout, assert_trivial=True))
        channels = gl.join(gl.join(wide[0], wide[2]), gl.join(wide[1], wide[3]))
        tile = parts[0].index(stage)
        tile.store(channels.permute(0, 2, 3, 1).reshape(tile.shape))
    else:
        for part in gl.static_range(len(parts)):
            encoded = dealt_out(stored[part], LANE.parts if part == 0 else 1)
            parts[part].index(stage).store(decode_fp8(encoded, ELEMENT))
