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

    def narrow_to_kept_logits(self) -> int:
        """From here on, eager runs only a row's last tokens. It gives how many to take; 0 for all."""
        return 0
