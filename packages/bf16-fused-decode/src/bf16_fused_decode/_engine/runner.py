"""Runs passes of one model, by a graph where one fits. Its graphs outlast the calls and their pages."""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .._model.blocks import Observer
from .._model.forward import hidden_states, logits_of_each, unobserved
from .._model.mode import Mode, ModeOps
from .._ops.cuda_graph import CudaGraph, wait_for_graphs
from .cache import PagedCache
from .layout import Layout
from .memory import Footprint

Tensor = torch.Tensor
_KEPT_GRAPHS = 96  # each holds its result


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Runner:
    def __init__(self, model: Any, mode: Mode, windows: Sequence[int | None]) -> None:
        self.model, self.mode, self.cache = model, mode, PagedCache(model, windows)
        self.device: torch.device = model.device
        self.observe: Observer | None = None  # which then sees every pass, at the padded shape
        self._graphs: OrderedDict[Hashable, tuple[CudaGraph[Tensor], list[Tensor]]] = OrderedDict()
        self._launched: CudaGraph[Tensor] | None = None
        self._weights: list[int] = []

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.model, self.cache)

    def bind(self, weights: list[int]) -> None:
        """The addresses of those that may move between calls."""
        if weights != self._weights:
            self._graphs.clear()
            self._weights = weights

    def open(self, rows: int, row_entries: int) -> None:
        wait_for_graphs(self.device)
        if not self.cache.has_room(rows * row_entries):
            self._graphs.clear()
        self.cache.open(rows, row_entries)

    def close(self) -> None:
        wait_for_graphs(self.device)
        self.cache.close()

    def graph_key(self, ops: ModeOps) -> Hashable | None:
        """None if their passes get no graph."""
        return ops.graph_key if has_graphs(self.device) and not self.observe else None

    def _key(
        self, ops: ModeOps, layout: Layout, inputs: Sequence[Tensor], is_step: bool
    ) -> Hashable:
        return layout, is_step, self.graph_key(ops), tuple([(x.shape, x.dtype) for x in inputs])

    def buffers(
        self, ops: ModeOps, layout: Layout, inputs: Sequence[Tensor], is_step: bool
    ) -> Sequence[Tensor]:
        """Where to write such inputs for the next launch, so that it need not copy them."""
        self.join()
        found = self._graphs.get(self._key(ops, layout, inputs, is_step))
        return found[1] if found else inputs

    def launch(
        self,
        ops: ModeOps,
        layout: Layout,
        inputs: Sequence[Tensor],
        is_step: bool,
        capture: bool = True,
    ) -> Tensor:
        """A step's logits or a prompt's hidden states, which are valid from `join` to the next launch.

        `inputs` are the tokens or their embeddings, the layout's integers, and any rotary tables.
        """

        def run(tokens: Tensor, packed: Tensor, *tables: Tensor) -> Tensor:
            model = self.model
            batch, positions = layout.unpack(packed, self.cache)
            observe = self.observe or unobserved
            hidden = hidden_states(model, ops, tokens, batch, positions, tables, observe)
            return logits_of_each(model, ops, hidden) if is_step else hidden

        self.join()
        if not (capture and ops.checked) or self.graph_key(ops) is None:
            result, ops.checked = run(*inputs), True
            return result
        key = self._key(ops, layout, inputs, is_step)
        if key not in self._graphs:
            result = run(*inputs)  # compiles, and tries what cuBLAS does at this size
            with torch.inference_mode(False), torch.no_grad():
                buffers = [x.clone() for x in inputs]
                sibling = next((graph for graph, _ in self._graphs.values()), None)
                self._graphs[key] = CudaGraph(lambda: run(*buffers), self.device, sibling), buffers
            if len(self._graphs) > _KEPT_GRAPHS:
                self._graphs.popitem(last=False)
            return result
        self._graphs.move_to_end(key)
        self._launched, buffers = self._graphs[key]
        for buffer, given in zip(buffers, inputs, strict=True):
            if buffer is not given:
                buffer.copy_(given)
        self._launched.launch()
        return self._launched.result

    def join(self) -> None:
        """Order the current stream after the latest launch."""
        if self._launched:
            self._launched.join()
            self._launched = None
