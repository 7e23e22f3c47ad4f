"""Tile sizes, grids and scratch sizes. They follow from the card and the shapes, never the data."""

import math
from typing import NamedTuple

from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above, power_of_two_below

LONGEST_ROW = 1 << 29  # so that sums of a position, a window and a tile fit 32 bits
SCRATCH_BYTES = 60_000_000
_LARGEST_GRID_AXIS = 65535
SPLIT_TOKENS = 8  # rows with this many new tokens, or with one query tile, have their keys split
_USUAL_TOKENS = 4  # a decode row seldom has more, even with speculation
INVARIANT_PIECE_KEYS = 512  # long enough to hide the start of a piece's pipeline


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs_per_sm: int
    keys_first: bool  # the dots' long axis holds keys and channels, not queries
    prefetched_keys: int
    parts: int  # 2 if the even and the odd channels go through dots of their own

    @property
    def registers(self) -> int:
        """The most for each thread with which all of a multiprocessor's programs fit at once."""
        return min(65536 // (32 * self.warps * self.programs_per_sm) // 8 * 8, 255)


class Heads(NamedTuple):
    kv_heads: int
    group: int
    head_dim: int
    value_dim: int
    fp8: bool
    values_in_keys: bool  # MLA: the values are the keys' main block, and are read once
    main_block: int
    tail_block: int
    value_block: int

    @property
    def key_bytes(self) -> int:
        """Shared memory for one key and its value."""
        channels = self.main_block + self.tail_block
        channels += 0 if self.values_in_keys else self.value_block
        return channels * (1 if self.fp8 else 2)


class Variant(NamedTuple):
    """Everything that a kernel is compiled for."""

    heads: Heads
    tiling: Tiling
    prompts: bool
    split_tokens: int
    invariant_pieces: int  # the most that a batch-invariant row of one token is cut into
    page_size: int
    run: int  # keys of a tile that always share a page
    key_page_stride: int
    key_token_stride: int
    key_head_stride: int
    value_page_stride: int
    value_token_stride: int
    value_head_stride: int
    k_scale_stride: int
    v_scale_stride: int
    even_rows: bool  # each row of the caches starts at an even address
    e5m2: bool
    native_fp8: bool
    dependent_launch: bool
    flat_table: bool
    ragged: bool
    several_tokens: bool
    window: bool
    softcap: bool
    alibi: bool
    sinks: bool
    lse: bool
    batch_invariant: bool
    new_tokens_cached: bool


class MergeShape(NamedTuple):
    """What a merging program reads at a time."""

    pieces: int
    queries: int
    channels: int
    warps: int


class SplitPlan(NamedTuple):
    query_tiles: int
    workers: int
    rows_per_launch: int
    crowded: int
    partials: int
    block_partials: int
    scratch_words: int
    merge_by_row: bool
    merge: MergeShape
    merge_blocks: int


def main_block(head_dim: int) -> int:
    """A head is read as one power of two of channels, or as two where that pads less."""
    below = power_of_two_below(head_dim)
    if below > 16 and head_dim - below <= below // 2:
        return below
    return max(power_of_two_above(head_dim), 16)


def describe_heads(
    kv_heads: int, group: int, head_dim: int, value_dim: int, fp8: bool, values_in_keys: bool
) -> Heads:
    main = main_block(head_dim)
    tail = max(power_of_two_above(head_dim - main), 16) if head_dim > main else 0
    values = max(power_of_two_above(value_dim), 16)
    return Heads(kv_heads, group, head_dim, value_dim, fp8, values_in_keys, main, tail, values)


def split_tiling(card: Hardware, heads: Heads, queries: int) -> Tiling:
    """For rows of `queries`, their tokens times the group."""
    widest = 64 if heads.value_block <= 256 else 16
    tile = min(max(power_of_two_above(queries), 8), widest)
    # A dot of 64 queries takes its keys from shared memory, where pairs of bytes gain nothing.
    parts = 2 if heads.fp8 and tile < 64 and min(heads.main_block, heads.value_block) >= 32 else 1
    # A key costs more instructions in FP8, so its steps are longer where the registers allow.
    most_keys = 128 if parts == 2 and tile == 8 and heads.key_bytes >= 256 else 64
    # Two programs of up to three buffers each share a multiprocessor, so that one's loads cover
    # the other's barriers.
    keys = max(16, min(most_keys, power_of_two_below(card.shared_memory // 6 // heads.key_bytes)))
    prefetched = max(keys, 64) if card.dependent_launch else 0
    if heads.value_block > 256 and heads.values_in_keys and card.arch >= 90:
        # MLA's partial results are large, so one program with a deeper pipeline beats two.
        return Tiling(16, keys, 4, 4, 1, False, prefetched, parts)
    # Small tiles need a third program to keep as many bytes in flight.
    small = heads.key_bytes <= 256 and keys <= 64 and tile <= (16 if heads.fp8 else 8)
    return Tiling(tile, keys, 4, 3, 3 if small else 2, tile == 8, prefetched, parts)


def row_independent_tiling(card: Hardware, heads: Heads, batch_invariant: bool) -> Tiling:
    """For rows whose tokens the host does not know, or must not let matter."""
    if batch_invariant:
        return split_tiling(card, heads, max(heads.group, 16))
    # A wide tile's padding hides behind 16-bit loads, but not behind half as many bytes.
    return split_tiling(card, heads, max(_USUAL_TOKENS * heads.group, 16) if heads.fp8 else 64)


def prompt_tiling(card: Hardware, heads: Heads) -> Tiling:
    return split_tiling(card, heads, 64)._replace(prefetched_keys=0)


def run_keys(page_size: int, tiling: Tiling) -> int:
    """How many neighbouring keys share one page lookup. More than 8 lookups a tile go by key."""
    run = math.gcd(page_size, tiling.keys)
    return run if 8 * run >= tiling.keys else 1


def split_tokens(heads: Heads, widest: Tiling) -> int:
    """The most new tokens with which a row still has its keys split across programs."""
    tile = widest.queries
    return ceil_div(SPLIT_TOKENS * heads.group, tile) * tile // heads.group


def workers_for(card: Hardware, heads: Heads, tiling: Tiling, queries: int) -> int:
    """How many programs each KV head and query tile gets, if rows have `queries`."""
    programs = card.multiprocessors * tiling.programs_per_sm
    return max(programs // (heads.kv_heads * ceil_div(queries, tiling.queries)), 1)


def split_plan(card: Hardware, variant: Variant, rows: int, tokens: int, longest: int) -> SplitPlan:
    """`tokens` is each row's count or, if ragged, the total. No row has more keys than `longest`."""
    heads, tile = variant.heads, variant.tiling.queries
    most_tokens = min(tokens, variant.split_tokens)
    most_queries = most_tokens * heads.group
    query_tiles = ceil_div(most_queries, tile)
    # Most rows of a ragged batch have one token, which leaves the later query tiles idle.
    workers = workers_for(
        card, heads, variant.tiling, heads.group if variant.ragged else most_queries
    )
    partial_words = heads.value_dim + 2
    most_partials = SCRATCH_BYTES // (4 * partial_words)

    if variant.batch_invariant:
        # A row of T tokens has at most ceil(invariant_pieces / T) pieces, of T * group partials.
        by_length = max(ceil_div(longest, INVARIANT_PIECE_KEYS), 1) * most_tokens
        block_partials = min(variant.invariant_pieces + most_tokens - 1, by_length) * heads.group
        launches = ceil_div(rows, max(most_partials // (heads.kv_heads * block_partials), 1))
        rows_per_launch = min(ceil_div(rows, launches), _LARGEST_GRID_AXIS)
        partials = rows_per_launch * heads.kv_heads * block_partials
    else:
        block_partials = min(most_queries, tile)
        worker_partials = 2 * heads.kv_heads * query_tiles * block_partials
        workers = min(workers, max(most_partials // worker_partials, 1))
        rows_per_launch, partials = rows, workers * worker_partials

    merge = merge_shape(variant, ceil_div(workers, rows))
    usual_queries = ceil_div(tokens, rows) * heads.group if variant.ragged else most_queries
    merge_blocks = ceil_div(min(usual_queries, most_queries, tile), merge.queries)
    return SplitPlan(
        query_tiles, workers, rows_per_launch, int(rows > workers // 2),
        partials, block_partials, partials * partial_words,
        variant.batch_invariant or rows <= workers, merge, merge_blocks * heads.value_block // merge.channels,
    )  # fmt: skip


def merge_shape(variant: Variant, usual_pieces: int) -> MergeShape:
    """Programs are few and small, so that all of them can wait beside the attention kernel's."""
    if variant.batch_invariant:
        shape = MergeShape(16, 1, 128, 1)
    elif usual_pieces < 4 and variant.tiling.queries > 8:
        shape = MergeShape(4, 4, 128, 1)
    elif usual_pieces <= 8:
        shape = MergeShape(8, 1, 128, 1)
    else:
        shape = MergeShape(32, 1, 32, 1) if usual_pieces <= 64 else MergeShape(256, 1, 16, 4)
    return shape._replace(channels=min(shape.channels, variant.heads.value_block))


def prompt_workers(variant: Variant, rows: int, tokens: int) -> int:
    """At least as many as there are query tiles; `tokens` is as for `split_plan`."""
    tiles = ceil_div(tokens * variant.heads.group, variant.tiling.queries)
    if variant.ragged:
        return tiles + min(rows, tokens // (variant.split_tokens + 1))
    return tiles * rows
