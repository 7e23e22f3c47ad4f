"""Options that need work before the attention kernels: a tree's mask, and shared prefixes.

Each takes a call with the option, and gives the calls that serve it without.
"""

import dataclasses
import math
from typing import cast

import torch

from .._runtime.call import Call, T, Written, changed
from .._runtime.hardware import Hardware
from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .._runtime.operator import Operator
from .._runtime.plan import Plan
from .._runtime.spec import Spec
from .arguments import batch_arguments
from .call import Attention, rows_of
from .family import TokenRange
from .problem import describe, rows_alone

Tensor = torch.Tensor
_PACK_TREE = Kernel(".kernels.pre_passes", "pack_tree", __package__)
_GROUP_ROWS = Kernel(".kernels.pre_passes", "group_rows", __package__)
_TREE_TOKENS, _GROUPED_ROWS = 32, 256  # of a program


def with_packed_tree(call: Attention[Tensor]) -> list[Attention[Tensor]]:
    mask = cast(Tensor, call.tree_mask)
    tree = mask.new_empty(size=mask.shape[:-1], dtype=torch.int64)
    _pack_tree.run(_PackTree(mask, tree))
    return [changed(call, tree_mask=None, tree=tree, tree_width=mask.shape[-1], validate=False)]


@dataclasses.dataclass(slots=True)
class _PackTree(Call[T]):
    mask: T
    tree: Written[T]


def _plan_tree(card: Hardware | None, call: _PackTree[Spec]) -> Plan:
    mask, count, dependent = (
        call.mask,
        math.prod(call.tree.shape),
        bool(card and card.dependent_launch),
    )
    launch = Launch(
        _PACK_TREE, (ceil_div(count, _TREE_TOKENS),), count=count, tokens=mask.shape[-2],
        width=mask.shape[-1], row_stride=mask.stride(0) if len(mask.shape) == 3 else 0,
        token_stride=mask.stride(-2), column_stride=mask.stride(-1), TOKENS=_TREE_TOKENS,
        DEPENDENT=dependent, launch_pdl=dependent,
    )  # fmt: skip
    return Plan([launch])


def can_share(call: Attention[Spec]) -> bool:
    """Else the rows read their prefixes for themselves, which gives the same result."""
    flat = len(call.query.shape) == 3 or all(
        1 in spec.shape[:2] or spec.strides[0] == spec.shape[1] * spec.strides[1]
        for spec in (call.query, call.rope_query, call.out)
        if spec
    )
    some = call.prefix_lens is not None and not call.prefix_lens.empty and rows_of(call) > 0
    return some and flat and not (call.batch_invariant or call.alibi_slopes or call.first_keys)


def without_sharing(call: Attention[Tensor]) -> list[Attention[Tensor]]:
    return [changed(call, group_bounds=None, prefix_lens=None, validate=False)]


def in_two_passes(call: Attention[Tensor]) -> list[Attention[Tensor]]:
    """First each group is one row, with all its tokens. Then each row adds its own keys to that."""
    (plain,), groups = without_sharing(call), len(cast(Tensor, call.prefix_lens))
    sizes = groups, groups + 1, groups, len(cast(Tensor, call.seq_lens))
    lengths, bounds, table_rows, shared = (
        call.query.new_empty(size=(n,), dtype=torch.int32) for n in sizes
    )
    grouping = changed(
        call, _Grouping, group_lens=lengths, group_tokens=bounds, group_table_rows=table_rows,
        rows_shared=shared,
    )  # fmt: skip
    _group_rows.run(grouping)
    query, out = call.query.flatten(0, -3), call.out.flatten(0, -3)
    lse = query.new_empty(size=query.shape[:-1], dtype=torch.float32)
    rope = None if call.rope_query is None else call.rope_query.flatten(0, -3)
    together = changed(
        plain, query=query, rope_query=rope, out=out, lse=lse, seq_lens=lengths,
        cu_seqlens_q=bounds, table_rows=table_rows, sinks=None,
        tree=None, window=0, lookahead=0, max_query_len=0, new_tokens_cached=False,
    )  # fmt: skip
    return [together, changed(plain, first_keys=shared, shared_lse=lse)]


@dataclasses.dataclass(slots=True)
class _Grouping(Attention[T]):
    group_lens: Written[T] | None = None
    group_tokens: Written[T] | None = None
    group_table_rows: Written[T] | None = None
    rows_shared: Written[T] | None = None


def _plan_groups(card: Hardware | None, call: _Grouping[Spec]) -> Plan:
    if card is None or call.prefix_lens is None:
        raise ValueError("expected a card and prefix_lens, as only attention has this op")
    groups, dependent = call.prefix_lens.shape[0], card.dependent_launch
    launch = Launch(
        _GROUP_ROWS, (groups + ceil_div(rows_of(call), _GROUPED_ROWS),),
        **batch_arguments(call, TokenRange(1, 1, False)), groups=groups, P=rows_alone(describe(card, call)),
        ROWS=_GROUPED_ROWS, DEPENDENT=dependent, launch_pdl=dependent,
    )  # fmt: skip
    return Plan([launch])


_pack_tree = Operator("pack_tree", _PackTree, _plan_tree)
_group_rows = Operator("group_rows", _Grouping, _plan_groups)
