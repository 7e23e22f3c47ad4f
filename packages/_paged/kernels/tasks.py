"""The task list: a list of tasks that one kernel writes, and from which the next one's programs draw.

A task is a tile of one row's queries with a range of its keys, and stands once for all KV heads.
Wide tasks need the tensor cores and lie at the list's front; narrow ones, of half a tile or less,
need bandwidth and lie at its back. A join is a few queries whose pieces must be combined.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import task_list as layout
from .masks import Span
from .rows import Row

DRAWN, WIDE, NARROW, JOINS = (tl.constexpr(word) for word in range(4))
_POISON_WORDS, _HEADER_WORDS = tl.constexpr(layout.POISON_WORDS), tl.constexpr(layout.HEADER_WORDS)
FIELDS = tl.constexpr(layout.TASK_WORDS // 2)


class TaskList(NamedTuple):
    poison: tl.tensor  # a row of NaN in any format, which is read in place of a bad page's
    header: tl.tensor  # counts, by the names above
    tasks: tl.tensor  # and after `capacity` of them, the joins
    capacity: tl.tensor


class Task(NamedTuple):
    row_index: tl.tensor
    row: Row
    first_query: tl.tensor
    span: Span
    partial: tl.tensor  # where the first query's state goes; negative if the task has all its keys


@triton.jit
def task_list_in(scratch, capacity: tl.tensor) -> TaskList:
    header = (scratch + _POISON_WORDS).to(tl.pointer_type(tl.int32))
    return TaskList(
        scratch, header, (header + _HEADER_WORDS).to(tl.pointer_type(tl.int64)), capacity
    )


@triton.jit
def fields_of(task: Task) -> tl.tuple:
    row, span = task.row, task.span
    return (
        task.row_index, tl.where(row.valid, row.length, -1), row.first_key, row.first_token, row.tokens,
        row.table_start, task.first_query, span.first, span.begin, span.end, task.partial,
    )  # fmt: skip


@triton.jit
def write_tasks(task_list: TaskList, places: tl.tensor, task: Task, live: tl.tensor) -> None:
    fields = fields_of(task)
    for field in tl.static_range(len(fields)):
        tl.store(task_list.tasks + places * FIELDS + field, fields[field], live)


@triton.jit
def task_of(fields: tl.tuple) -> Task:
    small = ()
    for field in tl.static_range(11):
        small += (fields[field].to(tl.int32),)
    index, length, first_key, first_token, tokens, _, first_query, first, begin, end, partial = (
        small  # type: ignore[misc]
    )
    row = Row(tl.maximum(length, 0), first_key, first_token, tokens, fields[5], length >= 0)
    return Task(index, row, first_query, Span(first, begin, end), partial)


@triton.jit
def read_task(task_list: TaskList, place: tl.tensor, CACHE: tl.constexpr) -> Task:
    fields = ()
    for field in tl.static_range(11):
        fields += (tl.load(task_list.tasks + place * FIELDS + field, cache_modifier=CACHE),)
    return task_of(fields)


@triton.jit
def task_counts(task_list: TaskList) -> tl.tuple:
    """Of wide and of narrow ones. Only rows that overlap can make more than there is room for."""
    capacity = task_list.capacity.to(tl.uint32)
    wide = tl.minimum(tl.load(task_list.header + WIDE).to(tl.uint32), capacity)
    narrow = tl.minimum(tl.load(task_list.header + NARROW).to(tl.uint32), capacity)
    return wide.to(tl.int32), (tl.minimum(wide + narrow, capacity) - wide).to(tl.int32)


@triton.jit
def place_of(
    task_list: TaskList, counts: tl.tuple, ticket: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """The task of a ticket, or -1 when all are taken. Its KV head is the ticket's remainder.

    The wide tasks are spread among the narrow ones, so that both kinds run at once. The last of
    the narrow ones, which are short, are left to even out the end.
    """
    wide, narrow = counts
    turn, mixed = ticket // P.heads.kv_heads, wide + narrow * 5 // 8
    place = turn
    if narrow > 0:
        before = tl.cdiv(tl.minimum(turn, mixed).to(tl.int64) * wide, tl.maximum(mixed, 1))
        is_wide = (turn < mixed) & (before * mixed < (turn + 1).to(tl.int64) * wide)
        place = tl.where(is_wide, before, task_list.capacity - 1 - (turn - before)).to(tl.int32)
    return tl.where(turn < wide + narrow, place, -1)


@triton.jit
def draw_ticket(task_list: TaskList) -> tl.tensor:
    """A program's first ticket is its own number."""
    return tl.num_programs(0) + tl.atomic_add(task_list.header + DRAWN, 1, sem="relaxed")


@triton.jit
def partial_index(task: Task, kv_head: tl.tensor, queries: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return (task.partial + queries - task.first_query) * P.heads.kv_heads + kv_head
