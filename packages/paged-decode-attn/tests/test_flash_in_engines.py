"""The calls that nano-vllm and mini-sglang make, with their layouts, padding and keywords."""

import itertools

import pytest
import torch

from kernel_testing import capture
from kernel_testing.inputs.dense import normal
from kernel_testing.inputs.paged import assert_attention_close
from kernel_testing.serving import unusual_defaults
from paged_decode_attn import flash3, flash_attn_varlen_func, flash_attn_with_kvcache

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 64, 0.1
SLOTS, GRAPH_ROWS = 1024, 4
FIRST_SLOTS = (512, 0)  # a text's tokens lie in order from here


class Texts:
    """Two texts' projections, and one layer's views of a pool that starts as NaN."""

    def __init__(self, device, page):
        self.device, self.page = device, page
        self.projected = normal(device, 2, 300, HEADS + 2 * KV_HEADS, DIM)
        pool = self.projected.new_full((2, 2, SLOTS // page, page, KV_HEADS, DIM), torch.nan)
        self.caches = pool[0, 1], pool[1, 1]

    def integers(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def bounds(self, counts):
        return self.integers([0, *itertools.accumulate(counts)])

    def table(self, lengths, filler):
        table = self.integers([[filler] * (512 // self.page)] * len(lengths))
        for row, (first, length) in enumerate(zip(FIRST_SLOTS, lengths, strict=False)):
            pages = range(first // self.page, (first + length - 1) // self.page + 1)
            table[row, : len(pages)] = self.integers(pages)
        return table

    def feed(self, starts, ends):
        """Cache the new tokens. Their query, key and value are views of one projection."""
        new = [
            text[start:end] for text, start, end in zip(self.projected, starts, ends, strict=True)
        ]
        for first, start, tokens in zip(FIRST_SLOTS, starts, new, strict=True):
            for cache, heads in zip(self.caches, parts(tokens)[1:], strict=True):
                cache.flatten(0, 1)[first + start :][: len(tokens)] = heads
        return parts(torch.cat(new))

    def assert_causal(self, out, starts, ends):
        expected = []
        for text, start, end in zip(self.projected.double(), starts, ends, strict=True):
            whole = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(0, 1) for x in parts(text[:end])),
                is_causal=True, scale=SCALE, enable_gqa=True,
            )  # fmt: skip
            expected.append(whole.transpose(0, 1)[start:])
        assert_attention_close(out, torch.cat(expected))


def parts(projected):
    return projected.split([HEADS, KV_HEADS, KV_HEADS], 1)


def nano_vllm_prefill(texts, query, key, value, counts, lengths):
    """Only a prefix hit reads the cache."""
    table = None if counts == lengths else texts.table(lengths, -1)
    bounds = {"cu_seqlens_q": texts.bounds(counts), "cu_seqlens_k": texts.bounds(lengths)}
    with unusual_defaults():
        return flash_attn_varlen_func(
            query, *((key, value) if table is None else texts.caches), **bounds, block_table=table,
            max_seqlen_q=max(counts), max_seqlen_k=max(lengths), softmax_scale=SCALE, causal=True,
        )  # fmt: skip


def nano_vllm_decode(texts, query, table, lengths):
    return flash_attn_with_kvcache(
        query[:, None], *texts.caches, cache_seqlens=lengths, block_table=table,
        softmax_scale=SCALE, causal=True,
    )[:, 0]  # fmt: skip


def mini_sglang_call(texts, query, table, lengths, bounds, most):
    """It passes the keys' bounds as those of an append that it does not make."""
    return flash3.flash_attn_with_kvcache(
        q=query, k_cache=texts.caches[0], v_cache=texts.caches[1], page_table=table,
        cache_seqlens=lengths, cu_seqlens_q=bounds, max_seqlen_q=most,
        cu_seqlens_k_new=torch.nn.functional.pad(lengths.cumsum(0).int(), (1, 0)),
        softmax_scale=SCALE, causal=True, window_size=(-1, -1), softcap=0.0, sm_margin=0,
        num_splits=0, pack_gqa=None, ver=3,
    )  # fmt: skip


def mini_sglang_prefill(texts, query, _key, _value, counts, lengths):
    rows = texts.table(lengths, 0), texts.integers(lengths), texts.bounds(counts)
    with unusual_defaults():
        return mini_sglang_call(texts, query, *rows, max(counts))


def mini_sglang_decode(texts, query, table, lengths):
    bounds = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
    return mini_sglang_call(texts, query, table, lengths, bounds, 1)


@pytest.mark.parametrize(
    ("prefill", "decode", "page", "filler"),
    [
        pytest.param(nano_vllm_prefill, nano_vllm_decode, 256, -1, id="nano-vllm"),
        pytest.param(mini_sglang_prefill, mini_sglang_decode, 1, 0, id="mini-sglang"),
    ],
)
@torch.inference_mode()
def test_prefill_prefix_hit_and_padded_decode(device, prefill, decode, page, filler):
    texts = Texts(device, page)
    query = texts.projected.new_zeros(GRAPH_ROWS, HEADS, DIM)
    lengths, table = texts.integers([0] * GRAPH_ROWS), texts.table([0] * GRAPH_ROWS, 0)
    # The graph is captured at start-up, when no row has a key.
    if device.type == "cuda":
        graph, out = capture(lambda: decode(texts, query, table, lengths))

    for starts, ends in itertools.pairwise([[0, 0], [240, 5], [255, 40]]):
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        texts.assert_causal(prefill(texts, *texts.feed(starts, ends), counts, ends), starts, ends)

    for starts, ends in itertools.pairwise([[255, 40], [256, 41], [257, 42]]):
        query[:2], lengths[:2] = texts.feed(starts, ends)[0], texts.integers(ends)
        table.copy_(texts.table([*ends, 0, 0], filler))
        if device.type == "cuda":
            graph.replay()
        else:
            out = decode(texts, query, table, lengths)
        texts.assert_causal(out[:2], starts, ends)
        assert not out[2:].any()
