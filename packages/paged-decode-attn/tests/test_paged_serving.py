"""Graphs, streams, `torch.compile`, and sizes that only a GPU can run."""

import random

import pytest
import torch

from kernel_testing import assert_same_bits, assert_serves, capture, compile_whole
from kernel_testing.inputs.paged import assert_attention_close, make_paged_inputs
from paged_decode_attn import append_kv, merge_states, paged_decode_attention, reference

SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 32}


def exact(inputs, **options):
    return reference.paged_decode_attention(inputs.query.double(), *inputs.tensors[1:], **options)


@pytest.mark.parametrize("tokens", [None, [2, 40]])
def test_attention_serves(device, tokens):
    inputs = make_paged_inputs(
        [900, 50], device, tokens=tokens, cache_dtype=torch.float8_e4m3fn, **SMALL
    )
    options = {
        **inputs.options,
        "window": 800,
        "softcap": 20.0,
        "k_scale": torch.ones(2, device=device),
    }
    tensors = inputs.tensors
    assert_serves(lambda: paged_decode_attention(*tensors, **options, return_lse=True), device)


def test_merge_serves(device):
    outputs, lses = (
        torch.randn(3, 2, 4, 32, device=device).half(),
        torch.randn(3, 2, 4, device=device),
    )
    assert_serves(lambda: merge_states(outputs, lses), device)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_compiled_append_writes_views_of_one_pool(device, cache_dtype):
    new, slots = (
        torch.randn(3, 2, 32, device=device).bfloat16(),
        torch.tensor([4, -1, 9], device=device),
    )
    pool, expected = (torch.zeros(4, 2, 4, 2, 32, device=device).to(cache_dtype) for _ in range(2))

    def write(pool):
        append_kv(new, -new, pool[:, 0], pool[:, 1], slots, k_scale=0.5)

    write(expected)
    compile_whole(write, device)(pool)
    assert_same_bits(pool, expected)


def test_compiled_call_takes_any_batch_and_fills_out(device):
    compiled = compile_whole(paged_decode_attention, device)
    for rows in (2, 3, 5):
        inputs = make_paged_inputs([20 * rows] * rows, device, **SMALL)
        out = torch.empty_like(inputs.query)
        compiled(*inputs.tensors, out=out, scale=0.1 * rows, window=10 * rows)
        assert_attention_close(out, exact(inputs, scale=0.1 * rows, window=10 * rows))


@pytest.mark.gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_graph_captured_at_length_one_replays_at_any_lengths(device, batch_invariant):
    inputs = make_paged_inputs([20000] * 5, device, poison=False)
    inputs.seq_lens.fill_(1)
    graph, out = capture(
        lambda: paged_decode_attention(*inputs.tensors, batch_invariant=batch_invariant)
    )
    for _ in range(20):
        inputs.seq_lens.copy_(
            torch.tensor([random.choice([0, 1, 64, random.randrange(20000)]) for _ in range(5)])
        )
        graph.replay()
        assert_attention_close(out, exact(inputs))


@pytest.mark.gpu
def test_graph_keeps_its_scratch_to_itself(device):
    inputs = make_paged_inputs([5000], device)
    expected = paged_decode_attention(*inputs.tensors)
    graph, out = capture(lambda: paged_decode_attention(*inputs.tensors))
    torch.cuda.empty_cache()
    later = [torch.ones(1 << 18, device=device) for _ in range(64)]
    graph.replay()
    assert_same_bits(out, expected)
    assert all((tensor == 1).all() for tensor in later)


@pytest.mark.gpu
def test_graphs_of_torch_compile(device):
    inputs = make_paged_inputs([5000, 70], device, poison=False)
    torch.compiler.reset()
    compiled = torch.compile(paged_decode_attention, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # a warm-up, the capture, and replays
        inputs.seq_lens -= 7
        assert_same_bits(compiled(*inputs.tensors), paged_decode_attention(*inputs.tensors))


@pytest.mark.gpu
def test_10000_replays_of_two_graphs_on_two_streams_keep_their_bits(device):
    lanes = []
    for lengths in ([5000, 3, 700], [100, 9000]):
        inputs = make_paged_inputs(lengths, device)
        expected = paged_decode_attention(*inputs.tensors)
        changed = torch.zeros_like(expected, dtype=torch.bool)

        def step(inputs=inputs, expected=expected, changed=changed):
            changed |= paged_decode_attention(*inputs.tensors) != expected

        lanes.append((capture(step)[0], torch.cuda.Stream(), changed, step))
    torch.cuda.synchronize()
    for _ in range(10_000):
        for graph, stream, *_ in lanes:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert not any(changed.any() for _, _, changed, _ in lanes)


@pytest.mark.gpu
def test_attention_sees_the_append_that_it_overlaps(device):
    """Dependent launch starts attention, and its prefetch, while the append still runs."""
    inputs = make_paged_inputs([300] * 4, device, poison=False)
    positions = torch.arange(300, device=device)
    slots = inputs.block_table[:, positions // 16] * 16 + positions % 16
    news = torch.randn(30, 2, 4, 300, 8, 128, device=device).bfloat16()

    def steps(between):
        for new in news:
            append_kv(*new, inputs.key_cache, inputs.value_cache, slots)
            between()
            yield paged_decode_attention(*inputs.tensors)

    graph, overlapped = capture(lambda: list(steps(lambda: None)))
    graph.replay()
    assert_same_bits(torch.stack(overlapped), torch.stack(list(steps(torch.cuda.synchronize))))


@pytest.mark.gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_row_of_a_million_tokens(device, check, batch_invariant):
    check(
        make_paged_inputs([1_000_003, 5], device, heads=8, kv_heads=1),
        batch_invariant=batch_invariant,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_batch_of_4096(device, batch_invariant):
    inputs = make_paged_inputs(
        [random.randrange(1, 129) for _ in range(4096)], device, poison=False
    )
    query, keys, values, table, lengths = inputs.tensors
    out = paged_decode_attention(*inputs.tensors, batch_invariant=batch_invariant)
    for rows in torch.arange(4096, device=device).split(512):
        row_keys, row_values = (
            cache[table[rows]].flatten(1, 2).double() for cache in (keys, values)
        )
        scores = torch.einsum("bhgd,bkhd->bhgk", query[rows].double().view(-1, 8, 4, 128), row_keys)
        hidden = torch.arange(128, device=device) >= lengths[rows, None, None, None]
        weights = (scores / 128**0.5).masked_fill(hidden, -torch.inf).softmax(-1)
        assert_attention_close(
            out[rows], torch.einsum("bhgk,bkhd->bhgd", weights, row_values).flatten(1, 2)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_scratch_is_small_and_returned(device, batch_invariant):
    inputs = make_paged_inputs([100] * 256, device, table_width=8192)
    out = torch.empty_like(inputs.query)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):  # the first call allocates in another way
        paged_decode_attention(*inputs.tensors, out=out, batch_invariant=batch_invariant)
    assert torch.cuda.max_memory_allocated() - before < 64e6
    assert torch.cuda.memory_allocated() == before
