"""Sparse attention over the rows of DeepSeek V4 and V4.1, in one cache and in two."""

import itertools

import pytest
import torch

from kernel_testing import (
    Guarded,
    assert_close_to_float64,
    assert_same_bits,
    assert_serves,
    capture,
    compile_without_gpu,
    stand_in_card,
)
from kernel_testing.inputs.latent import latent_tensors, make_latent_inputs, random_selection
from kernel_testing.inputs.paged import assert_attention_close
from paged_decode_attn import mla_attention, reference, sparse_mla_attention
from paged_decode_attn._paged.choice import forced
from paged_decode_attn._paged.schedule import _in_step_with_lists
from paged_decode_attn._runtime.v4_reference import decode_v4, v4_fields

PAIRS = [("v4", None), ("v4", "v4"), ("v4.1", None), ("v4.1", "v4.1"), ("v4.1", "v4.1-fp4")]
# A barrier that hangs cannot be interrupted, so the whole process must end.
pytestmark = pytest.mark.timeout(600, method="thread")


def arguments(device, layout, extra_layout, tokens=3, topk=(40, 70), extra_page=2, **shape):
    """Some slots are -1, and each token but the first has fewer than its lists' widths."""
    given = {}
    caches = ("", layout, topk[0], 64), ("extra_", extra_layout, topk[1], extra_page)
    for prefix, storage, width, page_size in caches[: 2 if extra_layout else 1]:
        inputs = make_latent_inputs(
            [width - 3] * tokens, device, storage=storage, page_size=page_size, **shape
        )
        counts = torch.randint(width, (tokens,), device=device)
        counts[0] = width
        names = (prefix + name for name in ("cache", "slots", "slot_counts", "layout"))
        tensors = latent_tensors(inputs)[1], random_selection(inputs, width), counts, storage
        given.update(zip(names, tensors, strict=True), query=inputs.query)
    return {**given, "scale": 0.04, "sinks": torch.randn(inputs.query.shape[1], device=device) + 3}


def check(given, **options):
    query = given["query"]
    guarded = Guarded(query.shape, query.dtype, query.device, row_gap=16)
    out, lse = sparse_mla_attention(**given, out=guarded.tensor, return_lse=True, **options)
    exact = reference.sparse_mla_attention(**{**given, "query": query.double()}, return_lse=True)
    guarded.assert_intact()
    assert_attention_close(out, exact[0])
    assert_close_to_float64(lse, exact[1], ulps=16, atol=2e-5)
    return out


@pytest.mark.parametrize(
    "family",
    ["split", pytest.param("prompt", marks=pytest.mark.slow), "latent-split", "latent-prompt"],
)
@pytest.mark.parametrize(("layout", "extra_layout"), PAIRS)
def test_each_pair_of_layouts(device, needs_family, family, layout, extra_layout):
    needs_family(family)
    if extra_layout and family.endswith("prompt"):
        pytest.skip("a task list has no extra cache")
    scale = 8 if device.type == "cuda" else 1
    with forced(family):
        check(arguments(device, layout, extra_layout, topk=(40 * scale, 70 * scale), heads=20))


@pytest.mark.parametrize(("layout", "extra_layout"), [PAIRS[1], PAIRS[4]])
def test_two_caches_are_one_softmax(device, layout, extra_layout):
    given = arguments(device, layout, extra_layout, tokens=1, dtype=torch.float16, extra_page=3)
    keys = []
    for prefix in ("", "extra_"):
        cache, slots, name = (given[prefix + field] for field in ("cache", "slots", "layout"))
        keys.append(decode_v4(*v4_fields(cache, name), name).flatten(0, 1)[slots[slots >= 0]])
    keys = torch.cat(keys).double()
    scores = torch.cat([given["query"][0].double() @ keys.T * 0.04, given["sinks"][:, None]], 1)
    assert_attention_close(check(given)[0], scores.softmax(1)[:, :-1] @ keys)


def test_one_process_meets_several_sizes(device):
    """Sizes that have varied are planned as symbols."""
    for n in (1, 2):
        check(arguments(device, "v4", "v4", n, (8 * n, 9 * n), extra_page=2 * n, heads=4 * n))


def test_bad_slots_and_counts_spoil_their_own_tokens(device):
    given = arguments(device, "v4", "v4", tokens=8, topk=(8, 8), index_dtype=torch.int64)
    slots, extra_slots = given["slots"], given["extra_slots"]
    given["slot_counts"][:], given["extra_slot_counts"][:] = 7, 7
    slots[0, 7] = extra_slots[0, 7] = 2**40  # which the counts hide
    slots[1, 0], extra_slots[2, 0] = len(given["cache"]) * 64, len(given["extra_cache"]) * 2
    extra_slots[3, 6], extra_slots[4, 1] = -2, 2**32
    given["slot_counts"][5], given["extra_slot_counts"][6:] = 9, torch.tensor([9, -4])
    assert check(given).isnan().flatten(1).all(1).tolist() == [False, *[True] * 6, False]
    with pytest.raises(ValueError, match=r"^slot_counts is 9 for token 5"):
        sparse_mla_attention(**given, validate=True)
    slots[1, 0], given["slot_counts"][5], given["extra_slot_counts"][6] = -1, 0, 0
    with pytest.raises(ValueError, match=r"extra_slots is \d+ for token 2"):
        sparse_mla_attention(**given, validate=True)


@pytest.mark.parametrize("emptied", ["slots", "extra_slots"])
def test_either_list_may_be_empty(device, emptied):
    given = arguments(device, "v4.1", "v4.1", tokens=1, topk=(9, 9))
    check({**given, emptied: given[emptied][:, :0], "slot_counts": None, "extra_slot_counts": None})


@pytest.mark.parametrize(
    ("layout", "extra_layout"), [PAIRS[1], pytest.param(*PAIRS[4], marks=pytest.mark.slow)]
)
def test_batch_invariant_tokens_keep_their_bits(device, layout, extra_layout):
    """Alone, with lists no wider than their counts, and through the plain family."""
    tokens, heads = (150, 128) if device.type == "cuda" else (2, 8)
    given = arguments(device, layout, extra_layout, tokens, (40, 300), heads=heads)
    together, alone = check(given, batch_invariant=True), {"query": given["query"][-1:]}
    for prefix in ("", "extra_"):
        count = int(given[f"{prefix}slot_counts"][-1])
        alone[f"{prefix}slots"] = given[f"{prefix}slots"][-1:, :count]
        alone[f"{prefix}slot_counts"] = None
    for family in (None, "split"):
        with forced(family):
            out = sparse_mla_attention(**{**given, **alone}, batch_invariant=True)
        assert_same_bits(out, together[-1:])


@pytest.mark.slow
def test_serves(device):
    given = arguments(device, "v4", "v4", tokens=1, topk=(9, 9))
    assert_serves(lambda: sparse_mla_attention(**given), device)


@pytest.mark.parametrize(("layout", "extra_layout"), PAIRS)
def test_cpu_tensors_run_the_reference(layout, extra_layout):
    with stand_in_card(None):
        check(arguments("cpu", layout, extra_layout), validate=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda g: {"layout": "v4.1"}, ValueError, 'rows of 584 bytes; the "v4.1" layout'),
        (lambda g: {"layout": "v4.1-fp4"}, ValueError, "layout is 'v4.1-fp4'"),
        (lambda g: {"extra_layout": "v4.1-fp4"}, ValueError, "extra_layout is 'v4.1-fp4'"),
        (lambda g: {"cache": g["cache"][:, ::2]}, ValueError, "between a page's rows"),
        (lambda g: {"cache_scale": 2.0}, ValueError, "cache_scale was given"),
        (lambda g: {"query": g["query"].split(448, -1)}, ValueError, "query has two parts"),
        (lambda g: {"query": g["query"].to(torch.float8_e4m3fn)}, TypeError, "query has dtype"),
        (lambda g: {"extra_cache": None}, ValueError, "extra_cache is None"),
        (lambda g: {"extra_cache": g["extra_cache"].half()}, TypeError, "extra_cache has dtype"),
        (lambda g: {"extra_cache": g["cache"][..., :528]}, ValueError, "extra_cache has rows"),
        (lambda g: {"extra_slots": g["extra_slots"].long()}, TypeError, "extra_slots has dtype"),
        (lambda g: {"extra_slots": None}, TypeError, "extra_slots is"),
        (lambda g: {"extra_slots": g["slots"][:1]}, ValueError, "extra_slots has shape"),
        (lambda g: {"extra_slot_counts": g["slots"][0]}, ValueError, "extra_slot_counts has shape"),
        (
            lambda g: {"cache": g["cache"][..., :528], "layout": "tiled"},
            ValueError,
            "extra_cache expects",
        ),
    ],
)
def test_bad_arguments_are_refused_before_any_write(device, change, error, message):
    given = arguments(device, "v4", "v4", topk=(9, 9))
    out = torch.ones_like(given["query"])
    with pytest.raises(error, match=message):
        sparse_mla_attention(**{**given, **change(given)}, out=out)
    assert (out == 1).all()


def test_dense_attention_refuses_these_rows(device):
    inputs = make_latent_inputs([9], device, storage="v4")
    with pytest.raises(ValueError, match="layout is 'v4'"):
        mla_attention(*latent_tensors(inputs), **inputs.options)


@pytest.mark.host
def test_no_run_crosses_the_end_of_a_full_list():
    assert _in_step_with_lists(32, 132, 10) == (128, 2)
    for rows, tiles in itertools.product(range(1, 67), range(1, 40)):
        workers, padding = _in_step_with_lists(rows, 132, tiles)
        share = -(-rows * (tiles + padding) // workers)
        assert 0 <= padding < share <= -(-rows * tiles // 132) + 1
        assert workers <= 132
        assert (tiles + padding) % share == 0 or (workers, padding) == (132, 0)


def two_caches():
    for layouts in (PAIRS[1], PAIRS[4]):
        sparse_mla_attention(**arguments("cpu", *layouts, heads=64))


@pytest.mark.host
@pytest.mark.slow
def test_compiles_for(arch):
    kernels = [k for k in compile_without_gpu(two_caches, arch) if "attention" in k.name]
    assert [k.name for k in kernels] == [
        "latent_attention_in_runs" if arch == 90 else "paged_attention"
    ] * 2
    assert max(kernel.spilled_bytes for kernel in kernels) <= (384 if arch == 90 else 1024)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "extra_layout"), [PAIRS[1], PAIRS[4]])
def test_replays_of_an_engines_batch_keep_their_bits(device, layout, extra_layout):
    given = arguments(device, layout, extra_layout, 300, (128, 1100), extra_page=64, heads=128)
    expected = check(given)
    changed = torch.zeros_like(expected, dtype=torch.bool)
    graph, _ = capture(lambda: changed.logical_or_(sparse_mla_attention(**given) != expected))
    for _ in range(500):
        graph.replay()
    assert not changed.any()
