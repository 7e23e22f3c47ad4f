"""Tile sizes, grids and scratch sizes. They follow from the card and the heads, never the lengths."""

import math
from typing import NamedTuple

from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above, power_of_two_below

LONGEST_ROW = 1 << 29  # so that sums of a position, a window and a tile fit 32 bits
SCRATCH_BYTES = 60_000_000
SPLIT_TOKENS = 8  # rows with this many new tokens, or with one query tile, have their keys split
INVARIANT_PIECE_KEYS = 512  # long enough to hide the start of a piece's pipeline


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs_per_sm: int
    keys_first: bool  # the dots' long axis holds keys and channels, not queries
    prefetched_keys: int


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


class SplitPlan(NamedTuple):
    query_tiles: int
    workers: int
    rows_per_launch: int
    row_overhead: int
    merge_by_row: bool
    partials: int
    block_partials: int
    scratch_words: int
    merge_queries: int
    merge_pieces: int
    merge_channels: int
    merge_warps: int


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


def split_tiling(card: Hardware, heads: Heads, queries: int | None) -> Tiling:
    """`queries` is a row's tokens times the group, or None where the tiling must not depend on it."""
    widest = 64 if heads.value_block <= 256 else 16
    tile = widest if queries is None else min(max(power_of_two_above(queries), 8), widest)
    keys = max(16, min(64, power_of_two_below(card.shared_memory // 6 // heads.key_bytes)))
    return Tiling(tile, keys, 4, 3, 2, tile == 8, 64 if card.dependent_launch else 0)


def prompt_tiling(card: Hardware, heads: Heads) -> Tiling:
    return split_tiling(card, heads, None)._replace(prefetched_keys=0)


def run_keys(page_size: int, tiling: Tiling) -> int:
    """How many neighbouring keys share one page lookup. More than 8 lookups a tile go by key."""
    run = math.gcd(page_size, tiling.keys)
    return run if 8 * run >= tiling.keys else 1


def split_tokens(card: Hardware, heads: Heads) -> int:
    """The most new tokens with which a row still has its keys split across programs."""
    tile = split_tiling(card, heads, None).queries
    return ceil_div(SPLIT_TOKENS * heads.group, tile) * tile // heads.group


def split_plan(card: Hardware, variant: Variant, rows: int, tokens: int) -> SplitPlan:
    """`tokens` is each row's count or, for a ragged batch, the total."""
    tile, group = variant.tiling.queries, variant.heads.group
    most_queries = min(tokens, variant.split_tokens) * group
    usual_queries = min(ceil_div(tokens, rows) * group, most_queries) if variant.ragged else most_queries
    query_tiles = ceil_div(most_queries, tile)
    lanes = variant.heads.kv_heads * query_tiles
    programs = card.multiprocessors * variant.tiling.programs_per_sm
    busy_lanes = variant.heads.kv_heads * ceil_div(group if variant.ragged else most_queries, tile)
    workers = max(programs // busy_lanes, 1)
    partial_bytes = 4 * (variant.heads.value_dim + 2)

    if variant.batch_invariant:
        # Enough pieces for one single-token row to fill the card, whatever else is in the batch.
        most_pieces = max(programs // (variant.heads.kv_heads * ceil_div(group, tile)), 1)
        block_partials = max(most_pieces * min(group, tile), tile)
        launches = ceil_div(rows, max(SCRATCH_BYTES // (lanes * block_partials * partial_bytes), 1))
        rows_per_launch = blocks = ceil_div(rows, launches)
    else:
        block_partials = min(most_queries, tile)
        workers = min(workers, max(SCRATCH_BYTES // (2 * lanes * block_partials * partial_bytes), 1))
        rows_per_launch, blocks = rows, 2 * workers

    partials = blocks * lanes * block_partials
    words = partials * (variant.heads.value_dim + 2)
    pieces, channels, warps = merge_shape(variant, ceil_div(workers, rows))
    return SplitPlan(
        query_tiles, workers, rows_per_launch, row_overhead(variant, rows, workers), variant.batch_invariant or rows <= workers, partials, block_partials, words,
        min(usual_queries, tile), pieces, min(channels, variant.heads.value_block), warps,
    )  # fmt: skip


def row_overhead(variant: Variant, rows: int, workers: int) -> int:
    """Starting a row drains a program's pipeline. That counts once a program may get many rows."""
    return 0 if variant.batch_invariant or rows <= workers // 2 else 128 // variant.tiling.keys


def merge_shape(variant: Variant, usual_pieces: int) -> tuple[int, int, int]:
    """The pieces and channels that a merging program reads at a time, and its warps.

    Programs are small, so that all of them can wait beside the attention kernel's.
    """
    if variant.batch_invariant:
        return 16, 64, 1
    if usual_pieces <= 8:
        return 8, 128, 1
    return (64, 16, 1) if usual_pieces <= 64 else (256, 16, 4)


def prompt_workers(variant: Variant, rows: int, tokens: int) -> int:
    """At least as many as there are query tiles; `tokens` is as for `split_plan`."""
    tiles = ceil_div(tokens * variant.heads.group, variant.tiling.queries)
    if variant.ragged:
        return tiles + min(rows, tokens // (variant.split_tokens + 1))
    return tiles * rows
