"""Rotary tables, which always come from the model's own module."""

from typing import Any

import torch

from .attending import Pair
from .families import Family

Tensor = torch.Tensor
_STEPS_AHEAD = 64
_FAR_POSITION = 30001  # where a rounding of the angle shows in a 16-bit table


def tables_branch(module: Any) -> bool:
    """Whether this is a rotary module that branches on the host, and so cannot run in a graph."""
    kind = vars(module).get("rope_type")
    return kind is not None and any(word in str(kind) for word in ("dynamic", "longrope"))


def rotary_tables(model: Any, family: Family, like: Tensor, positions: Tensor) -> list[Pair]:
    """Each layer's. Layers of one kind share theirs."""
    tables = _by_kind(model, family, like, positions)
    return [tables[kind] for kind in _kinds(model)]


def _kinds(model: Any) -> list[str | None]:
    by_kind = isinstance(model.model.rotary_emb.rope_type, dict)
    return model.config.layer_types if by_kind else [None] * model.config.num_hidden_layers


def _by_kind(model: Any, family: Family, like: Tensor, positions: Tensor) -> dict[str | None, Pair]:
    def widened(table: Tensor) -> Tensor:
        return torch.cat((table, table), -1) if family.half_width_tables else table.contiguous()

    tables = {}
    for kind in dict.fromkeys(_kinds(model)):
        cos, sin = model.model.rotary_emb(like, positions, *([kind] if kind else []))
        tables[kind] = widened(cos), widened(sin)
    return tables


class TablesAhead:
    """Those of so many `steps`, made together, since their dozen small kernels would delay each."""

    def __init__(self, model: Any, family: Family, rows: int) -> None:
        self._model, self._family = model, family
        self._like = torch.empty(0, dtype=model.dtype, device=model.device)
        self._buffers: dict[str | None, Tensor] = {}
        self.branches = tables_branch(model.model.rotary_emb)
        self.steps = 1 if self.branches or not self._keep_their_bits(rows) else _STEPS_AHEAD

    def _made(self, positions: Tensor, steps: int) -> dict[str | None, Tensor]:
        """`[steps, 2, B, 1, R]` for each kind of layer."""
        later = positions + torch.arange(steps, device=positions.device)[:, None, None]
        tables = _by_kind(self._model, self._family, self._like, later.flatten(0, 1))
        return {
            kind: torch.stack([table.unflatten(0, (steps, -1)) for table in pair], 1)
            for kind, pair in tables.items()
        }

    def _keep_their_bits(self, rows: int) -> bool:
        """With TF32 on, cuBLAS rounds the angles' factors in some of its kernels alone."""
        far = torch.full((rows, 1), _FAR_POSITION, device=self._like.device)
        together, alone = (self._made(far, steps).values() for steps in (_STEPS_AHEAD, 1))
        return all(torch.equal(many[:1], one) for many, one in zip(together, alone, strict=True))

    def refill(self, positions: Tensor) -> None:
        """From the step whose `positions [B, 1]` these are."""
        for kind, tables in self._made(positions, self.steps).items():
            self._buffers.setdefault(kind, tables).copy_(tables)

    def of_step(self, number: Tensor) -> list[Pair]:
        """Each layer's, so many steps after the refill."""
        chosen = {kind: ahead.index_select(0, number)[0] for kind, ahead in self._buffers.items()}
        return [(chosen[kind][0], chosen[kind][1]) for kind in _kinds(self._model)]
