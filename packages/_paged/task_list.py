"""The host's half of the task list: its room in the scratch buffer, and its launches.

`kernels/tasks.py` says what it holds.
"""

from typing import Any

import torch

from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.plan import Plan, Scratch
from .._runtime.spec import Spec
from . import schedule
from .arguments import batch_arguments, output_arguments, source_arguments
from .call import Attention, rows_of, tokens_of
from .family import TokenRange, Work
from .problem import Problem, rows_alone

POISON_WORDS, HEADER_WORDS, TASK_WORDS = 256, 32, 32
JOINED_QUERIES = 4
MOST_WAVES = 8  # of pieces; more would cost more in states than they even out
LEAST_PIECE_KEYS = 256
_WRITE = Kernel(".kernels.task_list", "write_task_list", __package__)
_JOIN = Kernel(".kernels.task_list", "join_tasks", __package__)
_JOINS_PER_SM, _WRITERS = 4, 16


def task_list_plan(
    card: Hardware,
    problem: Problem,
    work: Work,
    token_range: TokenRange,
    call: Attention[Spec],
    attention: Kernel,
    **options: Any,
) -> Plan:
    heads, tiling, batch = problem.heads, work.tiling, batch_arguments(call, token_range)
    rows, tokens, longest = rows_of(call), tokens_of(call), schedule.longest_row(call)
    workers = card.multiprocessors * tiling.programs_per_sm
    queries, tiles = tokens * heads.group, ceil_div(tokens * heads.group, tiling.queries)
    if problem.ragged:
        tiles += min(rows, tokens // token_range.fewest)
    else:
        queries, tiles = queries * rows, tiles * rows
    # Prompts that fill the card even themselves out, as their first tiles are short.
    whole = not problem.ragged and tiles * heads.kv_heads >= workers and longest <= 2 * tokens
    most_pieces = 1 if whole else ceil_div(longest, LEAST_PIECE_KEYS)

    capacity = tiles + 3 * MOST_WAVES * ceil_div(workers, heads.kv_heads) + 1
    blocks = ceil_div(rows, schedule.BLOCK_ROWS) or 1
    listed = POISON_WORDS + HEADER_WORDS + capacity * TASK_WORDS
    # A join takes two states or more.
    row_state_words = heads.kv_heads * schedule.partial_words(problem) + TASK_WORDS // 2
    if problem.batch_invariant:  # any state may be a segment's, with a task of its own
        row_state_words += TASK_WORDS
    other_words = listed + blocks + 64 + workers * work.fold_words
    room = max(schedule.SCRATCH_BYTES // 4 - other_words, 0) // row_state_words
    row_partials = min(room, 2 * queries * most_pieces) if most_pieces > 1 else 0
    if problem.batch_invariant:
        capacity, listed = capacity + row_partials, listed + row_partials * TASK_WORDS
    costs_start = schedule.aligned(listed + row_partials // 2 * TASK_WORDS)
    partials = {
        "capacity": capacity,
        "partials_start": costs_start + schedule.aligned(blocks),
        "partials": row_partials * heads.kv_heads,
    }

    # A few rows take shorter scans. Blocks take turns at the lists, each with one writer.
    levels = 5 if rows <= 32 else schedule.BLOCK_ROWS.bit_length() - 1
    writers = _WRITERS if blocks == 1 else 1
    steps = schedule.row_block_sums(problem, work, batch, 1, costs_start)
    common: dict[str, Any] = {"W": work, "launch_pdl": work.dependent_launch}
    steps.append(
        Launch(
            _WRITE, (blocks, writers, 3), **batch, **common, P=rows_alone(problem), workers=workers,
            capacity=capacity,
            row_partials=row_partials, costs_start=costs_start, LEVELS=levels,
            num_warps=8, num_stages=1,
        )
    )  # fmt: skip
    common.update(
        output_arguments(call), **partials, P=problem, enable_fp_fusion=not problem.batch_invariant
    )
    programs = workers if row_partials else min(workers, tiles * heads.kv_heads)
    steps.append(
        Launch(
            attention, (programs,), **common, **source_arguments(call), **options,
            tokens=tokens, window=call.window, lookahead=call.lookahead,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )
    )  # fmt: skip
    fills = int(problem.ragged and token_range.fewest == 1)
    if row_partials or fills:
        joins = min(
            ceil_div(queries, JOINED_QUERIES) * heads.kv_heads, _JOINS_PER_SM * card.multiprocessors
        )
        steps.append(
            Launch(_JOIN, (joins,), **batch, **common, fills=fills, num_warps=4, num_stages=1)
        )
    words = partials["partials_start"]
    words += schedule.state_words(problem, work, partials["partials"], programs)
    return Plan(steps, Scratch(words, torch.float32))
