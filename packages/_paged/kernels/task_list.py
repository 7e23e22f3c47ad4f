"""The kernel that cuts rows into tasks, and the one that joins their pieces afterwards."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .. import task_list as layout
from . import tasks
from .masks import Span, keys_seen
from .order import last_segment, piece_of, segment_at
from .results import Output, Partials, empty_state, finish, folded_partials, partial_pointers
from .rows import BATCH_INTEGERS, BATCH_TENSORS, Batch, Row, queries_served, read_row
from .schedule import divide_up, key_tiles, part_of, scan_places, summed_costs
from .softmax import MINUS_INFINITY, finite_or_zero
from .tasks import Task, TaskList, partial_index, read_task, task_list_in, write_tasks
from .unserved import fill_unserved

_JOINED = tl.constexpr(layout.JOINED_QUERIES)
_WAVES = tl.constexpr(layout.MOST_WAVES)
_NARROW_WAVES = tl.constexpr(4)
_LEAST_KEYS = tl.constexpr(layout.LEAST_PIECE_KEYS)
_POISON_WORDS = tl.constexpr(layout.POISON_WORDS)
# Times, as so many keys: to start a task, to store and load a tile's states, and to wait for a join.
_START, _STATES, _JOIN = tl.constexpr(128), tl.constexpr(192), tl.constexpr(256)


@triton.jit
def _wide_piece(
    tiles: tl.tensor, longest: tl.tensor, mean: tl.tensor, workers: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """The most key tiles in a piece with which these rows would end soonest.

    Each row has so many query `tiles`, and so many key tiles for the `longest` and on the `mean`.
    The candidates are whole tiles, and pieces that fill the workers once, twice and so on.
    """
    KEYS: tl.constexpr = W.tiling.keys
    waves = tl.arange(0, _WAVES)
    most = tl.max(longest)
    cuts = tl.maximum(
        (waves * workers * most / tl.maximum(tl.sum(tiles * longest), 1.0)).to(tl.int32), 1
    )
    sizes = tl.maximum(divide_up(most, cuts), _LEAST_KEYS // KEYS)
    pieces = tl.maximum(tl.ceil(longest[None, :] / sizes[:, None].to(tl.float32) - 1e-4), 1.0)
    extra = tl.where(pieces > 1, (_START + _STATES) / KEYS, _START / KEYS)
    counts = tiles[None, :] * pieces
    times = tl.where(counts > 0, tl.ceil(longest[None, :] / pieces - 1e-4) + extra, 0.0)
    loads = counts * (mean[None, :] / pieces + extra)
    # A prompt's tasks shrink towards its first tokens and even themselves out. A chunk's come in waves.
    alike = (4 * mean >= 3 * longest)[None, :]
    wave = tl.max(tl.where(alike, times, 0.0), 1)
    in_waves = tl.sum(tl.where(alike & (4 * times >= 3 * wave[:, None]), counts, 0.0), 1)
    load = tl.sum(loads, 1)
    ends = tl.maximum(load / workers, tl.ceil(in_waves / workers - 1e-4) * wave)
    # Among other tasks, one of theirs may start last.
    ends += wave / 2 * tl.maximum(1 - in_waves * wave / tl.maximum(load, 1.0), 0.0)
    ends = tl.maximum(ends, tl.max(times, 1)) + tl.where(sizes < most, _JOIN / KEYS, 0.0)
    return tl.max(tl.where(waves == tl.argmin(ends, 0), sizes, 0))


@triton.jit
def _pieces_at_segments(
    row: Row, span: Span, size: tl.tensor, P: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """How many a batch-invariant span has, if the first takes the segments in `size` key tiles."""
    reached = span.first + tl.minimum(size, key_tiles(span, W)) * W.tiling.keys
    kept = tl.maximum(segment_at(row, reached, P) - 1, segment_at(row, span.first, P))
    return tl.where(size < key_tiles(span, W), last_segment(row, span, P) + 1 - kept, 1)


@triton.jit
def _reserve(task_list: TaskList, word: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Where this block's entries start. With several, the launch before zeroed the counts."""
    start = 0
    if tl.num_programs(0) > 1:
        start = tl.atomic_add(task_list.header + word, count, sem="relaxed")
    else:
        tl.store(task_list.header + word, count)
    return start


@triton.jit
def _owners(counts: tl.tensor, entries: tl.tensor, LEVELS: tl.constexpr) -> tl.tuple:
    """The row that each entry belongs to, and the entry's number in it."""
    owners, ends = tl.zeros_like(entries), tl.cumsum(counts, 0)
    for level in tl.static_range(LEVELS - 1, -1, -1):
        passed = tl.gather(ends, owners + ((1 << level) - 1), 0) <= entries
        owners += tl.where(passed, 1 << level, 0)
    return owners, entries - tl.gather(ends - counts, owners, 0)


@triton.jit
def _write_list(
    task_list: TaskList,
    batch: Batch,
    kind: tl.tensor,
    counts: tl.tensor,
    cut: tl.tuple,
    LEVELS: tl.constexpr,
    P: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """This program's part of one list, to which each row of the block gives so many entries."""
    ROWS: tl.constexpr = 1 << LEVELS
    total = tl.sum(counts)
    start = _reserve(task_list, kind, total)
    for first in tl.range(
        tl.program_id(1) * ROWS, total, tl.num_programs(1) * ROWS, disable_licm=True
    ):
        entries = first + tl.arange(0, ROWS)
        owners, number = _owners(counts, tl.minimum(entries, total - 1), LEVELS)
        index = tl.program_id(0) * ROWS + owners
        row = read_row(batch, index, P, "")
        pieces, partial = tl.gather(cut[0], owners, 0), tl.gather(cut[1], owners, 0)
        queries, places, live = row.tokens * P.heads.group, start + entries, entries < total
        if kind == tasks.JOINS:
            first_query, places = number * _JOINED, task_list.capacity + places
            span = Span(pieces, pieces, pieces)
        else:
            # The longest come first: a causal row's last tiles, and of segments the last too.
            tiles = divide_up(queries, W.tiling.queries)
            if P.batch_invariant:
                tile, piece = tiles - 1 - number % tiles, (pieces - number // tiles) % pieces
                span, first_query = keys_seen(batch, row, tile, P, W), tile * W.tiling.queries
                span = piece_of(row, span, last_segment(row, span, P) + 1 - pieces, piece, P)
            else:
                tile = tiles - 1 - number // pieces
                span, piece = keys_seen(batch, row, tile, P, W), number % pieces
                size, first_query = divide_up(key_tiles(span, W), pieces), tile * W.tiling.queries
                span = part_of(span, piece * size, (piece + 1) * size, W)
            partial = tl.where(pieces > 1, partial + piece * queries, -1 - first_query)
            live &= places.to(tl.uint32) < task_list.capacity.to(tl.uint32)
            places = tl.where(kind == tasks.WIDE, places, task_list.capacity - 1 - places)
        write_tasks(
            task_list, places, Task(index, row, first_query, span, partial + first_query), live
        )


@triton.jit(
    do_not_specialize=[*BATCH_INTEGERS, "workers", "capacity", "row_partials"],
    do_not_specialize_on_alignment=BATCH_TENSORS,
)
def write_task_list(
    scratch, seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    restart_cost: int,
    workers: int, capacity: int, row_partials: int, costs_start: int,
    P: tl.constexpr, W: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (blocks of `2 ** LEVELS` rows, writers, lists). A block gets a share of the
    workers that fits its cost. Each of its programs finds the same cut, and writes a part of it.

    `row_partials` states for each KV head fit the scratch buffer.
    """
    batch = Batch(
        seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys, rows, tokens, table_stride,
        table_width, table_height, window, lookahead, tree_width, fewest_tokens, most_tokens,
        restart_cost,
    )  # fmt: skip
    task_list, block = task_list_in(scratch, capacity), tl.program_id(0)
    let_next_start(W.dependent_launch)
    wait_for_previous(W.dependent_launch)
    indices = (block << LEVELS) + tl.arange(0, 1 << LEVELS)
    row = read_row(batch, indices, P, "")
    queries = tl.where(indices < rows, queries_served(batch, row, P), 0)
    kind = tl.program_id(2) + tasks.WIDE
    if block + tl.program_id(1) + tl.program_id(2) == 0:
        tl.store(task_list.header + tasks.DRAWN, 0)
        poison = task_list.poison.to(tl.pointer_type(tl.int32))
        tl.store(poison + tl.arange(0, _POISON_WORDS), -1)
    tiles, narrow = divide_up(queries, W.tiling.queries), 2 * queries <= W.tiling.queries
    pieces, partial = tl.zeros_like(queries) + 1, tl.zeros_like(queries)

    if row_partials > 0:
        share, first_state, room = 1.0, 0, row_partials
        if tl.num_programs(0) > 1:
            costs = (scratch + costs_start).to(tl.pointer_type(tl.int32))
            before, own = summed_costs(costs, block, scan_places()[1]), tl.load(costs + block)
            total = tl.maximum(summed_costs(costs, tl.num_programs(0), scan_places()[1]), 1)
            share, first_state = (
                own / total.to(tl.float32),
                (before * row_partials // total).to(tl.int32),
            )
            room = (own.to(tl.int64) * row_partials // total).to(tl.int32)
        own_workers = tl.maximum(share * workers / P.heads.kv_heads, 1e-6)
        last_span = keys_seen(batch, row, tl.maximum(tiles - 1, 0), P, W)
        last = key_tiles(last_span, W)
        first = key_tiles(keys_seen(batch, row, tiles * 0, P, W), W)
        longest, mean = tl.where(tiles > 0, tl.maximum(first, last), 0), (first + last) / 2
        wide_tiles = tl.where(narrow, 0, tiles).to(tl.float32)
        size = _wide_piece(wide_tiles, tl.where(narrow, 0, longest), mean, own_workers, W)
        # Narrow tasks come last, and so must be short.
        fine = tl.maximum(
            (tl.sum(tiles * mean) / (_NARROW_WAVES * own_workers)).to(tl.int32),
            _LEAST_KEYS // W.tiling.keys,
        )
        if P.batch_invariant:
            # Each later segment leaves a state, so the first pieces take all that their waves allow.
            waves = tl.ceil(tl.sum(tl.where(longest > size, wide_tiles, 0.0)) / own_workers - 1e-4)
            even = tl.sum(tiles * mean) / (own_workers * tl.maximum(waves, 1.0))
            sizes = tl.where(narrow, fine, tl.maximum(size, even.to(tl.int32)))
            pieces = tl.where(tiles > 0, _pieces_at_segments(row, last_span, sizes, P, W), 1)
            wanted = tl.sum(tl.where(pieces > 1, pieces.to(tl.float32) * queries, 0.0))
            granted = tl.minimum(room / tl.maximum(wanted, 1.0), 1.0)
            pieces = tl.maximum((pieces * granted).to(tl.int32), 1)
        else:
            pieces = tl.maximum(divide_up(longest, tl.where(narrow, fine, size)), 1)
        states = tl.where(
            pieces > 1, tl.minimum(pieces.to(tl.int64) * queries, row_partials + 1), 0
        ).to(tl.int32)
        partial = tl.cumsum(states, 0)
        pieces = tl.where(partial <= room, pieces, 1)
        partial += first_state - states

    counts = tl.where(narrow == (kind == tasks.NARROW), tiles * pieces, 0)
    if kind == tasks.JOINS:
        counts = tl.where(pieces > 1, divide_up(queries, _JOINED), 0)
    _write_list(task_list, batch, kind, counts, (pieces, partial), LEVELS, P, W)


@triton.jit
def _joined(
    partials: Partials,
    index: tl.tensor,
    step: tl.tensor,
    pieces: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    AT_ONCE: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """A warp takes a query, with several of its pieces in flight, so warps need exchange nothing."""
    sums, maximum, total = empty_state(_JOINED, channels.shape[0])
    maximum, total = maximum[:, None], total[:, None]
    for first in range(0, pieces, AT_ONCE):
        states, highest = (), maximum
        for piece in tl.static_range(AT_ONCE):
            statistics, values = partial_pointers(
                partials, index[:, None] + (first + piece) * step, P
            )
            exists = live[:, None] & (first + piece < pieces)
            weighted = tl.load(values + channels, exists & (channels < P.value_format.channels), 0)
            states += (
                (
                    weighted,
                    tl.load(statistics, exists, MINUS_INFINITY),
                    tl.load(statistics + 1, exists, 0),
                ),
            )
            highest = tl.maximum(highest, states[piece][1])
        shift = finite_or_zero(highest)
        decay = tl.exp2(maximum - shift)
        sums, total, maximum = sums * decay, total * decay, highest
        for piece in tl.static_range(AT_ONCE):
            weight = tl.exp2(states[piece][1] - shift)
            sums, total = sums + states[piece][0] * weight, total + states[piece][2] * weight
    return sums, tl.max(maximum, 1), tl.sum(total, 1)


@triton.jit(
    do_not_specialize=[*BATCH_INTEGERS, "capacity", "partials", "fills"],
    do_not_specialize_on_alignment=BATCH_TENSORS,
)
def join_tasks(
    scratch, seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys,
    rows: int, tokens: int, table_stride: tl.tensor, table_width: int, table_height: int,
    window: int, lookahead: int, tree_width: int, fewest_tokens: int, most_tokens: int,
    restart_cost: int,
    out, lse, shared_lse, sinks, v_scale, v_factor: float,
    out_row_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    capacity: int, partials_start: int, partials: int, fills: int,
    P: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """The attention kernel lets this one start only after its own wait, so the task list is final."""
    CHANNELS: tl.constexpr = P.heads.value_block
    AT_ONCE: tl.constexpr = 2048 // max(CHANNELS, 256)
    let_next_start(W.dependent_launch)
    output = Output(
        out, lse, shared_lse, sinks, v_scale, v_factor, out_row_stride, out_token_stride,
        out_head_stride, tokens,
    )  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    if P.ragged:  # noqa: SIM102  # Triton compiles both sides of an `and`
        if fills:
            batch = Batch(
                seq_lens, cu_seqlens_q, page_indptr, table_rows, first_keys, rows, tokens,
                table_stride, table_width, table_height, window, lookahead, tree_width,
                fewest_tokens, most_tokens, restart_cost,
            )  # fmt: skip
            fill_unserved(batch, output, program, programs, 0, P)
    task_list, buffer = (
        task_list_in(scratch, capacity),
        Partials(scratch + partials_start, partials),
    )
    joins = tl.load(task_list.header + tasks.JOINS, cache_modifier=".cg")
    # Idle programs leave at once. One stays, so that this kernel never ends before attention does.
    if program == 0:
        wait_for_previous(W.dependent_launch)
    for ticket in range(program, joins * P.heads.kv_heads, programs):
        join, kv_head = (
            read_task(task_list, capacity + ticket // P.heads.kv_heads, ".cg"),
            ticket % P.heads.kv_heads,
        )
        row = join.row
        queries, channels = join.first_query + tl.arange(0, _JOINED), tl.arange(0, CHANNELS)
        count, pieces = row.tokens * P.heads.group, join.span.end
        first = partial_index(join, kv_head, queries, P)
        wait_for_previous(W.dependent_launch)
        step, live = count * P.heads.kv_heads, queries < count
        if P.batch_invariant:
            state = folded_partials(buffer, first, step, pieces, live, channels, AT_ONCE, P)
        else:
            state = _joined(buffer, first, step, pieces, live, channels, AT_ONCE, P)
        finish(output, state, join.row_index, row, kv_head, queries, live, channels, P)
