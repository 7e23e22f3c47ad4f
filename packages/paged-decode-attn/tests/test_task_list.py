"""Rows with many new tokens, through each family that draws its tasks from a task list."""

import random

import pytest
import torch

from kernel_testing import assert_same_bits, capture
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import paged_decode_attention
from paged_decode_attn._paged.choice import forced

SMALL = {"heads": 4, "kv_heads": 1, "head_dim": 32}
# A barrier that hangs cannot be interrupted, so the whole process must end.
pytestmark = pytest.mark.timeout(600, method="thread")


@pytest.fixture(params=["prompt", "hopper"], autouse=True)
def _family(request, needs_family):
    needs_family(request.param)
    with forced(request.param):
        yield


def test_a_chunk_is_split_by_its_keys(device, check):
    inputs = make_paged_inputs([3000], device, tokens=17, **SMALL)
    whole = check(inputs, batch_invariant=True)[1]
    assert not torch.equal(check(inputs)[1], whole), "pieces sum in another order"


@pytest.mark.parametrize("window", [None, 700])
def test_prompts_chunks_decode_rows_and_padding(device, check, window):
    lengths, tokens = [1300, 90, 5, 2000, 0, 600, 30, 1500], [1, 90, 0, 45, 40, 8, 37, 2]
    inputs = make_paged_inputs(lengths, device, tokens=tokens, window=window, **SMALL)
    inputs.query = torch.nn.functional.pad(inputs.query, (0, 0, 0, 0, 2, 9), value=torch.nan)
    inputs.options["cu_seqlens_q"] += 2
    check(inputs)


def test_several_blocks_of_rows(device, check):
    tokens = [(row % 41 == 0) * (1 + row % 3 * 20) for row in range(600)]
    lengths = [60 * (count > 0) for count in tokens]
    lengths[287] = lengths[574] = 3000
    check(make_paged_inputs(lengths, device, tokens=tokens, **SMALL))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_scale(device, check, scale):
    check(make_paged_inputs([300], device, tokens=40, **SMALL), scale=scale)


def test_scratch_too_small_for_all_pieces(device, check, monkeypatch):
    monkeypatch.setattr("paged_decode_attn._paged.schedule.SCRATCH_BYTES", 80_000)
    check(make_paged_inputs([2500, 2500, 900], device, tokens=[3, 17, 30], **SMALL))


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("block_table", (1, 0), -1),
        ("block_table", (1, 30), 2**31 - 1),
        ("seq_lens", 1, 2**31 - 1),
        ("seq_lens", 1, -3),
    ],
)
def test_bad_row_spoils_itself_alone(device, check, name, place, value):
    inputs = make_paged_inputs([70, 900, 130], device, tokens=[40, 20, 33], **SMALL)
    getattr(inputs, name)[place] = value
    out, _ = check(inputs)
    assert out[40:60].isnan().all() == (value != -3)


def test_wild_bounds_end_and_stay_inside_the_tensors(device):
    inputs = make_paged_inputs([70, 300, 130, 40], device, tokens=[40, 20, 33, 1], **SMALL)
    out = torch.ones(96, 4, 32, device=device, dtype=torch.bfloat16)
    for bounds in ([0, 94, 0, 94, 0], [94, 60, 30, 2, 0], [-9, 2**31 - 1, -(2**31), 5, 7], [0] * 5):
        bounds = torch.tensor(bounds, device=device, dtype=torch.int32)
        paged_decode_attention(*inputs.tensors, cu_seqlens_q=bounds, out=out[1:-1])
    assert (out[[0, -1]] == 1).all()
    assert not out[1:-1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_an_engines_batch_at_each_head_size(device, check, dims, cache_dtype):
    tokens = [700, 1, 33, *[1] * 60, 260]
    lengths = [count + random.randrange(5000) for count in tokens]
    shape = {"heads": 16, "kv_heads": 4, "head_dim": dims[0], "value_dim": dims[1]}
    check(make_paged_inputs(lengths, device, tokens=tokens, cache_dtype=cache_dtype, **shape))


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_10000_replays_keep_their_bits(device, cache_dtype):
    inputs = make_paged_inputs(
        [5000, 3, 700, 900], device, tokens=[40, 1, 300, 2], cache_dtype=cache_dtype
    )
    expected = paged_decode_attention(*inputs.tensors, **inputs.options)
    changed = torch.zeros_like(expected, dtype=torch.bool)
    graph, _ = capture(
        lambda: changed.logical_or_(
            paged_decode_attention(*inputs.tensors, **inputs.options) != expected
        )
    )
    for _ in range(10_000):
        graph.replay()
    assert not changed.any()


@pytest.mark.gpu
def test_one_graph_serves_any_mix_of_rows(device):
    inputs = make_paged_inputs([9000] * 6, device, tokens=[100] * 6, poison=False)
    graph, out = capture(lambda: paged_decode_attention(*inputs.tensors, **inputs.options))
    for _ in range(10):
        bounds = sorted(random.choice([0, 1, 2, 600, random.randrange(600)]) for _ in range(7))
        inputs.options["cu_seqlens_q"].copy_(torch.tensor(bounds))
        inputs.seq_lens.copy_(torch.randint(9000, (6,)))
        graph.replay()
        assert_same_bits(out, paged_decode_attention(*inputs.tensors, **inputs.options))
