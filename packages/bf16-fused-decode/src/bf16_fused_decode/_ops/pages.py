"""A layer's paged cache as the kernels see it, and the operator that copies rows out of it."""

import dataclasses
from typing import NamedTuple

import torch

from .._runtime.call import Call, T, Written
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from . import heuristics

Tensor = torch.Tensor
PAGE = 16  # slots
NO_PAGE = -1  # in place of a page's holes
_READ_PAGES = Kernel(".kernels.pages", "read_pages", __package__)


class Pages(NamedTuple):
    """One layer's. Kernels find them at `address`, so a graph outlives the tensors."""

    keys: Tensor  # [pages, Hkv, PAGE, D]
    values: Tensor  # in the same allocation
    address: Tensor  # int64: that of `keys`, and their pages


class Rows(NamedTuple):
    """Where the rows of a batch lie in the pages, in int32.

    Kernels read these before they wait for the kernel before them, which must not write them.
    """

    table: Tensor  # the pages of all rows, one row after the other
    holes: Tensor  # for each entry, a bit for each slot that holds padding
    # [4, rows]: a row's first entry, its first slot that is no padding, its slots with the new ones,
    # and the length of the static cache whose bits are wanted.
    spans: Tensor
    slots: Tensor  # of each new token: its page * PAGE + its place there
    bounds: Tensor | None  # of each row's new tokens, unless all rows have as many
    most_slots: int  # no row has more; 0 if that is unknown


def read_pages(
    pages: Pages, rows: Rows, length: int, skipped: int = 0, with_padding: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Dense keys and values `[B, Hkv, length, D]`, with zeros where there are none, and `is_token`.

    A row starts after `skipped` slots, or later if its last one would not fit.
    """
    count, heads = rows.spans.shape[1], pages.keys.shape[1]
    keys, values = (x.new_empty(count, heads, length, x.shape[3]) for x in pages[:2])
    is_token = rows.table.new_empty(count, length)
    read_op.run(Read(*pages, *rows[:3], keys, values, is_token, skipped, with_padding))
    return keys, values, is_token


@dataclasses.dataclass(slots=True)
class Read(Call[T]):
    keys: T
    values: T
    address: T
    table: T
    holes: T
    spans: T
    keys_out: Written[T]
    values_out: Written[T]
    is_token: Written[T]
    skipped: int
    with_padding: bool


def _plan(card: Hardware | None, call: Read[Spec]) -> Plan:
    card, (rows, heads, length, dim) = heuristics.needed(card), call.keys_out.shape
    value_dim, slots = call.values.shape[3], 32
    launch = Launch(
        _READ_PAGES, (ceil_div(length, slots) * rows * heads,), length=length, skipped=call.skipped,
        span_stride=call.spans.strides[0], key_strides=call.keys.strides[:3],
        value_strides=call.values.strides[:3], HEADS=heads, DIM=dim, VALUE_DIM=value_dim,
        BLOCK=heuristics.channel_block(max(dim, value_dim)), SLOTS=slots,
        WITH_PADDING=call.with_padding, **heuristics.launch_options(card, warps=4),
    )  # fmt: skip
    return Plan([launch])


read_op = Operator("read_pages", Read, _plan)
