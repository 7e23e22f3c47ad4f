"""With `batch_invariant`, a token has the same fp32 sums however its sequence is cut and stored."""

import contextlib
import dataclasses
import random
from typing import NamedTuple

import pytest
import torch

from kernel_testing import assert_same_bits, capture, chained_dots
from kernel_testing.inputs.latent import latent_tensors, make_latent_inputs, random_selection
from kernel_testing.inputs.paged import assert_attention_close, make_paged_inputs
from paged_decode_attn import (
    mla_attention,
    paged_decode_attention,
    reference,
    sparse_mla_attention,
)
from paged_decode_attn._paged import operator
from paged_decode_attn._paged.choice import forced

E4M3, E5M2, NVFP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8
NEIGHBOURS = 3
# A barrier that hangs cannot be interrupted, so the whole process must end.
pytestmark = pytest.mark.timeout(600, method="thread")


@pytest.fixture(autouse=True)
def _unrounded(device, monkeypatch):
    """Let `out` be fp32, since a rounding to 16 bits hides nearly every change of order."""
    check = operator.check
    monkeypatch.setattr(
        operator,
        "check",
        lambda call: check(
            dataclasses.replace(call, out=call.out._replace(dtype=call.query.dtype))
        ),
    )
    with forced(), chained_dots() if device.type == "cpu" else contextlib.nullcontext():
        yield


class Storage(NamedTuple):
    page_size: int = 16
    padding: int = 0  # keys before the sequence's first
    flat_table: bool = False
    shifted: bool = False  # the caches start as far from a multiple of 16 bytes as they may


class Sequence:
    """One sequence, the queries of its last tokens, and what one chunk of those gives."""

    def __init__(self, device, length, tokens, shape, **options):
        self.device, self.length, self.first = device, length, length - tokens
        self.latent, self.shape, self.options = "storage" in shape, shape, options
        self.source = self._make([length], tokens=[tokens])
        self.queries = self.source.query
        self.store(Storage())
        self.expected = self.attend([(0, self.first, length)])
        whole = self.source
        attend, tensors = reference.paged_decode_attention, whole.tensors
        if self.latent:
            attend, tensors = reference.mla_attention, latent_tensors(whole)
        exact = attend(whole.query.double(), *tensors[1:], **whole.options, **options)
        assert_attention_close(self.expected[0].to(whole.query.dtype), exact)

    def _make(self, lengths, **more):
        make = make_latent_inputs if self.latent else make_paged_inputs
        return make(lengths, self.device, **self.shape, **more)

    def store(self, storage):
        """In a new pool, as its row 0."""
        others = [random.randint(self.length // 8, self.length) for _ in range(NEIGHBOURS)]
        self.lengths, self.storage = [self.length + storage.padding, *others], storage
        pool = self.pool = self._make(self.lengths, page_size=storage.page_size)
        positions = torch.arange(self.length, device=self.device)

        def filled(cache, source):
            rows = source.view(torch.uint8)[_places(self.source, positions)]
            cache.view(torch.uint8)[_places(pool, positions + storage.padding)] = rows
            if not storage.shifted:
                return cache
            step = 4 if pool.options.get("layout") == "tiled" else 1 + (cache.dtype == NVFP4)
            return cache.new_empty(cache.numel() + step)[step:].view_as(cache).copy_(cache)

        for name in ("key_cache",) if self.latent else ("key_cache", "value_cache"):
            setattr(pool, name, filled(getattr(pool, name), getattr(self.source, name)))
        if scales := pool.options.get("block_scales"):
            sources = self.source.options["block_scales"]
            pool.options["block_scales"] = tuple(map(filled, scales, sources))

    def arguments(self, rows):
        """For `rows` of (row of the pool, first token, end)."""
        owners, firsts, ends = (
            torch.tensor(x, device=self.device) for x in zip(*rows, strict=True)
        )
        query = torch.cat([self._queries(*row) for row in rows])
        padding = (owners == 0) * self.storage.padding
        named = {"query": query, "block_table": self.pool.block_table[owners]}
        named.update(seq_lens=(ends + padding).int(), cu_seqlens_q=_bounds(ends - firsts))
        if self.storage.padding:
            named["first_keys"] = padding
        if self.storage.flat_table:
            table = self.pool.block_table
            starts = torch.arange(len(table) + 1, device=self.device) * table.shape[1]
            named.update(block_table=table.flatten(), page_indptr=starts, table_rows=owners)
        return named

    def _queries(self, owner, first, end):
        if owner == 0:
            return self.queries[first - self.first : end - self.first]
        return self.queries[torch.randint(len(self.queries), (end - first,), device=self.device)]

    def call(self, query, **named):
        named.update(self.pool.options, **self.options, batch_invariant=True, return_lse=True)
        channels = self.pool.value_cache.shape[3] * (2 if "block_scales" in named else 1)
        shape = (*query.shape[:-1], channels)
        named["out"] = query.new_full(shape, torch.nan, dtype=torch.float32)
        if self.latent:
            return mla_attention(query, latent_tensors(self.pool)[1], **named)
        return paged_decode_attention(query, self.pool.key_cache, self.pool.value_cache, **named)

    def attend(self, rows, ragged=True, **more):
        named = self.arguments(rows)
        if ragged:
            return self.call(**named, **more)
        named.update(query=named["query"].unflatten(0, (len(rows), -1)), cu_seqlens_q=None)
        return tuple(result.flatten(0, 1) for result in self.call(**named, **more))

    def assert_expected(self, rows, results):
        counts = [end - first for _, first, end in rows]
        # The LSE comes first, as it tells the scores' order from the values'.
        for result, expected in zip(results[::-1], self.expected[::-1], strict=True):
            for (owner, first, end), part in zip(rows, result.split(counts), strict=True):
                if owner == 0:
                    assert_same_bits(part, expected[first - self.first : end - self.first])

    def check(self, counts, neighbours=(), **more):
        rows = self.rows(counts, neighbours)
        self.assert_expected(rows, self.attend(rows, **more))

    def rows(self, counts, neighbours):
        """Pieces of so many tokens from random places, shuffled among other sequences' rows."""
        firsts = [random.randint(self.first, self.length - count) for count in counts]
        rows = [(0, first, first + count) for first, count in zip(firsts, counts, strict=True)]
        for count in neighbours:
            owner = random.randint(1, NEIGHBOURS)
            end = random.randint(count, self.lengths[owner])
            rows.append((owner, end - count, end))
        return random.sample(rows, len(rows))

    def check_a_random_cut(self, **more):
        """All its tokens, in chunks, drafts and steps."""
        rows, first = self.rows([], [1, 3, 9][: random.randint(0, 3)]), self.first
        while first < self.length:
            count = random.choice([1, 1, 3, random.randint(1, len(self.queries))])
            rows.append((0, first, min(first + count, self.length)))
            first += count
        random.shuffle(rows)
        self.assert_expected(rows, self.attend(rows, **more))


def _places(pool, positions):
    size = pool.key_cache.shape[1]
    return pool.block_table[0, positions // size].long(), positions % size


def _bounds(counts):
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def all_options(device, heads, window):
    sinks, slopes = torch.randn(heads, device=device), torch.rand(heads, device=device) / 100
    return {"window": window, "softcap": 5.0, "sinks": sinks, "alibi_slopes": slopes}


TINY = {"heads": 2, "kv_heads": 1, "head_dim": 32}


@pytest.mark.parametrize(
    ("shape", "with_options"),
    [
        (TINY, False),
        (TINY, True),
        ({**TINY, "cache_dtype": E4M3}, False),
        ({**TINY, "head_dim": 64, "cache_dtype": NVFP4}, False),
        pytest.param({"heads": 2, "latent": 256, "storage": "e4m3"}, False, marks=pytest.mark.slow),
    ],
)
def test_small_chunks_and_steps_across_a_segments_edge(device, shape, with_options):
    options = all_options(device, 2, window=300) if with_options else {}
    sequence = Sequence(device, 530, 24, shape, **options)
    sequence.check([1], ragged=False)
    sequence.check([3, 3], [3], ragged=False)
    sequence.store(Storage(page_size=5, padding=37, flat_table=True, shifted=True))
    sequence.check([1, 20], [2])


def test_the_default_mode_fails_such_a_check(device):
    """A whole card cuts a short chunk as it cuts a step, so there the prompt is long."""
    length, tokens = (4000, 4000) if device.type == "cuda" else (530, 24)
    query, *rest = make_paged_inputs([length], device, tokens=tokens, **TINY).tensors
    outs = torch.empty(1, tokens + 1, 2, 32, device=device)
    paged_decode_attention(query, *rest, out=outs[:, :-1])
    paged_decode_attention(query[:, -1:], *rest, out=outs[:, -1:])
    assert not torch.equal(outs[:, -2], outs[:, -1])


@pytest.mark.parametrize("family", ["split", "prompt"])
def test_a_lone_row_keeps_its_bits_with_any_room_for_its_pieces(device, monkeypatch, family):
    sequence = Sequence(device, 1600, 2, TINY)
    for room in (60_000_000, 21_000 if family == "prompt" else 1700):
        monkeypatch.setattr("paged_decode_attn._paged.schedule.SCRATCH_BYTES", room)
        with forced(family):
            sequence.check([2], ragged=False)


def test_a_chain_of_drafts_may_be_a_tree_with_a_shared_prefix(device):
    sequence = Sequence(device, 260, 8, TINY)
    chain = torch.ones(4, 4, dtype=torch.bool, device=device).tril()
    prefix = torch.tensor([0, 2], device=device), torch.tensor([100], device=device)
    sequence.check([4, 4], ragged=False, tree_mask=chain, shared_prefix=prefix)


USUAL = {"heads": 8, "kv_heads": 2}
SHAPES = {
    "128": USUAL,
    "128-fp16": {**USUAL, "dtype": torch.float16},
    "128-e4m3": {**USUAL, "cache_dtype": E4M3},
    "64-group-7": {"heads": 7, "kv_heads": 1, "head_dim": 64},
    "40-24-e5m2": {**USUAL, "head_dim": 40, "value_dim": 24, "cache_dtype": E5M2},
    "96-group-1": {"heads": 3, "kv_heads": 3, "head_dim": 96},
    "192-128": {**USUAL, "head_dim": 192, "value_dim": 128},
    "192-128-e4m3": {**USUAL, "head_dim": 192, "value_dim": 128, "cache_dtype": E4M3},
    "256": {**USUAL, "head_dim": 256},
    "256-e4m3": {**USUAL, "head_dim": 256, "cache_dtype": E4M3, "dtype": torch.float16},
    "128-nvfp4": {**USUAL, "cache_dtype": NVFP4},
    "64-nvfp4": {**USUAL, "head_dim": 64, "cache_dtype": NVFP4, "dtype": torch.float16},
    "192-80-nvfp4": {**USUAL, "head_dim": 192, "value_dim": 80, "cache_dtype": NVFP4},
    "256-nvfp4": {**USUAL, "head_dim": 256, "cache_dtype": NVFP4},
    "512": {"heads": 4, "kv_heads": 1, "head_dim": 512},
    "mla": {"heads": 16, "storage": "16-bit"},
    "mla-e4m3": {"heads": 128, "storage": "e4m3"},
    "mla-tiled": {"heads": 20, "storage": "tiled", "any_scales": True},
    "mla-256": {"heads": 16, "storage": "16-bit", "latent": 256, "rope": 32},
}


def in_chunks(sequence):
    sequence.check_a_random_cut()
    sequence.check([random.randint(33, len(sequence.queries))])


def in_steps(sequence, tokens=1):
    for own, others in ((1, 0), (3, 2), (8, 290)):
        sequence.check([tokens] * own, [tokens] * others, ragged=False)


def as_drafts(sequence):
    in_steps(sequence, 4)


def padded_in_other_pages(sequence):
    sequence.store(Storage(page_size=256, padding=3))
    sequence.check_a_random_cut()


def shifted(sequence):
    """Only the plain families read such a cache."""
    sequence.store(Storage(page_size=7, padding=45, flat_table=True, shifted=True))
    sequence.check_a_random_cut()


WAYS = [in_chunks, in_steps, as_drafts, padded_in_other_pages, shifted]


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("way", WAYS)
def test_random_cuts(device, way, name):
    sequence = Sequence(device, 9300, 1200, SHAPES[name])
    for _ in range(4):
        way(sequence)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["128", "128-e4m3", "128-nvfp4", "mla"])
@pytest.mark.parametrize("way", WAYS)
def test_a_whole_prompt_with_every_option(device, way, name):
    options = all_options(device, SHAPES[name]["heads"], window=700)
    sequence = Sequence(device, 2500, 2500, SHAPES[name], **options)
    for _ in range(4):
        way(sequence)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["128", "128-e4m3", "128-nvfp4", "mla"])
def test_past_100000_keys_and_in_a_graph(device, name):
    sequence = Sequence(device, 131_100, 100, SHAPES[name])
    in_chunks(sequence)
    in_steps(sequence)
    for counts, others in ([1, 1, 1], [1] * 9), ([50, 1, 4], [1, 30]):
        held = sequence.arguments(sequence.rows(counts, others))
        graph, results = capture(lambda held=held: sequence.call(**held))
        for _ in range(10):
            rows = sequence.rows(counts, others)
            for key, tensor in sequence.arguments(rows).items():
                held[key].copy_(tensor)
            graph.replay()
            sequence.assert_expected(rows, results)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [-0.1, 0.0, 1e9])
def test_any_scale(device, scale):
    in_steps(Sequence(device, 1100, 100, USUAL, scale=scale))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["128", "256", "mla"])
def test_scores_that_outgrow_the_earlier_segments(device, name):
    slopes = torch.linspace(0, 0.02, SHAPES[name]["heads"], device=device)
    sequence = Sequence(device, 9300, 1200, SHAPES[name], alibi_slopes=slopes)
    in_chunks(sequence)
    in_steps(sequence)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["128", "256"])
def test_sums_around_the_least_normal_number(device, name):
    sequence = Sequence(device, 9300, 1200, SHAPES[name])
    sequence.pool.value_cache *= 2e-38
    sequence.pool.options["v_scale"] = 1e30
    sequence.expected = sequence.attend([(0, sequence.first, sequence.length)])
    assert sequence.expected[0].any()
    in_chunks(sequence)
    in_steps(sequence)


@pytest.mark.gpu
def test_huge_later_values_leave_no_trace_in_earlier_tokens(device):
    sequence = Sequence(device, 4200, 300, USUAL)
    later = _places(sequence.pool, torch.arange(4100, 4200, device=device))
    sequence.pool.value_cache[later] *= 1e30
    whole = sequence.attend([(0, 3900, 4200)])
    sequence.assert_expected([(0, 3900, 4100)], [result[:200] for result in whole])


@pytest.mark.parametrize(
    "storage", ["tiled", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("16-bit", "e4m3"))]
)
def test_a_sparse_token_ignores_its_company_and_the_lists_width(device, storage):
    tokens, heads, topk = (150, 64, 2000) if device.type == "cuda" else (2, 2, 270)
    inputs = make_latent_inputs([topk - 9] * tokens, device, heads=heads, storage=storage)
    (query, cache, *_), slots = latent_tensors(inputs), random_selection(inputs, topk)

    def attend(query, slots):
        out = query.new_empty(*query.shape[:-1], 512, dtype=torch.float32)
        return sparse_mla_attention(
            query, cache, slots, out=out, return_lse=True, batch_invariant=True, **inputs.options
        )

    together = attend(query, slots)
    exact = reference.sparse_mla_attention(query[:2].double(), cache, slots[:2], **inputs.options)
    assert_attention_close(together[0][:2].bfloat16(), exact)
    wider = torch.nn.functional.pad(slots, (0, topk // 4), value=-1)
    # Only the plain family reads a query that starts between multiples of 16 bytes.
    shifted = torch.nn.functional.pad(query, (1, 0))[..., 1:]
    for count, queries in ((1, query), (tokens // 2, shifted)):
        for result, expected in zip(attend(queries[:count], wider[:count]), together, strict=True):
            assert_same_bits(result, expected[:count])
