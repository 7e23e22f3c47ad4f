"""Sparse attention's extra cache. A pre-pass joins each token's two lists of slots into one.

In that list the extra cache's slots follow the main one's. `kernels/selection.py` reads it.
"""

import dataclasses
from typing import cast

import torch

from .._runtime.call import Call, T, Written, changed
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from .call import Attention

Tensor = torch.Tensor
_JOIN_LISTS = Kernel(".kernels.selection", "join_lists", __package__)
_SLOTS = 1024  # of a program


def with_one_list(call: Attention[Tensor]) -> list[Attention[Tensor]]:
    slots, extra_slots = call.block_table, cast(Tensor, call.extra_slots)
    tokens, width = slots.shape[0], slots.shape[1] + extra_slots.shape[1]
    joined = slots.new_empty(size=(tokens, width), dtype=torch.int32)
    lengths = slots.new_empty(size=(tokens,), dtype=torch.int32)
    caches = call.key_cache, cast(Tensor, call.extra_cache)
    _join_lists.run(
        _JoinLists(*caches, slots, extra_slots, call.seq_lens, call.extra_counts, joined, lengths)
    )
    lists = {"block_table": joined, "seq_lens": lengths, "extra_slots": None, "extra_counts": None}
    return [changed(call, **lists, validate=False)]


@dataclasses.dataclass(slots=True)
class _JoinLists(Call[T]):
    cache: T
    extra_cache: T
    slots: T
    extra_slots: T
    counts: T | None
    extra_counts: T | None
    joined: Written[T]
    lengths: Written[T]


def _plan(card: Hardware | None, call: _JoinLists[Spec]) -> Plan:
    widths = call.slots.shape[1], call.extra_slots.shape[1]
    dependent = bool(card and card.dependent_launch)
    first_extra = call.cache.shape[0] * call.cache.shape[1] or 1  # as attention's `pages`
    launch = Launch(
        _JOIN_LISTS, (call.slots.shape[0], ceil_div(max(widths), _SLOTS) or 1),
        width=widths[0], extra_width=widths[1],
        stride=call.slots.stride(0), extra_stride=call.extra_slots.stride(0),
        first_extra=first_extra,
        all_slots=first_extra + call.extra_cache.shape[0] * call.extra_cache.shape[1],
        SLOTS=_SLOTS, DEPENDENT=dependent, launch_pdl=dependent,
    )  # fmt: skip
    return Plan([launch])


_join_lists = Operator("join_lists", _JoinLists, _plan)
