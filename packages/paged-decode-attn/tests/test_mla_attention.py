"""MLA, dense and sparse, on each kind of cache and through each family, against float64."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import seed as hypothesis_seed
from hypothesis import strategies as st

from kernel_testing import (
    Guarded,
    assert_close_to_float64,
    assert_same_bits,
    assert_serves,
    capture,
    stand_in_card,
)
from kernel_testing.inputs.latent import (
    STORAGES,
    latent_tensors,
    make_latent_inputs,
    random_selection,
)
from kernel_testing.inputs.paged import assert_attention_close, share_prefixes
from paged_decode_attn import mla_attention, paged_decode_attention, reference, sparse_mla_attention
from paged_decode_attn._paged.choice import forced

FAMILIES = ["split", "prompt", "latent-split", "latent-prompt"]
# A barrier that hangs cannot be interrupted, so the whole process must end.
pytestmark = pytest.mark.timeout(600, method="thread")


@pytest.fixture(params=FAMILIES)
def _family(request, needs_family):
    needs_family(request.param)
    with forced(request.param):
        yield


def check(op, query, *tensors, apart=False, lse_error=2e-5, **options):
    latent = 512 if query.shape[-1] >= 512 else 256
    guarded = Guarded((*query.shape[:-1], latent), query.dtype, query.device, row_gap=16)
    given = tuple(part.clone() for part in query.tensor_split([latent], -1)) if apart else query
    out, lse = op(given, *tensors, out=guarded.tensor, return_lse=True, **options)
    exact = getattr(reference, op.__name__)(query.double(), *tensors, return_lse=True, **options)
    guarded.assert_intact()
    assert_attention_close(out, exact[0])
    assert_close_to_float64(lse, exact[1], ulps=16, atol=lse_error)
    return out


def dense(inputs, **options):
    return check(mla_attention, *latent_tensors(inputs), **inputs.options, **options)


def sparse(inputs, slots, **options):
    tensors = latent_tensors(inputs)[:2]
    return check(sparse_mla_attention, *tensors, slots, **inputs.options, **options)


@pytest.mark.usefixtures("_family")
@pytest.mark.parametrize("storage", STORAGES)
def test_each_storage(device, storage):
    inputs = make_latent_inputs([700, 0, 65], device, heads=20, storage=storage)
    options = {} if storage == "tiled" else {"cache_scale": 0.7}
    dense(inputs, **options)
    out = sparse(inputs, random_selection(inputs, 200), apart=True, **options)
    assert not out[1].any()


@pytest.mark.usefixtures("_family")
def test_scales_need_not_be_powers_of_two(device):
    """Such a key is rounded to 16 bits, as `gather_latent_cache` rounds it."""
    inputs = make_latent_inputs([300, 0, 9], device, heads=20, storage="tiled", any_scales=True)
    dense(inputs, lse_error=4e-3)


@pytest.mark.usefixtures("_family")
def test_bad_rows_spoil_themselves_alone(device):
    inputs = make_latent_inputs([200] * 6, device, heads=20)
    slots = random_selection(inputs, 200)
    slots[1, 7], slots[2, 150], slots[4] = -2, len(inputs.key_cache) * 64, -1
    out = sparse(inputs, slots, apart=True)
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, True, False, False, False]
    inputs.block_table[1, 2], inputs.seq_lens[2], inputs.seq_lens[4] = -1, 2**31 - 1, -5
    assert_same_bits(dense(inputs).isnan(), out.isnan())


@pytest.mark.usefixtures("_family")
def test_wild_bounds_end_and_stay_inside_the_tensors(device):
    inputs = make_latent_inputs([70, 300, 40], device, heads=8, tokens=[9, 2, 1])
    out = torch.ones(14, 8, 512, device=device, dtype=torch.bfloat16)
    for bounds in ([0, 12, 0, 12], [12, 6, 2, 0], [-9, 2**31 - 1, -(2**31), 5], [0] * 4):
        inputs.options["cu_seqlens_q"].copy_(torch.tensor(bounds))
        mla_attention(*latent_tensors(inputs), **inputs.options, out=out[1:-1])
    assert (out[[0, -1]] == 1).all()
    assert not out[1:-1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 40])
def test_whole_pages_give_the_bits_of_single_keys(device, tokens):
    """On Hopper the former come through the tensor memory accelerator."""
    inputs = make_latent_inputs([1000, 256, 63], device, tokens=tokens, page_size=128, window=700)
    out, (query, cache, table, lengths) = (
        dense(inputs, batch_invariant=True),
        latent_tensors(inputs),
    )
    slots = (table[:, :, None] * 128 + torch.arange(128, device=device)).flatten(1)
    by_key = query, cache.flatten(0, 1)[:, None], slots, lengths
    assert_same_bits(mla_attention(*by_key, **inputs.options, batch_invariant=True), out)


def test_a_selection_is_dense_attention_over_its_keys(device):
    inputs = make_latent_inputs([150, 90], device, storage="tiled", page_size=5)
    exact = reference.mla_attention(
        inputs.query.double(), *latent_tensors(inputs)[1:], **inputs.options
    )
    assert_attention_close(sparse(inputs, random_selection(inputs, 170)), exact)


def test_slot_counts_hide_the_later_slots(device):
    inputs = make_latent_inputs([300] * 4, device, index_dtype=torch.int64)
    slots, counts = random_selection(inputs, 100), torch.tensor([70, 0, 100, 101], device=device)
    slots[0, 70:] = slots[1] = 2**40
    out = sparse(inputs, slots, slot_counts=counts, sinks=torch.randn(16, device=device))
    assert out.isnan().flatten(1).all(1).tolist() == [False, False, False, True]


def test_views_take_the_same_kernels(device):
    inputs = make_latent_inputs([300, 41], device, heads=20)
    assert_same_bits(paged_decode_attention(*inputs.tensors, **inputs.options), dense(inputs))


@pytest.mark.parametrize(("heads", "storage"), [(8, "16-bit"), (40, "tiled")])
def test_batch_invariant_rows_keep_their_bits(device, heads, storage):
    tokens = [1, 3, 12]
    inputs = make_latent_inputs(
        [1200, 600, 70], device, heads=heads, tokens=tokens, storage=storage
    )
    together, bounds = dense(inputs, batch_invariant=True), inputs.options.pop("cu_seqlens_q")
    query, cache, table, lengths = latent_tensors(inputs)
    for row in range(3):
        own, one = slice(*bounds[row : row + 2].tolist()), slice(row, row + 1)
        alone = mla_attention(
            query[None, own],
            cache,
            table[one],
            lengths[one],
            batch_invariant=True,
            **inputs.options,
        )
        assert_same_bits(alone[0], together[own])


@st.composite
def cases(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    lengths = draw(st.lists(st.integers(-1, 400), min_size=1, max_size=3))
    storage = pick(*STORAGES)
    latent, rope = pick((512, 64), (512, 0), *[(256, 32), (256, 64)] * (storage != "tiled"))
    shape = {
        "heads": pick(20, 5, 72),
        "storage": storage,
        "latent": latent,
        "rope": rope,
        "page_size": pick(64, 1, 7),
        "tokens": pick(None, 2, [pick(1, 0, 2, 10) for _ in lengths]),
        "dtype": pick(torch.bfloat16, torch.float16),
        "flat_table": pick(False, True),
        "window": pick(None, None, 100),
    }
    options = {"softcap": pick(None, 4.0), "lookahead": pick(0, 9), "apart": pick(False, True)}
    by_head = [name for name in ("sinks", "alibi_slopes") if pick(False, False, True)]
    return lengths, shape, options, by_head, pick(None, "tree", "prefix", "padding")


@pytest.mark.parametrize(("batch", "family"), [*enumerate([None, None, *FAMILIES[2:]])])
def test_options_combine(device, needs_family, batch, family, pytestconfig):
    needs_family(family)

    @hypothesis_seed(100 * pytestconfig.getoption("--seed") + batch)
    @settings(max_examples=6, derandomize=False, database=None)
    @given(cases())
    def run(case):
        lengths, shape, options, by_head, extra = case
        inputs = make_latent_inputs(lengths, device, **shape)
        options.update({name: torch.rand(shape["heads"], device=device) for name in by_head})
        if extra == "tree" and shape["tokens"]:
            width = 2 if shape["tokens"] == 2 else 10
            mask = torch.rand(*inputs.query.shape[:-2], width, device=device) < 0.6
            options.update(tree_mask=mask, lookahead=0)
        elif extra == "prefix" and not shape["window"]:
            share_prefixes(inputs, [0, len(lengths)], [130])
        elif extra == "padding":
            options["first_keys"] = torch.randint(-2, 90, (len(lengths),), device=device)
        dense(inputs, **options, validate=True)

    with forced(family):
        run()


@pytest.mark.parametrize("storage", ["e4m3", "tiled"])
def test_serves(device, storage):
    inputs = make_latent_inputs([200, 50], device, heads=20, storage=storage)
    (query, cache, *rows), slots = latent_tensors(inputs), random_selection(inputs, 70)
    cache, pair = cache.view(torch.uint8), query.tensor_split([512], -1)
    assert_serves(lambda: mla_attention(query, cache, *rows, **inputs.options), device)
    assert_serves(lambda: sparse_mla_attention(pair, cache, slots, **inputs.options), device)


def test_cpu_tensors_run_the_reference():
    inputs = make_latent_inputs([90, 3], "cpu", storage="tiled")
    with stand_in_card(None):
        dense(inputs, apart=True)
        sparse(inputs, random_selection(inputs, 40), validate=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda g: {"layout": "packed"}, ValueError, "layout is 'packed'"),
        (lambda g: {"layout": "tiled"}, TypeError, "cache has dtype torch.bfloat16"),
        (lambda g: {"cache": g["cache"].half()}, TypeError, "cache has dtype torch.float16"),
        (lambda g: {"cache": g["cache"][..., :400]}, ValueError, "rows of 400 values"),
        (
            lambda g: {"cache": g["cache"].byte(), "layout": "tiled"},
            ValueError,
            "rows of 576 bytes",
        ),
        (lambda g: {"cache": g["cache"][:0]}, ValueError, "cache has no pages"),
        (lambda g: {"query": g["query"][..., :512]}, ValueError, "query has shape"),
        (lambda g: {"query": g["query"].split(288, -1)}, ValueError, r"query\[1\] has shape"),
        (lambda g: {"query": g["query"].split(192, -1)}, ValueError, "query has 3 parts"),
        (lambda g: {"slots": g["slots"][:1]}, ValueError, "slots has shape"),
        (lambda g: {"slots": g["slots"].float()}, TypeError, "slots has dtype"),
        (lambda g: {"slots": g["slots"] * 0 - 2, "validate": True}, ValueError, "slots is -2"),
        (lambda g: {"slot_counts": g["slots"][0, :1]}, ValueError, "slot_counts has shape"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(device, change, error, message):
    inputs = make_latent_inputs([9, 3], device)
    out = torch.ones_like(inputs.query[..., :512])
    given = dict(zip(("query", "cache"), latent_tensors(inputs), strict=False), scale=0.1)
    given["slots"] = random_selection(inputs, 8)
    with pytest.raises(error, match=message):
        sparse_mla_attention(**{**given, **change(given)}, out=out)
    assert (out == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["16-bit", "tiled"])
@pytest.mark.parametrize("heads", [16, 96])
def test_an_engines_batch(device, heads, storage):
    tokens = [70, 1, 2, *[1] * 290, 5]
    lengths = [count + random.randrange(1500) for count in tokens]
    dense(make_latent_inputs(lengths, device, heads=heads, tokens=tokens, storage=storage))
    inputs = make_latent_inputs(lengths, device, heads=heads, storage=storage)
    sparse(inputs, random_selection(inputs, 512))


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["16-bit", "tiled"])
def test_10000_replays_keep_their_bits(device, storage):
    inputs = make_latent_inputs([9000, 3, 700], device, heads=96, tokens=[1, 1, 9], storage=storage)

    def attend():
        return mla_attention(*latent_tensors(inputs), **inputs.options)

    expected = attend()
    changed = torch.zeros_like(expected, dtype=torch.bool)
    graph, _ = capture(lambda: changed.logical_or_(attend() != expected))
    for _ in range(10_000):
        graph.replay()
    assert not changed.any()
