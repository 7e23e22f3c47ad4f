"""Tile sizes and grids. None of them changes a bit of any result."""

from typing import NamedTuple

from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above, power_of_two_below

# ATen's elementwise kernels round after every operation and keep subnormals.
EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_LONGEST_SHORT_ROW = 256
_SHORT_LAYER_BYTES = 128 << 10  # of weights for each multiprocessor, a few microseconds' worth


def needed(card: Hardware | None) -> Hardware:
    if card is None:
        raise ValueError(
            "the tensors are on the CPU; expected a card, as only accelerate has this op"
        )
    return card


def launch_options(card: Hardware, warps: int, stages: int = 1) -> dict[str, object]:
    dependent = card.dependent_launch
    options = {"num_warps": warps, "num_stages": stages, "launch_pdl": dependent}
    return {**EXACT_ARITHMETIC, **options, "DEPENDENT": dependent}


def norm_warps(size: int) -> int:
    """About 16 elements a thread: more warps only add barriers to the fold."""
    return min(max(power_of_two_above(size) // 512, 1), 8)


class ShortRows(NamedTuple):
    keys: int  # the block that holds the whole row
    channels: int


class ManyRows(NamedTuple):
    keys: int  # of one step along the row
    channels: int


class ThreeLaunches(NamedTuple):
    score_keys: int  # a multiple of 32, as the softmax reads up to one
    mix_keys: int
    mix_channels: int
    mix_warps: int
    mix_stages: int


def channel_block(head_dim: int) -> int:
    """A dot takes powers of two from 16."""
    return max(power_of_two_above(head_dim), 16)


def head_block(group: int) -> int:
    """The query heads of one dot. A place is such a block of one row's KV head."""
    return min(power_of_two_above(group), 16)


def fills_card(card: Hardware, places: int) -> bool:
    return places >= card.multiprocessors


def short_row_block(length: int) -> int | None:
    return max(power_of_two_above(length), 128) if length <= _LONGEST_SHORT_ROW else None


def score_splits(card: Hardware, places: int) -> int:
    """The programs that share a row's tiles. Several waves even out rows of different lengths."""
    return ceil_div(16 * card.multiprocessors, places)


def single_launch(
    card: Hardware, places: int, length: int, key_block: int, value_block: int
) -> ShortRows | ManyRows | None:
    # A short row is bound by launch latency, so one program does all of it from registers.
    if (row_block := short_row_block(length)) and row_block * key_block <= 256 * 128:
        return ShortRows(row_block, min(64, value_block))
    if fills_card(card, places) and value_block <= 256:  # or its sums would not fit the registers
        return ManyRows(64 if max(key_block, value_block) <= 128 else 32, value_block)
    return None


def three_launches(
    card: Hardware, places: int, heads: int, key_block: int, value_dim: int
) -> ThreeLaunches:
    programs, value_block = places * ceil_div(value_dim, 64), channel_block(value_dim)
    if programs >= 2 * card.multiprocessors:
        # Many small programs hide each other's waits better than a few deep ones.
        return ThreeLaunches(max(4096 // key_block, 32), 64, min(64, value_block), 2, 4)
    # The sum over keys is one chain, so only channels can spread it over the card.
    channels = min(64 if programs >= card.multiprocessors // 2 else 32, value_block)
    # Three steps' values and weights are in flight, in at most half of the shared memory.
    keys = min(power_of_two_below(card.shared_memory // (12 * (channels + heads))), 512)
    return ThreeLaunches(max(8192 // key_block, 32), keys, channels, 4, 4)


def softmax_tiling(card: Hardware, programs: int, lanes: int, stored: int) -> tuple[int, int]:
    """The warps, and the keys of a pass. A large block is mostly padding unless the row is long."""
    warps = 4 if lanes == 32 else 32 if programs <= card.multiprocessors else 8
    return warps, 1024 if stored <= 16384 else max(1024, 128 * warps)


class LinearTiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


class FewRowsTiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    side_by_side: int  # room for a sum's chunks, or 0 if they take turns
    prefetched_depth: int
    # The next kernel may start as this one does. Beside a long one it would only take up room,
    # and its programs would crowd onto the first multiprocessors that have some.
    short: bool


def linear_tiling(
    card: Hardware, rows: int, outputs: int, depth: int, gated: bool, splits: int
) -> FewRowsTiling:
    processors, chunks = card.multiprocessors, power_of_two_above(splits)
    narrow = not gated and outputs <= 32 * processors
    if narrow and depth >= 2048 and 1 < chunks <= 8 and chunks * rows <= 64:
        tiling = _chunked_tiling(rows, chunks)
    else:
        chunks = int(splits == 1)
        tiling = (_streaming_tiling if rows <= 16 else _batch_tiling)(card, rows, outputs, gated)
    if card.arch >= 100 and chunks == 0 and tiling.outputs >= 64:
        # Triton would take tensor memory, where it cannot compile the restart of a chunk.
        tiling = tiling._replace(outputs=32)
    tiling = tiling._replace(depth=min(tiling.depth, max(power_of_two_above(depth), 64)))
    stage_rows = ((1 + gated) * tiling.outputs + tiling.rows) * max(chunks, 1)
    while 2 * tiling.depth * stage_rows * tiling.stages > card.shared_memory:
        tiling = tiling._replace(depth=tiling.depth // 2)
    short = 2 * outputs * depth <= _SHORT_LAYER_BYTES * processors
    prefetched_depth = 512 if narrow and chunks < 4 else 256  # of each chunk
    return FewRowsTiling(*tiling, chunks, prefetched_depth, short)


def _chunked_tiling(rows: int, chunks: int) -> LinearTiling:
    """Few outputs leave the card waiting for long chains, so their chunks advance side by side."""
    row_block = max(power_of_two_above(rows), 8 // chunks)
    if row_block * chunks == 8:
        # Two chunks make few, large programs, which must leave the next kernel room to prefetch.
        depth, stages = (128, 5) if chunks == 2 else (256, 6)
        return LinearTiling(row_block, 32 // chunks, depth, 2, stages)
    return LinearTiling(row_block, 64 // chunks, 128, 4, 6 if row_block * chunks <= 32 else 4)


def _streaming_tiling(card: Hardware, rows: int, outputs: int, gated: bool) -> LinearTiling:
    """A multiprocessor needs about 100 KB of loads in flight, from however few programs."""
    row_block = 8 if rows <= 8 else 16
    if gated:  # these layers are wide, and large blocks read the states fewer times
        # A second wave of a few programs would read slowly, so two then share a multiprocessor.
        beyond = ceil_div(outputs, 128) - card.multiprocessors
        shared = 0 < beyond <= card.multiprocessors // 2
        return LinearTiling(row_block, 64, 128 if shared else 256, 4, 3)
    if outputs <= 16 * card.multiprocessors:
        # Fewer than that here, to leave the next kernel room to prefetch.
        return LinearTiling(row_block, 16, 256, 2, 5)
    return LinearTiling(row_block, 32, 256, 2, 6 if outputs <= 32 * card.multiprocessors else 4)


def _batch_tiling(card: Hardware, rows: int, outputs: int, gated: bool) -> LinearTiling:
    """Rows are cut only to fill idle multiprocessors, since each cut reads the weights again."""
    row_block, blocks = power_of_two_above(rows), ceil_div(outputs, 64 * (1 + gated))
    while row_block > 16 and blocks * ceil_div(rows, row_block // 2) <= card.multiprocessors:
        row_block //= 2
    if gated or (row_block > 64 and blocks > 2 * card.multiprocessors):
        return LinearTiling(row_block, 64 if gated else 128, 64, 8 if row_block > 64 else 4, 6)
    return LinearTiling(row_block, 64, 128, 4, 6)


def matmul_tiling(card: Hardware, rows: int, outputs: int) -> LinearTiling:
    """A sum cannot be split, so few rows need small blocks to fill the card."""
    if ceil_div(rows, 128) * ceil_div(outputs, 128) >= card.multiprocessors:
        return LinearTiling(128, 128, 64, 8, 3)
    return LinearTiling(64, 32, 128, 4, 4)


def expert_tiling(card: Hardware, transposed: bool, gated: bool) -> LinearTiling:
    """Small programs, so that several share a multiprocessor and few experts still fill the card."""
    if transposed:  # outputs are neighbours in memory, and 64 of them fill a line
        return LinearTiling(8, 64, 64 if gated else 128, 4 if card.arch < 100 else 2, 4)
    return LinearTiling(8, 32, 128 if gated else 256, 2, 3)


class PrefillTiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def prefill_tiling(card: Hardware, key_block: int, value_block: int) -> PrefillTiling:
    """Exponentials bound this kernel, so it wants several programs at once more than large tiles."""
    keys = 64 if key_block + value_block <= 256 and card.arch < 100 else 32  # or it would spill
    return PrefillTiling(64, keys, 4, 3 if key_block + value_block <= 128 else 2)
