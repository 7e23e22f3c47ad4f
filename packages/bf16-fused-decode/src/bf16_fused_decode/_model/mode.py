"""What the engine asks of a mode."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Protocol

import torch

from .base_ops import EagerOps
from .batch import Padded
from .families import Family


class Mode(Protocol):
    family: Family
    # Whether a token's slot is its column in the padded call, and not its place in its text.
    keeps_slots: bool
    # Whether rotary tables are made for the whole padded call, outside any graph.
    pads_tables: bool

    def ops(self, padded: Padded, flat: bool = False) -> "ModeOps":
        """A `flat` prompt has only some of the padded pass's tokens, and may raise `PaddingNeeded`."""


class ModeOps(EagerOps):
    """Until they are `checked` by a pass with all rows in their places, the other facts are unknown."""

    dtype: torch.dtype | None = None  # that embeddings are rounded to
    checked = True  # the runner sets it
    eager_ops: Mapping[str, bool] = MappingProxyType({})  # as in `OpChecks`
    rows_interact = False  # so finished ones must go on
    rows_may_move = True
    graph_key: Hashable | None = ()  # equal for ops that launch the same kernels; None for no graph

    def for_kept_logits(self) -> tuple["ModeOps", int]:
        """For layers that eager runs only on a row's last tokens: their ops, and how many; 0 for all."""
        return self, 0
