"""The running rows' texts on the card, and the operators by which a step needs nothing from the host.

A row has a seat while it runs. Its drafts lie behind its text. All tensors are contiguous, and int32
unless they are a step's tokens.
"""

import dataclasses
from typing import NamedTuple

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div, power_of_two_above
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan, Scratch
from .._runtime.spec import Spec
from . import heuristics

Tensor = torch.Tensor
NO_SEAT = -1
SOURCES, LONGEST_MATCH = 8, 15  # the texts that a row drafts from, and what fits a match's score
HEADER = 3  # of a row's report: its kept tokens, its right drafts, and why it kept no more
DOUBTFUL, FAILED = 1, 2
_LAY_OUT, _KEEP, _FIND, _COPY = (
    Kernel(".kernels.seats", name, __package__)
    for name in ("lay_out_step", "keep_tokens", "find_matches", "copy_drafts")
)
_BLOCK, _PARTS = 1024, 8  # of a text that is searched


class Seats(NamedTuple):
    texts: Tensor  # [seats, room]
    lengths: Tensor  # [seats]; a text's last token is not in the cache yet
    origins: Tensor  # [seats, 2]: the row's index in its call, and its prompt's length


@dataclasses.dataclass(slots=True)
class LayOut(Call[T]):
    """Each row's tokens from `offset` places after its last one. See `Layout` for the results."""

    texts: Written[T]
    lengths: T
    origins: T
    plan: T  # [3, rows]: each one's seat, and the states that it reads and writes
    latest: T | None  # [rows, any]: its last column is written to the last of these tokens first
    table: T
    tokens: Written[T]  # [rows, width]
    counters: Written[T]  # [rows * width, 2], for the noise of the token that follows each
    positions: Written[T]
    slots: Written[T]
    spans: Written[T]
    states: Written[T]
    row_entries: int
    offset: int


def _plan_lay_out(card: Hardware | None, call: LayOut[Spec]) -> Plan:
    heuristics.needed(card)
    (rows, width), pools = call.tokens.shape, call.table.shape[0]
    launch = Launch(
        _LAY_OUT, (rows,), room=call.texts.shape[1], width=width, offset=call.offset,
        latest_width=call.latest.shape[1] if call.latest else 0, row_entries=call.row_entries,
        table_stride=call.table.strides[0], slot_stride=call.slots.shape[0] // pools,
        row_stride=call.states.shape[0] // 2, POOLS=pools, BLOCK=_lanes(width), num_warps=1,
    )  # fmt: skip
    return Plan([launch])


@dataclasses.dataclass(slots=True)
class Keep(Call[T]):
    """A row keeps its chosen tokens up to the first that is not its draft, or before one in doubt."""

    texts: Written[T]
    lengths: Written[T]
    plan: T
    tokens: T  # [rows, width]
    uncertain: T | None
    failed: Written[T] | None  # which it leaves false
    report: Written[T]  # [rows, HEADER + width]
    drafts: int  # of each row; one more than the step has verified is still compared


def _plan_keep(card: Hardware | None, call: Keep[Spec]) -> Plan:
    heuristics.needed(card)
    rows, width = call.tokens.shape
    launch = Launch(
        _KEEP, (rows,), room=call.texts.shape[1], width=width, drafts=call.drafts,
        BLOCK=_lanes(width), num_warps=1,
    )  # fmt: skip
    return Plan([launch])


@dataclasses.dataclass(slots=True)
class LookUp(Call[T]):
    """A row's drafts are what followed the longest match of its end. Its own latest one wins a tie."""

    texts: Written[T]
    lengths: T
    origins: T
    sources: T  # [rows, up to SOURCES]: the row's seat, then those whose answers are searched too
    drafts: int
    longest: int


def _plan_look_up(card: Hardware | None, call: LookUp[Spec]) -> Plan:
    heuristics.needed(card)
    (rows, sources), room = call.sources.shape, call.texts.shape[1]
    parts = min(ceil_div(room, _BLOCK), _PARTS)
    find = Launch(
        _FIND, (rows, sources, parts), room=room, LONGEST=call.longest, BLOCK=_BLOCK, num_warps=8
    )
    copy = Launch(
        _COPY, (rows,), room=room, source_count=sources, parts=parts, drafts=call.drafts,
        SCORES=SOURCES * _PARTS, BLOCK=_lanes(call.drafts), num_warps=1,
    )  # fmt: skip
    return Plan([find, copy], Scratch(rows * sources * parts, torch.int32))


def _lanes(width: int) -> int:
    return max(power_of_two_above(width), 32)


lay_out_op = Operator("lay_out_step", LayOut, _plan_lay_out)
keep_op = Operator("keep_tokens", Keep, _plan_keep)
look_up_op = Operator("look_up_drafts", LookUp, _plan_look_up)
