"""A fused step for one batch size and cache length, with the buffers that its graph is bound to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._orders.cancelling import seeded_normal
from .._runtime.internals import zero_all
from .checked_ops import CheckedOps, checks_orders
from .families import Family
from .ops import Pair, Window
from .step import LayerState, Observer, decode_step

Tensor = torch.Tensor


@contextlib.contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, "eager"
    try:
        yield
    finally:
        model.config._attn_implementation = before


def tables_branch(model: Any) -> bool:
    """Whether the rotary module branches on the host, and so must run outside the graph."""
    return any(word in str(model.model.rotary_emb.rope_type) for word in ("dynamic", "longrope"))


class Decoder:
    """Between `start` and `settle`, the counters of the lent cache are stale and rings are rotated."""

    def __init__(self, model: Any, family: Family, rows: int, cache: Any) -> None:
        self._model, self._family = model, family
        self.ops = CheckedOps(model, family)
        self._kinds = [(layer.max_cache_len, layer.is_sliding) for layer in cache.layers]
        self._buffers = [
            _cache_buffers(layer.self_attn, rows, length)
            for layer, (length, _) in zip(model.model.layers, self._kinds, strict=False)
        ]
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

    def set_up(self) -> bool:
        """Check each op, capture the graph, and say whether a whole step equals the model's."""
        from transformers import StaticCache

        model, normal = self._model, seeded_normal(self._model.dtype, self._model.device)
        cache = StaticCache(model.config, max(length for length, _ in self._kinds))
        self.lend_to(cache)
        for buffer in self._flat_buffers():
            normal(buffer.shape, out=buffer)
        seen = min(length for length, _ in self._kinds) - 1
        _set_counters(cache, seen)
        tokens = (
            torch.arange(len(self._tokens), device=model.device)[:, None] % model.config.vocab_size
        )
        positions = torch.ones_like(tokens)
        with _keeping_state(model.model.rotary_emb):
            self.start(cache, None, positions)
            self.step(tokens)
            if model.device.type == "cuda" and not self._family.has_experts:
                self._capture()
            self.start(cache, None, positions)
            ours, self._steps = self.step(tokens), 0  # the model then writes the same slot
            theirs = model(input_ids=tokens, position_ids=positions, past_key_values=cache).logits
        return not checks_orders(model.device) or torch.equal(ours, theirs)

    def _capture(self) -> None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer.
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._logits = self._run()
            finally:
                graph.capture_end()
        self._graph, self._stream = graph, stream

    def _flat_buffers(self) -> list[Tensor]:
        return [buffer for pair in self._buffers for buffer in pair]

    def lend_to(self, cache: Any) -> list[Pair | None]:
        """Make `cache` use our buffers, with its contents. Returns the tensors that it had."""
        zero_all(self._flat_buffers())
        own: list[Pair | None] = []
        for layer, (keys, values) in zip(cache.layers, self._buffers, strict=True):
            own.append((layer.keys, layer.values) if layer.is_initialized else None)
            if layer.is_initialized:
                keys.copy_(layer.keys)
                values.copy_(layer.values)
            else:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        return own

    def take_back(self, cache: Any, own: list[Pair | None]) -> None:
        """Leave `cache` with tensors of its own that hold what ours do."""
        for layer, pair in zip(cache.layers, own, strict=True):
            keys, values = pair or (torch.empty_like(layer.keys), torch.empty_like(layer.values))
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)

    def fits(self, cache: Any) -> bool:
        """Whether an already filled `cache` has our buffers' shapes."""
        return all(
            not layer.is_initialized
            or (layer.keys.shape, layer.keys.dtype) == (keys.shape, keys.dtype)
            for layer, (keys, _) in zip(cache.layers, self._buffers, strict=True)
        )

    def start(self, cache: Any, attention_mask: Tensor | None, positions: Tensor) -> None:
        """Go on from the lent cache's contents. `positions [B, 1]` are the next token's."""
        self._first, self._steps = int(cache.get_seq_length()), 0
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

    def settle(self, cache: Any) -> None:
        """Bring the lent cache to the state in which transformers' own steps would have left it."""
        if self._steps:
            for (length, _), pair in zip(self._kinds, self._buffers, strict=True):
                if (overflow := min(self._first, length) + self._steps - length) > 0:
                    for buffer in pair:
                        buffer.copy_(buffer.roll(-overflow, 2))
            _set_counters(cache, self._first + self._steps)
        self._steps = 0

    def launch_ahead(self, tokens: Tensor) -> None:
        """Start the next step on a stream of its own, so that the host may sync and prepare meanwhile.

        If that step is never asked for, the cache has one token too many.
        """
        if self._graph is not None and not self._tables_branch and self._room_left():
            self._tokens.copy_(tokens)
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._graph.replay()
            self._launched_ahead = True

    def join(self) -> bool:
        """Order the current stream after a step launched ahead; say whether there was one."""
        launched, self._launched_ahead = self._launched_ahead, False
        if launched:
            torch.cuda.current_stream().wait_stream(self._stream)
        return launched

    def _room_left(self) -> bool:
        return all(
            sliding or self._first + self._steps < length for length, sliding in self._filled
        )

    def step(self, tokens: Tensor, observe: Observer | None = None) -> Tensor:
        """The logits, which the next step overwrites. An observer runs outside the graph."""
        if not self._room_left():
            length = self._first + self._steps
            raise ValueError(f"the static cache is full at {length} tokens; expected a longer one")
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
        self._graph.replay()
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


def _cache_buffers(attention: Any, rows: int, length: int) -> Pair:
    heads = attention.config.num_attention_heads // attention.num_key_value_groups
    value_dim = getattr(attention, "v_head_dim", attention.head_dim)
    zeros = attention.o_proj.weight.new_zeros
    return zeros(rows, heads, length, attention.head_dim), zeros(rows, heads, length, value_dim)


def _set_counters(cache: Any, seen: int) -> None:
    for layer in cache.layers:
        layer.cumulative_length.fill_(min(seen, layer.max_cache_len))
        if layer.is_sliding:
            layer.cumulative_length_int = seen


@contextlib.contextmanager
def _keeping_state(module: Any) -> Iterator[None]:
    """Dynamic rotary modules remember the positions that they saw. A trial must leave no trace."""
    attributes, buffers = (
        dict(module.__dict__),
        dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    )
    try:
        yield
    finally:
        module.__dict__.clear()
        module.__dict__.update(attributes)
        for name, buffer in buffers.items():
            setattr(module, name, buffer)
