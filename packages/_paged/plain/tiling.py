"""Tile sizes. They follow from the card and the problem, never the data."""

from ..._runtime.formats import NVFP4_BLOCK, SCALED_LAYOUTS
from ..._runtime.hardware import Hardware
from ..._runtime.integers import power_of_two_above, power_of_two_below
from ..family import Tiling
from ..problem import Order, Problem

WIDEST_QUERIES = 64
_SWIZZLED_CHANNELS = 64  # wider tiles all have the same swizzle
_USUAL_TOKENS = 4  # a decode row seldom has more, even with speculation


def _key_bytes(problem: Problem) -> int:
    """Shared memory for one key and its value. A tiled row is widened before its dots."""
    heads, stored = problem.heads, problem.key_format
    channels = (
        heads.main_block + heads.tail_block + (0 if heads.values_in_keys else heads.value_block)
    )
    if stored.layout == "nvfp4":
        return channels // 2 + channels // NVFP4_BLOCK
    return channels * (2 if stored.layout in SCALED_LAYOUTS else stored.element.bytes)


def _mixes_swizzles(card: Hardware, problem: Problem) -> bool:
    """Whether dots of 64 queries could take keys and values of unlike widths from one buffer.

    ptxas 12.8 and 12.9 then build some of wgmma's descriptors from registers that nothing has set.
    """
    heads, stored = problem.heads, problem.key_format
    parts = 4 if stored.layout == "nvfp4" else 1
    blocks = heads.main_block, heads.tail_block, heads.value_block
    widths = {min(block // parts, _SWIZZLED_CHANNELS) for block in blocks if block}
    own_buffers = stored.element.bytes == 2 and problem.aligned  # which the pipeline fills
    return card.arch == 90 and len(widths) > 1 and not own_buffers


def _needs_older_dots(card: Hardware, problem: Problem) -> bool:
    """Tiles of up to 32 queries take those. Triton cannot pipeline NVFP4 into sm_100's own dots."""
    nvfp4 = problem.key_format.layout == "nvfp4"
    return (nvfp4 and card.arch == 100) or _mixes_swizzles(card, problem)


def tiling_for(card: Hardware, problem: Problem, queries: int) -> Tiling:
    """For rows of `queries`, their tokens times the group."""
    if problem.order:
        return _ordered_tiling(card, problem, problem.order, queries)
    return _free_tiling(card, problem, queries)


def _ordered_tiling(card: Hardware, problem: Problem, order: Order, queries: int) -> Tiling:
    """A program holds its sums twice, so its tile of queries is narrower."""
    tiling = _free_tiling(card, problem, min(queries, WIDEST_QUERIES // 2))
    if card.arch == 100:  # its two kinds of tensor core are not known to round alike
        tiling = tiling._replace(queries=max(tiling.queries, 16), keys_first=False)
    if order.keys > tiling.keys:
        widened = problem.key_format.element.bytes == 1 and order.parts == 1
        room = card.shared_memory - 2 * tiling.queries * (problem.key_format.channels + order.keys)
        buffers = room // (order.keys * _key_bytes(problem) * (1 + widened))
        programs = 2 if buffers >= 6 else 1
        tiling = tiling._replace(programs_per_sm=programs, stages=min(buffers, 2) + 1)
    prefetched = tiling.prefetched_keys and max(order.keys, 64)
    return tiling._replace(keys=order.keys, parts=order.parts, prefetched_keys=prefetched)


def for_rows(card: Hardware, problem: Problem, tiling: Tiling, rows: int) -> Tiling:
    """Where the one order's tiles leave room for two buffers, they may go to two programs.

    A program drains its pipeline at each row, and the other fills that gap. But few rows have too few
    segments for both, and wider heads gain nothing. From 3.8 on, Triton gives tiles of 8 queries to
    wgmma, which takes one more buffer. Two programs then do not fit, and one is about as quick.
    """
    import triton

    alone = tiling.programs_per_sm == 1 and tiling.stages == 3
    small = tiling.queries <= 16 and problem.heads.value_block <= 128
    fits = triton.__version__.startswith(("3.6.", "3.7."))
    if alone and small and fits and 4 * rows * problem.heads.kv_heads > card.multiprocessors:
        return tiling._replace(programs_per_sm=2, stages=2)
    return tiling


def _free_tiling(card: Hardware, problem: Problem, queries: int) -> Tiling:
    heads, key_bytes = problem.heads, _key_bytes(problem)
    fp8, tiled = problem.key_format.element.bytes == 1, problem.key_format.layout in SCALED_LAYOUTS
    widest = WIDEST_QUERIES if heads.value_block <= 256 else 16
    if _needs_older_dots(card, problem):
        widest = min(widest, 32)
    # On sm_100, Triton 3.9 sends FP8 tiles of 8 queries through tensor memory, and spills.
    nvfp4 = problem.key_format.layout == "nvfp4"
    narrowest = 16 if fp8 and not nvfp4 and card.arch == 100 else 8
    tile = max(power_of_two_above(min(queries, widest)), narrowest)
    # A dot of 64 queries takes its keys from shared memory, where pairs of bytes gain nothing.
    wide_enough = min(heads.main_block, heads.value_block) >= 32
    parts = 2 if fp8 and not tiled and tile < 64 and wide_enough else 1
    if nvfp4:
        if tile < 64:
            return _nvfp4_tiling(card, problem, tile)
        parts = 4
    # A key costs more instructions in FP8, so its steps are longer where the registers allow.
    most_keys = 128 if parts == 2 and tile == 8 and key_bytes >= 256 else 64
    # Two programs of up to three buffers each share a multiprocessor, so that one's loads cover
    # the other's barriers.
    keys = max(16, min(most_keys, power_of_two_below(card.shared_memory // 6 // key_bytes)))
    prefetched = max(keys, 64) if card.dependent_launch else 0
    if heads.value_block > 256 and heads.values_in_keys and card.arch >= 90:
        # MLA's partial results are large, so one program with a deeper pipeline beats two. But a
        # flat FP8 tile takes so many instructions that a second program must fill their gaps.
        stages, programs = (3, 2) if parts == 2 else (4, 1)
        return Tiling(16, keys, 4, stages, programs, False, prefetched, parts)
    # Small tiles need a third program to keep as many bytes in flight.
    small = key_bytes <= 256 and keys <= 64 and tile <= (16 if fp8 else 8)
    stages = 3 if 4 * keys * key_bytes <= card.shared_memory else 2  # heads of 512 on a small card
    return Tiling(tile, keys, 4, stages, 3 if small else 2, tile == 8, prefetched, parts)


def _nvfp4_tiling(card: Hardware, problem: Problem, tile: int) -> Tiling:
    """Unpacking bounds the speed, so no two warps may unpack one word.

    A warp's dot takes 16 keys, and 16 words of values, which are 64 channels. So programs are small,
    and eight warps of them share a multiprocessor's registers.
    """
    heads = problem.heads
    warps = 4 if heads.value_block > 256 else min(heads.value_block // 64, 2)
    keys = 32 if heads.value_block == 256 else 64
    if problem.order:
        keys = problem.order.keys
    elif heads.value_block == 128 and tile == 16:  # one warp's softmax needs no barriers
        warps, keys = 1, 32
    buffers = 2 if keys <= 64 else 1
    room = buffers * keys * _key_bytes(problem) + 2 * tile * (heads.main_block + keys) + 1024
    programs = max(min(8 // warps, card.shared_memory // room), 1)
    prefetched = max(keys, 64) if card.dependent_launch else 0
    return Tiling(tile, keys, warps, buffers + 1, programs, True, prefetched, 4)


def split_tiling(card: Hardware, problem: Problem, queries: int | None) -> Tiling:
    """`queries` is None if the host does not know the rows' tokens."""
    if queries is None:
        # A wide tile's padding hides behind 16-bit loads, but not behind half as many bytes.
        fp8 = problem.key_format.element.bytes == 1
        queries = max(_USUAL_TOKENS * problem.heads.group, 16) if fp8 else WIDEST_QUERIES
    return tiling_for(card, problem, queries)


def prompt_tiling(card: Hardware, problem: Problem) -> Tiling:
    """As many queries as eight warps can hold sums for, so that each key is read seldom."""
    heads = problem.heads
    usual = tiling_for(card, problem, WIDEST_QUERIES)._replace(prefetched_keys=0)
    wide = usual._replace(queries=128, warps=8, programs_per_sm=1, keys_first=False)
    if not problem.order:
        wide = wide._replace(parts=4 if usual.parts == 4 else 1)
    elif heads.value_block > 128 or card.arch == 100:
        return usual
    if heads.value_block > 256:
        wide = wide._replace(queries=64, keys=32, stages=2)
    key_channels = heads.main_block + heads.tail_block
    room = 2 * (
        wide.queries * key_channels + wide.stages * wide.keys * (key_channels + heads.value_block)
    )
    fits = (
        heads.value_block != 256 and not heads.values_in_keys and room <= 0.9 * card.shared_memory
    )
    return wide if fits and not _needs_older_dots(card, problem) else usual
