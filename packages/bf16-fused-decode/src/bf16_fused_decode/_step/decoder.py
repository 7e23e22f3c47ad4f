"""A fused step for one batch size and cache length, with the buffers that its graph is bound to."""

import contextlib
import functools
import gc
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .checked_ops import CheckedOps
from .families import Family
from .ops import Pair, Window
from .step import LayerState, Observer, decode_step

Tensor = torch.Tensor
_capturing = threading.Lock()  # whatever reaches the side stream during a capture would join it


def tables_branch(model: Any) -> bool:
    """Whether the rotary module branches on the host, and so must run outside the graph."""
    return any(word in str(model.model.rotary_emb.rope_type) for word in ("dynamic", "longrope"))


class Decoder:
    """Steps on the tensors of a static `cache`, whose counters it leaves alone.

    Between `start` and `settle`, the sliding layers are rotated rings.
    """

    def __init__(self, model: Any, family: Family, cache: Any) -> None:
        self._model, self._family = model, family
        self.ops = CheckedOps(model, family)
        self._kinds = [(layer.max_cache_len, layer.is_sliding) for layer in cache.layers]
        self._buffers = [(layer.keys, layer.values) for layer in cache.layers]
        self._capacity = min((n for n, sliding in self._kinds if not sliding), default=math.inf)
        rows = len(cache.layers[0].keys)
        device = model.device
        self._tokens, self._positions = (
            torch.zeros(rows, 1, dtype=torch.long, device=device) for _ in "tp"
        )
        # For each kind of layer: its next slot before wrapping, and which slots hold real keys.
        self._filled = {
            kind: torch.zeros(1, dtype=torch.long, device=device) for kind in self._kinds
        }
        self._real = {
            kind: torch.zeros(rows, kind[0], dtype=torch.bool, device=device)
            for kind in self._kinds
        }
        rope_type = model.model.rotary_emb.rope_type
        self._table_kinds = (
            list(model.config.layer_types)
            if isinstance(rope_type, dict)
            else [None] * len(self._kinds)
        )
        self._tables_branch = tables_branch(model)
        self._tables: dict[str | None, Pair] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._first = self._steps = 0
        self._launched_ahead = False

    @property
    def graphed(self) -> bool:
        return self._graph is not None

    def capture(self) -> None:
        """After a first step, which has checked the ops. The interpreter gets no graph."""
        if self._model.device.type != "cuda":
            return
        stream = self._stream = _side_stream(self._model.device)
        current = torch.cuda.current_stream()
        # `torch.cuda.graph` would always collect garbage and empty the allocator, which takes longer.
        with _capturing, torch.cuda.stream(stream), _without_garbage_collection():
            stream.wait_stream(current)
            torch.cuda.current_blas_handle()  # else the workspace would pin this graph's pool
            try:
                self._record()
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()  # a capture cannot take back the allocator's cached blocks
                self._record()

    def _record(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            self._logits = self._run()
        finally:
            graph.capture_end()
        self._graph, self._finished = graph, torch.cuda.Event()

    def start(self, tokens: int, attention_mask: Tensor | None, positions: Tensor) -> None:
        """Go on from the cache's first `tokens`. `positions [B, 1]` are the next token's."""
        self._first, self._steps = tokens, 0
        self._positions.copy_(positions)
        for kind, real in self._real.items():
            kept = min(self._first, kind[0])
            self._filled[kind].fill_(kept)
            real[:, kept:] = False
            real[:, :kept] = (
                True
                if attention_mask is None
                else attention_mask[:, self._first - kept : self._first]
            )

    def settle(self) -> int:
        """Put the rings in the order of transformers' windows. Returns the tokens in the cache."""
        for (length, _), pair in zip(self._kinds, self._buffers, strict=True):
            if (overflow := min(self._first, length) + self._steps - length) > 0:
                for buffer in pair:
                    buffer.copy_(buffer.roll(-overflow, 2))
        self._first, self._steps = self._first + self._steps, 0
        return self._first

    def launch_ahead(self, tokens: Tensor) -> None:
        """Start the next step on the side stream, so that the host may sync and prepare meanwhile.

        If that step is never asked for, the cache has one token too many.
        """
        room_left = self._first + self._steps < self._capacity
        if self._graph is not None and not self._tables_branch and room_left:
            self._tokens.copy_(tokens)
            self._replay(self._graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """On the side stream, since all graphs share its cuBLAS workspace."""
        current = torch.cuda.current_stream()
        with _capturing, torch.cuda.stream(self._stream):
            self._stream.wait_stream(current)
            graph.replay()
            self._finished.record()
        self._launched_ahead = True

    def join(self) -> bool:
        """Order the current stream after a step launched ahead; say whether there was one."""
        launched, self._launched_ahead = self._launched_ahead, False
        if launched:
            self._finished.wait()
        return launched

    def require_room(self, tokens: int) -> None:
        if tokens > self._capacity:
            raise ValueError(
                f"the static cache is full at {self._capacity} tokens; expected a longer one"
            )

    def step(self, tokens: Tensor, observe: Observer | None = None) -> Tensor:
        """The logits, which the next step overwrites. An observer runs outside the graph."""
        self.require_room(self._first + self._steps + 1)
        self._steps += 1
        if self.join():
            return self._logits
        self._tokens.copy_(tokens)
        if self._tables_branch:
            for kind, pair in self._rotary_tables().items():
                for buffer, table in zip(self._tables.setdefault(kind, pair), pair, strict=True):
                    buffer.copy_(table)
        if self._graph is None or observe:
            return self._run(*([observe] if observe else []))
        self._replay(self._graph)
        self.join()
        return self._logits

    def _run(self, *observer: Observer) -> Tensor:
        tables = self._tables if self._tables_branch else self._rotary_tables()
        windows = {kind: self._advance(*kind) for kind in self._filled}
        states = [
            LayerState(tables[table_kind], buffers, windows[kind])
            for table_kind, buffers, kind in zip(
                self._table_kinds, self._buffers, self._kinds, strict=True
            )
        ]
        self._positions += 1
        return decode_step(self._model, self.ops, self._tokens, states, *observer)

    def _rotary_tables(self) -> dict[str | None, Pair]:
        def widened(table: Tensor) -> Tensor:
            return (
                torch.cat((table, table), -1)
                if self._family.half_width_tables
                else table.contiguous()
            )

        rotary, like = self._model.model.rotary_emb, self._buffers[0][0]
        tables = {}
        for kind in dict.fromkeys(self._table_kinds):
            cos, sin = rotary(like, self._positions, *([kind] if kind else []))
            tables[kind] = widened(cos), widened(sin)
        return tables

    def _advance(self, length: int, sliding: bool) -> Window:
        """transformers rolls a full window by one key. Ours is a ring, read in the same order."""
        filled, real = self._filled[length, sliding], self._real[length, sliding]
        slot = filled % length
        real.index_fill_(1, slot, True)
        filled += 1
        if not sliding:
            return Window(slot, real, None)
        rotation = (filled - length).clamp_(min=0) % length
        order = (torch.arange(length, device=real.device) + rotation) % length
        return Window(slot, real.index_select(1, order), rotation)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: cuBLAS keeps a workspace for each stream that it has seen, for good."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection may destroy another graph, which ends a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
